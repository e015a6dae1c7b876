// The row traversal. Like traversals.h, it is compiled for each instruction set.
#pragma once

#include "core/row_selection.h"
#include "span.h"
#include "tiles.h"

namespace fused_optim::cpu {
namespace {

// A bit for each of eight bytes, set where that is not zero.
FO_INLINE uint64_t nonzero_bytes(const uint8_t* bytes) {
  constexpr uint64_t kLow7 = 0x7f7f7f7f7f7f7f7full;
  const uint64_t word = *reinterpret_cast<const Unaligned<uint64_t>*>(bytes);
  return ((((word & kLow7) + kLow7) | word) & ~kLow7) * 0x0002040810204081ull >> 56;
}

FO_INLINE int list_visible_rows(const RowSelection& selection, const RowTile& tile,
                                uint16_t* visible) {
  int count = 0, row = 0;
  for (; selection.mask && !selection.row_indices && row + 64 <= tile.rows; row += 64) {
    uint64_t bits = 0;
    FO_UNROLL
    for (int i = 0; i < 64; i += 8)
      bits |= nonzero_bytes(selection.mask + tile.first_candidate + row + i) << i;
    for (; bits; bits &= bits - 1) visible[count++] = uint16_t(row + __builtin_ctzll(bits));
  }
  for (; row < tile.rows; ++row) {
    visible[count] = uint16_t(row);
    count += selection.is_visible(tile.first_candidate + row);
  }
  return count;
}

template <class Real>
constexpr auto kOnes = [] {
  std::array<Real, kBlockSize> ones;
  ones.fill(1);
  return ones;
}();

// `IsPlain` promises dense arrays and one rate for all columns. Narrow rows take a third longer
// without that promise.
template <class K, bool IsPlain>
FO_INLINE void step_rows(const Job& job, const PlanFor<K>& tensor_plan, const RowTile& tile) {
  using Real = typename K::Real;
  const RowSelection selection = RowSelection::of(job);
  const Real* lr_scales = job.array<Real>(kLrScale);

  // Listing the rows first tells what to prefetch.
  uint16_t visible[kMaxTileRows];
  const int count = list_visible_rows(selection, tile, visible);
  const auto start_of = [&](int listed, int64_t column) {
    const int64_t candidate = tile.first_candidate + visible[listed];
    if constexpr (IsPlain) return SpanStart::dense(candidate * job.width + column);
    const int64_t row = selection.row(candidate);
    return SpanStart{job.weight_strides.at(row, column), job.state_strides.at(row, column),
                     job.grad_strides.at(candidate, column), row * job.width + column};
  };

  // Inside the main loop, these calls of libm would spill its registers and hold up its prefetches.
  const float* steps = job.array<float>(kRowStep);
  Real corrections[kMaxTileRows];
  for (int listed = 0; steps && listed < count; ++listed) {
    const int64_t row = selection.row(tile.first_candidate + visible[listed]);
    corrections[listed] = tensor_plan.rule.row_correction(steps[row]);
  }

  const bool merges_rows = IsPlain && !steps;
  const int rows_ahead = tile.columns < 16 ? 48 : 12;
  const bool has_dense_rows =
      IsPlain || (job.weight_strides.column == 1 && job.state_strides.column == 1 &&
                  job.grad_strides.column == 1);
  for (int listed = 0, prefetched = 0, run; listed < count; listed += run) {
    run = 1;
    while (merges_rows && listed + run < count && visible[listed + run] == visible[listed] + run)
      ++run;
    // The processor prefetches inside a long run by itself.
    prefetched = larger(prefetched, listed + run);
    for (; prefetched < smaller(listed + run + rows_ahead, count); ++prefetched) {
      const int last = smaller(tile.columns, kBlockSize) - 1;
      if (last >= 8) prefetch_span<K>(job, start_of(prefetched, 0), last);
      prefetch_span<K>(job, start_of(prefetched, last), 1);
    }

    const int64_t row = selection.row(tile.first_candidate + visible[listed]);
    auto plan = tensor_plan;
    if (steps) plan.rule.correct_by(corrections[listed]);
    if constexpr (K::kHasRowSquares) plan.rule.row_square = job.array<Real>(kRowSquare)[row];
    const int64_t end = tile.first_column + run * tile.columns;
    const auto scales_at = [&](int64_t column) {
      return lr_scales ? lr_scales + column : kOnes<Real>.data();
    };
    // A few elements do not pay for setting up a vector loop.
    if (end - tile.first_column < 8 || !has_dense_rows) {
      for (int64_t column = tile.first_column; column < end; ++column) {
        update_span<K, false, !IsPlain>(job, plan, start_of(listed, column), 1, scales_at(column));
      }
      continue;
    }
    for (int64_t column = tile.first_column; column < end; column += kBlockSize) {
      const LoopIndex length = smaller<int64_t>(kBlockSize, end - column);
      update_span<K, false, !IsPlain>(job, plan, start_of(listed, column), length,
                                      scales_at(column));
    }
  }
}

template <class K>
FO_TARGET void rows_tile(const Job& shared_job, const void* shared_plan, int64_t index) {
  const Job job = shared_job;
  const auto plan = *static_cast<const PlanFor<K>*>(shared_plan);
  const RowTile tile = RowTile::at(job, uint32_t(index));
  if constexpr (!K::kHasRowSquares) {
    if (!(job.arrays[kLrScale] || job.arrays[kRowIndex] || job.is_strided)) {
      return step_rows<K, true>(job, plan, tile);
    }
  }
  step_rows<K, false>(job, plan, tile);
}

}  // namespace
}  // namespace fused_optim::cpu
