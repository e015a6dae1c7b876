// The row traversal with 8-bit moments. A few lanes share each block of a visible row.
#pragma once

#include "scattered.cuh"

namespace fused_optim::cuda {

constexpr int kRowBlockPack = kBlockSize / kWarp;

// `block` counts through the candidates. Lanes without one only take part in the shuffles.
template <class K>
__device__ __forceinline__ void step_row_block(const Job& job, const Arrays<K>& arrays,
                                               const PlanFor<K>& plan, bool has_one, int64_t block,
                                               BlockLanes lanes) {
  constexpr int N = kRowBlockPack;
  const int member = threadIdx.x % lanes.count;
  const int64_t candidate = has_one ? block / job.blocks_in_a_row() : 0;
  const int64_t part = has_one ? block - candidate * job.blocks_in_a_row() : 0;
  const int64_t row = has_one ? RowSelection::of(job).row(candidate) : 0;
  int64_t candidates[N], rows[N], columns[N];
  uint32_t chosen = 0;
  FO_UNROLL
  for (int i = 0; i < N; ++i) {
    candidates[i] = candidate;
    rows[i] = row;
    columns[i] = part * kBlockSize + member + i * lanes.count;
    chosen |= uint32_t(has_one && columns[i] < job.width) << i;
  }
  const Scattered<N> weights{rows, columns, job.weight_strides, chosen};
  const Scattered<N> states{rows, columns, job.state_strides, chosen};
  const Scattered<N> grads{candidates, columns, job.grad_strides, chosen};
  const int64_t own_scale = row * job.blocks_in_a_row() + part;

  Fragment<K, N> fragment;
  fragment.load(arrays, weights, states);
  FO_UNROLL
  for (int k = 0; k < K::kMoments; ++k) {
    fragment.scales[k] = has_one ? arrays.scales[k][own_scale] : 0.0f;
  }
  const RowStates<K> row_states = RowStates<K>::of(job, row);
  fragment.load_lr_scales(job, columns[0], lanes.count);
  fragment.load_grads(arrays, grads);
  if (plan.writes_grad) fragment.store_grads(arrays, grads, plan.unscale);

  fragment.template step<true>(row_states.plan(job, plan), uint32_t(row * job.width + columns[0]),
                               lanes.count, lanes);
  fragment.store(arrays, weights, states);
  __syncwarp();  // every lane has read the old scales
  FO_UNROLL
  for (int k = 0; k < K::kMoments; ++k) {
    if (has_one && member == 0) arrays.scales[k][own_scale] = fragment.scales[k];
  }
}

// A tile steps the blocks that start in it.
template <class K>
__global__ void __launch_bounds__(kRowThreads) step_row_blocks(const Table table) {
  constexpr int kWarps = kRowThreads / kWarp;
  const Task& task = table.find(blockIdx.x);
  const Job& job = task.job;
  const auto plan = task.plan.as<PlanFor<K>>();
  if (plan.skipped) return;
  const RowTile tile(job);
  const RowSelection selection = RowSelection::of(job);
  const Arrays<K> arrays(job);
  const auto blocks_before = [&](int64_t element) {
    return element / job.width * job.blocks_in_a_row() +
           ceil_div<int64_t>(element % job.width, kBlockSize);
  };
  BlockLanes lanes{1};
  while (lanes.count < kWarp && lanes.count * kRowBlockPack < job.width) lanes.count *= 2;

  const int lane = threadIdx.x % kWarp;
  const int64_t end = blocks_before(tile.start + tile.elements);
  for (int64_t first = blocks_before(tile.start) + threadIdx.x / kWarp; first < end;
       first += kRowThreads) {
    const int64_t own = first + lane * kWarps;
    uint32_t visible =
        __ballot_sync(kAllLanes, own < end && selection.is_visible(own / job.blocks_in_a_row()));
    while (visible != 0) {
      uint32_t from_own = 0;  // the blocks left, from the one that this lane works on
      for (int leader = 0; leader < kWarp; leader += lanes.count, visible &= visible - 1) {
        if (leader <= lane) from_own = visible;
      }
      step_row_block(job, arrays, plan, from_own != 0, first + (__ffs(from_own) - 1) * kWarps,
                     lanes);
    }
  }
}

}  // namespace fused_optim::cuda
