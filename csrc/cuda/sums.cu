// Joins the sums of a Measure stage's blocks.
#include "measure.cuh"

namespace fused_optim::cuda {
namespace {

constexpr int kThreads = 512;

// A block for each task.
__global__ void __launch_bounds__(kThreads) add_up_tasks(const Table table, int sums) {
  const Job& job = table.tasks[blockIdx.x].job;
  const int64_t blocks = ceil_div<int64_t>(job.size, kMeasuredElements);
  const double* partial = table.partial_sums + int64_t(job.first_tile) * sums;
  for (int k = 0; k < sums; ++k) {
    double sum = 0;
#pragma unroll 4
    for (int64_t block = threadIdx.x; block < blocks; block += kThreads)
      sum += partial[block * sums + k];
    __syncthreads();
    sum = sum_over_block<kThreads>(sum);
    if (threadIdx.x == 0) job.array<double>(kSums)[k] = sum;
  }
  if (threadIdx.x == 0) job.array<double>(kSums)[kMostSums] = double(job.size);
}

}  // namespace

cudaError_t add_up(const Table& table, int sums, void* stream) {
  return launch(add_up_tasks, table.count, kThreads, stream, table, sums);
}

}  // namespace fused_optim::cuda
