// A pack of a gradient's elements in the general row traversal, where each element may have a place
// and a plan of its own.
#pragma once

#include "core/row_states.h"
#include "rows.cuh"
#include "warp_step.cuh"

namespace fused_optim::cuda {

// The chosen ones of N elements that lie anywhere.
template <int N>
struct Scattered {
  int64_t at[N];
  uint32_t chosen;
  bool are_neighbours;  // and all N may be read

  template <class T>
  __device__ __forceinline__ bool is_whole(const T* array) const {
    return are_neighbours && uintptr_t(array + at[0]) % smaller<size_t>(sizeof(T) * N, 16) == 0;
  }

  template <class T>
  __device__ __forceinline__ Pack<T, N> load(const T* array) const {
    if (is_whole(array)) return Whole<N>{at[0]}.load(array);
    Pack<T, N> pack;
    FO_UNROLL
    for (int i = 0; i < N; ++i) pack.at[i] = chosen >> i & 1 ? array[at[i]] : T(0);
    return pack;
  }

  template <class T>
  __device__ __forceinline__ void store(T* array, const Pack<T, N>& pack) const {
    if (is_whole(array) && chosen == (1u << N) - 1) return Whole<N>{at[0]}.store(array, pack);
    FO_UNROLL
    for (int i = 0; i < N; ++i) {
      if (chosen >> i & 1) array[at[i]] = T(pack.at[i]);
    }
  }
};

// `first` counts in the tile.
template <class K>
__device__ __forceinline__ void step_row_pack(const Job& job, const Arrays<K>& arrays,
                                              const PlanFor<K>& plan, const RowTile& tile,
                                              int first, uint32_t chosen) {
  constexpr int N = WarpShape<K>::kPack;
  const RowSelection selection = RowSelection::of(job);
  const bool is_inside = first + N <= tile.elements;
  int64_t candidates[N], rows[N], columns[N];
  FO_UNROLL
  for (int i = 0; i < N; ++i) {
    const int element = smaller(first + i, tile.elements - 1);
    candidates[i] = tile.first_candidate + tile.row_of(element);
    rows[i] = selection.row(candidates[i]);
    columns[i] = tile.start + element - candidates[i] * job.width;
  }
  // An element that is not chosen may be in a row that does not exist.
  const bool are_real = is_inside && (!selection.row_indices || chosen == (1u << N) - 1);
  const auto places = [&](const int64_t* own_rows, RowStrides strides) {
    Scattered<N> access{{}, chosen, are_real};
    FO_UNROLL
    for (int i = 0; i < N; ++i) {
      access.at[i] = strides.at(own_rows[i], columns[i]);
      access.are_neighbours &= access.at[i] == access.at[0] + i;
    }
    return access;
  };

  Fragment<K, N> fragment;
  fragment.load(arrays, places(rows, job.weight_strides), places(rows, job.state_strides));
  fragment.load_grads(arrays, places(candidates, job.grad_strides));
  if (plan.writes_grad)
    fragment.store_grads(arrays, places(candidates, job.grad_strides), plan.unscale);

  const auto* lr_scales = static_cast<const typename K::Real*>(job.arrays[kLrScale]);
  PlanFor<K> row_plan = plan;
  FO_UNROLL
  for (int i = 0; i < N; ++i) {
    if (!(chosen >> i & 1)) continue;
    const bool continues_a_row =
        i > 0 && chosen >> (i - 1) & 1 && rows[i] == rows[larger(i - 1, 0)];
    if (!continues_a_row) row_plan = plan_for_row<K>(job, plan, rows[i]);
    PlanFor<K> own = row_plan;
    if (lr_scales) own.rule.scale_lr(lr_scales[columns[i]]);
    fragment.step_one(i, own, uint32_t(rows[i] * job.width + columns[i]));
  }
  fragment.store(arrays, places(rows, job.weight_strides), places(rows, job.state_strides));
}

}  // namespace fused_optim::cuda
