// Joins the sums of a stage's blocks, and advances factored moments. No rule adds to it.
#include "lines.cuh"
#include "measure.cuh"

namespace fused_optim::cuda {
namespace {

constexpr int kThreads = 1024;

// A block for each task.
__global__ void __launch_bounds__(kThreads)
    add_up_tasks(const Table table, uint32_t all_blocks, int sums) {
  const Job& job = table.tasks[blockIdx.x].job;
  const bool is_last = blockIdx.x + 1 == table.count;
  const int64_t blocks =
      (is_last ? all_blocks : table.index->first_tile[blockIdx.x + 1]) - job.first_tile;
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

template <int Threads>
struct Block {
  __device__ int member() const { return threadIdx.x; }
  __device__ int size() const { return Threads; }
  __device__ double sum(double own) const { return sum_over_block<Threads>(own); }
};

__global__ void __launch_bounds__(kLineThreads) join_line_tiles(const Table table) {
  const Task& task = table.find(blockIdx.x);
  const uint32_t tile = blockIdx.x - task.job.first_tile;
  if (task.plan.as<PlanHead>().skipped || !task.job.arrays[kParts]) return;
  if (task.job.format.weight == StorageId::kFloat64) {
    return LineTile<double>(task.job, tile, true).join(Block<kLineThreads>{});
  }
  LineTile<float>(task.job, tile, true).join(Block<kLineThreads>{});
}

__global__ void __launch_bounds__(kThreads) advance_tiles(const Table table) {
  const Task& task = table.find(blockIdx.x);
  const PlanHead plan = task.plan.as<PlanHead>();
  const uint32_t tile = blockIdx.x - task.job.first_tile;
  if (plan.skipped) return;
  if (task.job.format.weight == StorageId::kFloat64) {
    return advance_factors<double>(task.job, plan.factoring, tile, Block<kThreads>{});
  }
  advance_factors<float>(task.job, plan.factoring, tile, Block<kThreads>{});
}

}  // namespace

cudaError_t join_lines(const Table& table, uint32_t blocks, void* stream) {
  return launch(join_line_tiles, blocks, kLineThreads, stream, table);
}

cudaError_t advance_lines(const Batch&, const Table& table, uint32_t blocks, void* stream) {
  return launch(advance_tiles, blocks, kThreads, stream, table);
}

cudaError_t add_up(const Table& table, uint32_t blocks, int sums, void* stream) {
  return launch(add_up_tasks, table.count, kThreads, stream, table, blocks, sums);
}

}  // namespace fused_optim::cuda
