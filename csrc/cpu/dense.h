// The dense traversal, for the formats that a rule steps where they lie.
#pragma once

#include "kernels.h"
#include "pairs.h"
#include "span.h"

namespace fused_optim::cpu {

template <class K, class Set>
FO_INLINE void dense_span(const Job& shared_job, const AnyPlan& shared_plan, int64_t first,
                          int64_t end, double*) {
  constexpr int64_t kAhead = 4 * kBlockSize;
  // Copies, which the compiler knows that no store can change.
  const Job job = shared_job;
  const auto plan = shared_plan.as<PlanFor<K>>();
  // The usual case has a loop of its own, whose length is known.
  if (!plan.rule.uses_rare_options()) {
    const auto usual = plan.without_rare_options();
    for (; end - first >= kBlockSize; first += kBlockSize) {
      if (Set::kPrefetches) prefetch_span<K>(job, SpanStart::dense(first + kAhead), kBlockSize);
      if constexpr (kIsAll16Bit<K>) {
        if (job.has_narrow_grad() && !plan.writes_grad) {
          update_pairs<K>(job, usual, first);
          continue;
        }
      }
      update_span<K>(job, usual, SpanStart::dense(first), kBlockSize);
    }
  }
  for (; first < end; first += kBlockSize) {
    update_span<K>(job, plan, SpanStart::dense(first), smaller<int64_t>(kBlockSize, end - first));
  }
}

// The order of the additions is written out, so every instruction set gives the same bits.
template <class K>
FO_INLINE void measure_span(const Job& job, const AnyPlan& shared_plan, int64_t first, int64_t end,
                            double* sums) {
  constexpr int kSums = kSumCount<typename K::Rule>;
  constexpr LoopIndex kLanes = 16;
  const auto plan = shared_plan.as<PlanFor<K>>();
  for (; first < end; first += kWidenedElements) {
    const LoopIndex count = smaller(kWidenedElements, end - first);
    auto span = span_at<K>(job, SpanStart::dense(first));
    span.grads = job.array<typename K::Real>(kGrad) + first;
    alignas(kCacheLine) double terms[kSums][kWidenedElements];
    FO_INDEPENDENT
    for (LoopIndex i = 0; i < count; ++i) {
      double own[kSums];
      measure_element(span, span.moments, i, plan, own);
      FO_UNROLL
      for (int k = 0; k < kSums; ++k) terms[k][i] = own[k];
    }
    for (int k = 0; k < kSums; ++k) {
      const LoopIndex padded = ceil_div(count, kLanes) * kLanes;
      for (LoopIndex i = count; i < padded; ++i) terms[k][i] = 0;
      double lanes[kLanes] = {};
      for (LoopIndex start = 0; start < padded; start += kLanes) {
        FO_INDEPENDENT
        for (LoopIndex lane = 0; lane < kLanes; ++lane) lanes[lane] += terms[k][start + lane];
      }
      double sum = 0;
      for (const double lane : lanes) sum += lane;
      sums[k] += sum;
    }
  }
}

}  // namespace fused_optim::cpu
