// The usual options of a masked step, at nearly the plain step's speed: counters for each row,
// lr_scale, and gaps between the weights' rows. The states and the gradient stay in whole packs.
#pragma once

#include "rows.cuh"
#include "warp_step.cuh"

namespace fused_optim::cuda {

// The chosen ones of N neighbours of a tile, in an array with `gap` elements after each row.
template <int N>
struct WithGaps {
  const RowTile& tile;
  int first, gap;
  uint32_t chosen;

  __device__ __forceinline__ int at(int i) const {
    return first + i + tile.row_of(first + i) * gap;
  }

  template <class T>
  __device__ __forceinline__ Pack<T, N> load(const T* start_of_tile) const {
    Pack<T, N> pack;
    FO_UNROLL
    for (int i = 0; i < N; ++i) pack.at[i] = chosen >> i & 1 ? start_of_tile[at(i)] : T(0);
    return pack;
  }

  template <class T>
  __device__ __forceinline__ void store(T* start_of_tile, const Pack<T, N>& pack) const {
    FO_UNROLL
    for (int i = 0; i < N; ++i) {
      if (chosen >> i & 1) start_of_tile[at(i)] = T(pack.at[i]);
    }
  }
};

// The factors of a tile's rows and columns, which its block works out once.
template <class K>
class RowOptions {
  using Real = typename K::Real;
  static constexpr int N = WarpShape<K>::kPack;

 public:
  // All of the block must call it.
  __device__ __forceinline__ RowOptions(const Job& job, const PlanFor<K>& plan, const RowTile& tile,
                                        Arrays<K>& arrays)
      : tile_(tile),
        gap_(int(job.weight_strides.row - job.width)),
        counts_(job.arrays[kRowStep]),
        scales_(job.arrays[kLrScale]) {
    if (gap_ != 0) arrays.weights += tile.start + tile.first_candidate * gap_;
    if (counts_) {
      const float* steps = job.array<float>(kRowStep) + tile.first_candidate;
      for (int first = threadIdx.x; first < tile.rows(); first += kRowThreads * 4) {
        const auto own = Interleaved<4, kRowThreads>{first, tile.rows() - first}.load(steps);
        FO_UNROLL
        for (int i = 0, row = first; i < 4; ++i, row += kRowThreads) {
          // Only hidden rows are still at step 0.
          if (row < tile.rows() && own.at[i] != 0)
            of_row(row) = plan.rule.row_correction(own.at[i]);
        }
      }
    }
    for (int column = threadIdx.x; scales_ && column < tile.columns; column += kRowThreads) {
      of_column(column) = job.array<Real>(kLrScale)[column];
    }
    if (counts_ || scales_) __syncthreads();
  }

  // `first` counts in the tile.
  template <class Access>
  __device__ __forceinline__ void step(const Arrays<K>& arrays, const PlanFor<K>& plan, int first,
                                       Access access) const {
    const WithGaps<N> with_gaps{tile_, first, gap_, access.chosen};
    Fragment<K, N> fragment;
    gap_ != 0 ? fragment.load(arrays, with_gaps, access) : fragment.load(arrays, access, access);
    fragment.load_grads(arrays, access);
    if (plan.writes_grad) fragment.store_grads(arrays, access, plan.unscale);
    // Reading the factors first lets those loads overlap with the others.
    Real by_row[N], by_column[N];
    FO_UNROLL
    for (int i = 0; i < N; ++i) by_row[i] = by_column[i] = 1;
    if (counts_) {
      FO_UNROLL
      for (int i = 0; i < N; ++i) by_row[i] = of_row(tile_.row_of(first + i));
    }
    if (scales_) {
      FO_UNROLL
      for (int i = 0; i < N; ++i) by_column[i] = of_column(tile_.column_of(first + i));
    }
    FO_UNROLL
    for (int i = 0; i < N; ++i) {
      PlanFor<K> own = plan;
      own.rule.correct_by(by_row[i]);
      own.rule.scale_lr(by_column[i]);
      fragment.step_one(i, own, uint32_t(access.first) + i);
    }
    gap_ != 0 ? fragment.store(arrays, with_gaps, access) : fragment.store(arrays, access, access);
  }

 private:
  // The more columns a tile has, the fewer rows. A pack may reach beyond the last.
  static __device__ __forceinline__ Real& of_column(int column) {
    __shared__ Real factors[kRowTileElements + 2 * N];
    return factors[column];
  }
  __device__ __forceinline__ Real& of_row(int row) const { return of_column(tile_.columns + row); }

  const RowTile& tile_;
  int gap_;
  bool counts_, scales_;
};

}  // namespace fused_optim::cuda
