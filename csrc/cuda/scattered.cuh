// A thread's elements in the general row traversal, where each has a place and a plan of its own.
#pragma once

#include "core/row_stages.h"
#include "rows.cuh"
#include "warp_step.cuh"

namespace fused_optim::cuda {

// The chosen ones of N elements that lie anywhere.
template <int N>
struct Scattered {
  const int64_t (&rows)[N], (&columns)[N];
  RowStrides strides;
  uint32_t chosen;

  template <class T>
  __device__ __forceinline__ Pack<T, N> load(const T* array) const {
    Pack<T, N> pack;
    FO_UNROLL
    for (int i = 0; i < N; ++i) {
      pack.at[i] = chosen >> i & 1 ? array[strides.at(rows[i], columns[i])] : T(0);
    }
    return pack;
  }

  template <class T>
  __device__ __forceinline__ void store(T* array, const Pack<T, N>& pack) const {
    FO_UNROLL
    for (int i = 0; i < N; ++i) {
      if (chosen >> i & 1) array[strides.at(rows[i], columns[i])] = T(pack.at[i]);
    }
  }
};

// `elements` count in the tile. The chosen ones are stepped. `carried` has them, and those whose
// states are only read and written back. The others may be anything.
template <class K, int N>
__device__ __forceinline__ void step_scattered(const Job& job, const Arrays<K>& arrays,
                                               const PlanFor<K>& plan, const RowTile& tile,
                                               const int (&elements)[N], uint32_t chosen,
                                               uint32_t carried) {
  const RowSelection selection = RowSelection::of(job);
  int64_t candidates[N], rows[N], columns[N];
  RowStates<K> row_states[N];
  FO_UNROLL
  for (int i = 0; i < N; ++i) {
    const int element = carried >> i & 1 ? elements[i] : 0;
    candidates[i] = tile.first_candidate + tile.row_of(element);
    rows[i] = selection.row(candidates[i]);
    columns[i] = tile.start + element - candidates[i] * job.width;
  }
  const Scattered<N> weights{rows, columns, job.weight_strides, chosen};
  const Scattered<N> states{rows, columns, job.state_strides, carried};
  const Scattered<N> grads{candidates, columns, job.grad_strides, chosen};

  Fragment<K, N> fragment;
  fragment.load(arrays, weights, states);
  FO_UNROLL
  for (int i = 0; i < N; ++i) {
    if (chosen >> i & 1) row_states[i] = RowStates<K>::of(job, rows[i]);
  }
  fragment.load_grads(arrays, grads);
  if (plan.writes_grad) fragment.store_grads(arrays, grads, plan.unscale);

  [[maybe_unused]] const auto* lr_scales =
      static_cast<const typename K::Real*>(job.arrays[kLrScale]);
  FO_UNROLL
  for (int i = 0; i < N; ++i) {
    if (!(chosen >> i & 1)) continue;
    PlanFor<K> own = row_states[i].plan(job, plan);
    if constexpr (K::Rule::kScalesLr) {
      if (lr_scales) own.rule.scale_lr(lr_scales[columns[i]]);
    }
    fragment.step_one(i, own, uint32_t(rows[i] * job.width + columns[i]));
  }
  fragment.store(arrays, weights, states);
}

}  // namespace fused_optim::cuda
