// Sorts a sparse gradient's rows, and sums its duplicates.
#include "launch.cuh"

namespace fused_optim::cuda {
namespace {

constexpr int kThreads = 128;

// A warp for each entry counts those that go before it.
__global__ void __launch_bounds__(kThreads)
    rank_rows(const int64_t* rows, const int count, int64_t* sorted, int64_t* order) {
  const int entry = (blockIdx.x * kThreads + threadIdx.x) / kWarp;
  if (entry >= count) return;
  const int64_t row = rows[entry];
  int before = 0;
#pragma unroll 8
  for (int other = threadIdx.x % kWarp; other < count; other += kWarp) {
    const int64_t others = rows[other];
    before += (others < row) | ((others == row) & (other < entry));
  }
  before = sum_over_warp(before);
  if (threadIdx.x % kWarp != 0) return;
  sorted[before] = row;
  order[before] = entry;
}

// A thread for each column of each chunk.
__global__ void __launch_bounds__(kThreads) sum_pass(const Duplicates duplicates, const int pass) {
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t chunk = thread / duplicates.width, column = thread % duplicates.width;
  if (chunk < duplicates.chunks()) duplicates.run_pass(pass, chunk, column, column + 1);
}

}  // namespace

Error sort_rows(const int64_t* rows, int count, int64_t* sorted, int64_t* order, void* stream) {
  const int blocks = ceil_div(count * kWarp, kThreads);
  return describe(launch(rank_rows, blocks, kThreads, stream, rows, count, sorted, order));
}

Error sum_duplicates(const Duplicates& duplicates, void* stream) {
  const auto blocks = uint32_t(ceil_div<int64_t>(duplicates.chunks() * duplicates.width, kThreads));
  cudaError_t error = launch(sum_pass, blocks, kThreads, stream, duplicates, 0);
  if (error == cudaSuccess) error = launch(sum_pass, blocks, kThreads, stream, duplicates, 1);
  return describe(error);
}

}  // namespace fused_optim::cuda
