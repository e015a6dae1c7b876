// The Measure stage of the dense traversal. Each block writes its sums, and `add_up` joins them.
#pragma once

#include "strips.cuh"

namespace fused_optim::cuda {

constexpr int kMeasureThreads = 128;

// Calls `visitor` with the plan. Without its rare options, a rule may not need the weights at all.
template <class K, class Visitor>
__device__ __forceinline__ void visit_plan(const PlanFor<K>& plan, Visitor visitor) {
  if constexpr (K::kReads == Stage::kWeights) {
    if (plan.is_usual) {
      return visitor(plan.without_rare_options(), std::integral_constant<int, 64>{});
    }
  }
  visitor(plan, std::integral_constant<int, kStripBytes<K>>{});
}

template <class K>
__device__ __forceinline__ void measure_block(const Job& job, const PlanFor<K>& given,
                                              double* sums) {
  const uint32_t block = blockIdx.x - job.first_tile;
  if constexpr (K::kFactors > 0 && std::is_same_v<typename K::Real, float>) {
    if (has_strips(job)) {
      const LineTile<float> tile(job, block, true);
      return visit_plan<K>(given, [&](const PlanFor<K>& plan, auto bytes) {
        visit_strip<K, kMeasureThreads / kWarp, bytes()>(
            job, tile,
            [&](auto& fragment, int, InTile place) { fragment.measure(plan, place, sums); });
      });
    }
  }
  constexpr int kRun = WarpShape<K>::kElements, kTile = kMeasureThreads / kWarp * kRun;
  const int64_t first = int64_t(block) * kMeasuredElements + threadIdx.x / kWarp * kRun;
  if (first >= job.size) return;
  const Arrays<K> arrays(job);
  if (threadIdx.x == 0 && first + kMeasuredElements <= job.size) {
    arrays.prefetch_for_sums(first, kMeasuredElements);
  }
  constexpr int kRuns = kMeasuredElements / kTile;
  visit_own_packs<K, kRuns, kTile>(job, first, kRuns, [&](auto access, bool inside) {
    visit_plan<K>(given, [&](const PlanFor<K>& plan, auto) {
      load_pack(arrays, access, inside).measure(plan, access, sums);
    });
  });
}

template <class K>
__global__ void __launch_bounds__(kMeasureThreads, 1024 / kMeasureThreads)
    dense_measure(const Table table) {
  constexpr int kSums = kSumCount<typename K::Rule>;
  const Task& task = table.find(blockIdx.x);
  const auto plan = task.plan.as<PlanFor<K>>();
  double sums[kSums] = {};
  if (!plan.skipped) measure_block<K>(task.job, plan, sums);
  FO_UNROLL
  for (int k = 0; k < kSums; ++k) {
    if (k > 0) __syncthreads();
    const double sum = sum_over_block<kMeasureThreads>(sums[k]);
    if (threadIdx.x == 0) table.partial_sums[int64_t(blockIdx.x) * kSums + k] = sum;
  }
}

template <class K>
int64_t count_measuring_blocks(const Job& job) {
  if (K::kFactors > 0 && has_strips(job)) return Tiling(job, true).tiles;
  return ceil_div<int64_t>(job.size, kMeasuredElements);
}

// Writes each task's sums, in a fixed order.
cudaError_t add_up(const Table& table, uint32_t blocks, int sums, void* stream);

template <class K>
cudaError_t launch_measure(const Batch&, const Table& table, uint32_t blocks, void* stream) {
  const cudaError_t error = launch(dense_measure<K>, blocks, kMeasureThreads, stream, table);
  return error == cudaSuccess ? add_up(table, blocks, kSumCount<typename K::Rule>, stream) : error;
}

}  // namespace fused_optim::cuda
