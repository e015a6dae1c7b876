// The Measure stage of the dense traversal. Each block writes its sums, and `add_up` joins them.
#pragma once

#include "table.cuh"
#include "warp_step.cuh"

namespace fused_optim::cuda {

constexpr int kMeasureThreads = 128;

template <class K>
__global__ void __launch_bounds__(kMeasureThreads, 1024 / kMeasureThreads)
    dense_measure(const Table table) {
  constexpr int kSums = kSumCount<typename K::Rule>, kRun = WarpShape<K>::kElements;
  constexpr int kTile = kMeasureThreads / kWarp * kRun;
  const Task& task = table.find(blockIdx.x);
  const Job& job = task.job;
  const auto plan = task.plan.as<PlanFor<K>>();
  const Arrays<K> arrays(job);
  const int64_t first =
      int64_t(blockIdx.x - job.first_tile) * kMeasuredElements + threadIdx.x / kWarp * kRun;
  double sums[kSums] = {};
  if (!plan.skipped & (first < job.size)) {
    if (threadIdx.x == 0 && first + kMeasuredElements <= job.size) {
      arrays.prefetch_for_sums(first, kMeasuredElements);
    }
    visit_own_packs<K, kMeasuredElements / kTile, kTile>(job, first, [&](auto access, bool inside) {
      // Without its rare options, a rule may not need the weights at all.
      if constexpr (K::kReads == Stage::kWeights) {
        if (!plan.rule.uses_rare_options()) {
          return load_pack(arrays, access, inside)
              .measure(plan.without_rare_options(), access, sums);
        }
      }
      load_pack(arrays, access, inside).measure(plan, access, sums);
    });
  }
  FO_UNROLL
  for (int k = 0; k < kSums; ++k) {
    if (k > 0) __syncthreads();
    const double sum = sum_over_block<kMeasureThreads>(sums[k]);
    if (threadIdx.x == 0) table.partial_sums[int64_t(blockIdx.x) * kSums + k] = sum;
  }
}

// Writes each task's sums, in a fixed order.
cudaError_t add_up(const Table& table, int sums, void* stream);

template <class K>
cudaError_t launch_measure(const Batch&, const Table& table, uint32_t blocks, void* stream) {
  const cudaError_t error = launch(dense_measure<K>, blocks, kMeasureThreads, stream, table);
  return error == cudaSuccess ? add_up(table, kSumCount<typename K::Rule>, stream) : error;
}

}  // namespace fused_optim::cuda
