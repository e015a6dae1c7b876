// The tiles of a large matrix, for the stages that only sum. A thread keeps to the same columns, so
// their factors and sums stay in its registers, and it loads several rows before it uses any.
#pragma once

#include "table.cuh"
#include "warp_step.cuh"

namespace fused_optim::cuda {

constexpr int kStripPack = Tiling::kGpuColumns / kWarp;
static_assert(kStripPack == kFactorAlignment);

// Of a factored job. Such tiles are never more than its blocks of kMeasuredElements would be.
FO_INLINE bool has_strips(const Job& job) {
  const Box own = job.factored.own;
  return job.aligned && job.format.weight != StorageId::kFloat64 && own.rows >= 64 &&
         own.columns >= Tiling::kGpuColumns && has_aligned_rows(job);
}

// A pack beyond the tile has the values of another.
struct InTile {
  bool is_inside;
  __device__ __forceinline__ bool has(int) const { return is_inside; }
};

// Calls `visitor` with each of this thread's packs, its row in the tile, and an InTile. All lanes
// of a warp have the same rows. A thread loads `Bytes` of gradients at once.
template <class K, int Warps, int Bytes, class Visitor>
__device__ __forceinline__ void visit_strip(const Job& job, const LineTile<float>& tile,
                                            Visitor visitor) {
  constexpr int N = kStripPack;
  const int own_column = threadIdx.x % kWarp * N, rows = int(tile.size.rows);
  const bool has_columns = own_column < tile.size.columns;
  const int column = has_columns ? own_column : 0;
  const int64_t first = tile.first_element() + column, pitch = job.factored.own.columns;
  Pack<float, N> of_columns[kMostFactored];
  const float* of_rows[kMostFactored];
  FO_UNROLL
  for (int k = 0; k < K::kFactors; ++k) {
    const Lines<float> lines(job, k);
    of_rows[k] = lines.row(tile.start.matrices, tile.start.rows);
    of_columns[k] = Whole<N>{column}.load(lines.column(tile.start.matrices, tile.start.columns));
  }

  // A branch on the gradient's width would keep the loads apart.
  const auto run = [&](auto is_narrow) {
    constexpr int kAtOnce = Bytes / N / (is_narrow() ? 2 : 4);
    Arrays<K> arrays(job);
    arrays.narrow_grad = is_narrow();
#pragma unroll 1
    for (int top = threadIdx.x / kWarp * kAtOnce; top < rows; top += Warps * kAtOnce) {
      Fragment<K, N> fragments[kAtOnce];
      FO_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        const int row = smaller(top + j, rows - 1);
        fragments[j] = load_pack<K, false>(arrays, Whole<N>{first + row * pitch}, true);
        FO_UNROLL
        for (int k = 0; k < K::kFactors; ++k) {
          fragments[j].set_factors(k, of_rows[k][row], of_columns[k]);
        }
      }
      FO_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        visitor(fragments[j], top + j, InTile{has_columns && top + j < rows});
      }
    }
  };
  if constexpr (K::kHasNarrowGrad) {
    if (job.has_narrow_grad()) return run(std::true_type{});
  }
  run(std::false_type{});
}

// With more arrays than the gradient, fewer rows fill a thread's registers.
template <class K>
constexpr int kStripBytes = K::kReads == Stage::kGradient ? 64 : 32;

}  // namespace fused_optim::cuda
