// Sums a sparse gradient's duplicates, with a thread for each column of each chunk.
#include "launch.cuh"

namespace fused_optim::cuda {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) sum_pass(const Duplicates duplicates, const int pass) {
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t chunk = thread / duplicates.width, column = thread % duplicates.width;
  if (chunk < duplicates.chunks()) duplicates.run_pass(pass, chunk, column, column + 1);
}

}  // namespace

Error sum_duplicates(const Duplicates& duplicates, void* stream) {
  const auto blocks = uint32_t(ceil_div<int64_t>(duplicates.chunks() * duplicates.width, kThreads));
  cudaError_t error = launch(sum_pass, blocks, kThreads, stream, duplicates, 0);
  if (error == cudaSuccess) error = launch(sum_pass, blocks, kThreads, stream, duplicates, 1);
  return describe(error);
}

}  // namespace fused_optim::cuda
