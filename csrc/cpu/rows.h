// The row traversal, for the formats that a rule steps where they lie.
#pragma once

#include "core/row_stages.h"
#include "span.h"
#include "visible_rows.h"

namespace fused_optim::cpu {

// Derives the mask from the gradient and advances the rows' own states, as far as the job has them.
// The first slice of a row does so for the whole row.
template <class Plan>
void prepare_rows(const Job& job, const AnyPlan& any_plan, int64_t index) {
  const Plan& plan = any_plan.as<Plan>();
  const bool measures = job.arrays[kRowMoment];
  const RowTile tile = RowTile::at(job, uint32_t(index));
  if (tile.first_column != 0) return;
  const RowSelection selection = RowSelection::of(job);
  for (int64_t i = tile.first_candidate; i < tile.first_candidate + tile.rows; ++i) {
    if (job.derives_mask) {
      visit_grad_bits(job, [&](auto any) {
        const auto* grads = job.array<decltype(any)>(kGrad) + job.grad_strides.at(i, 0);
        const int64_t stride = job.grad_strides.column;
        for (int64_t column = 0; column < job.width; ++column) any |= grads[column * stride];
        job.array<uint8_t>(kMask)[i] = is_nonzero(any);
      });
    }
    if (!(measures || job.arrays[kRowStep]) || !selection.is_visible(i)) continue;
    const int64_t row = selection.row(i);
    advance_row(job, plan, row, measures ? measure_row(job, plan, i, row, 0, 1) : 0);
  }
}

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
    return SpanStart::in_row(job, candidate, selection.row(candidate), column);
  };

  // Inside the main loop, these calls of libm would spill its registers and hold up its prefetches.
  const float* steps = job.array<float>(kRowStep);
  [[maybe_unused]] Real corrections[kMaxTileRows];
  if constexpr (kCountsRowSteps<typename K::Rule>) {
    for (int listed = 0; steps && listed < count; ++listed) {
      const int64_t row = selection.row(tile.first_candidate + visible[listed]);
      corrections[listed] = tensor_plan.rule.row_correction(steps[row]);
    }
  }

  const bool merges_rows = IsPlain && !steps;
  const int rows_ahead = tile.columns < 16 ? 48 : 12;
  const bool is_dense = IsPlain || has_dense_rows(job);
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

    [[maybe_unused]] const int64_t row = selection.row(tile.first_candidate + visible[listed]);
    auto plan = tensor_plan;
    if constexpr (kCountsRowSteps<typename K::Rule>) {
      if (steps) plan.rule.correct_by(corrections[listed]);
    }
    if constexpr (K::kHasRowMoment) plan.rule.row_moment = job.array<Real>(kRowMoment)[row];
    const int64_t end = tile.first_column + run * tile.columns;
    const auto scales_at = [&](int64_t column) {
      return lr_scales ? lr_scales + column : kOnes<Real>.data();
    };
    // A few elements do not pay for setting up a vector loop.
    if (end - tile.first_column < 8 || !is_dense) {
      for (int64_t column = tile.first_column; column < end; ++column) {
        update_span<K, !IsPlain>(job, plan, start_of(listed, column), 1, scales_at(column));
      }
      continue;
    }
    for (int64_t column = tile.first_column; column < end; column += kBlockSize) {
      const LoopIndex length = smaller<int64_t>(kBlockSize, end - column);
      update_span<K, !IsPlain>(job, plan, start_of(listed, column), length, scales_at(column));
    }
  }
}

template <class K>
FO_INLINE void rows_tile(const Job& shared_job, const AnyPlan& shared_plan, int64_t index) {
  const Job job = shared_job;
  const auto plan = shared_plan.as<PlanFor<K>>();
  const RowTile tile = RowTile::at(job, uint32_t(index));
  if constexpr (K::kTakesPlainMasks && std::is_same_v<typename K::Real, float>) {
    if (!(job.arrays[kLrScale] || job.arrays[kRowIndex] || job.is_strided)) {
      return step_rows<K, true>(job, plan, tile);
    }
  }
  step_rows<K, false>(job, plan, tile);
}

// A piece of a row that has been widened.
template <class K>
FO_INLINE void row_span(const Job& job, const AnyPlan& plan, int64_t first, int64_t count,
                        int64_t row, int64_t column) {
  const float* lr_scales = job.array<float>(kLrScale);
  update_span<K, true>(job, RowStates<K>::of(job, row).plan(job, plan.as<PlanFor<K>>()),
                       SpanStart::dense(first), count,
                       lr_scales ? lr_scales + column : kOnes<float>.data());
}

}  // namespace fused_optim::cpu
