// The dense traversal, for the formats that a rule steps where they lie.
#pragma once

#include "kernels.h"
#include "pairs.h"
#include "span.h"

namespace fused_optim::cpu {

// The factors of the rate, for at most kBlockSize elements from `first` on.
template <class Real>
FO_INLINE const Real* gather_lr_scales(const Job& job, int64_t first, LoopIndex count, Real* room) {
  const Real* row = job.array<Real>(kLrScale);
  if (!row) return kOnes<Real>.data();
  int64_t column = (job.first_element + first) % job.width;
  if (column + count <= job.width) return row + column;
  for (LoopIndex i = 0; i < count; ++i, column = column + 1 < job.width ? column + 1 : 0) {
    room[i] = row[column];
  }
  return room;
}

template <class K, class Set>
FO_INLINE void dense_span(const Job& shared_job, const AnyPlan& shared_plan, int64_t first,
                          int64_t end, void*) {
  constexpr int64_t kAhead = 4 * kBlockSize;
  // Copies, which the compiler knows that no store can change.
  const Job job = shared_job;
  const auto plan = shared_plan.as<PlanFor<K>>();
  // The usual case has a loop of its own, whose length is known.
  constexpr bool kScalesLr = K::Rule::kScalesLr;
  if (plan.is_usual) {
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
    const LoopIndex count = smaller<int64_t>(kBlockSize, end - first);
    typename K::Real room[kBlockSize];
    update_span<K, kScalesLr>(job, plan, SpanStart::dense(first), count,
                              kScalesLr ? gather_lr_scales(job, first, count, room) : nullptr);
  }
}

// The terms of at most kWidenedElements elements, for each sum in turn.
template <class K, int Sums>
FO_INLINE void work_out_terms(const Job& job, const PlanFor<K>& plan, int64_t first,
                              LoopIndex count, typename K::Real* terms) {
  using Real = typename K::Real;
  auto span = span_at<K>(job, SpanStart::dense(first));
  span.grads = job.array<Real>(kGrad) + first;
  alignas(kCacheLine) Real factors[kMostFactored][kWidenedElements];
  for (int k = 0; k < K::kFactors; ++k) {
    gather_factors(job, k, first, count, factors[k]);
    span.factors[k] = factors[k];
  }
  FO_INDEPENDENT
  for (LoopIndex i = 0; i < count; ++i) {
    Real own[Sums];
    measure_element(span, span.moments, i, plan, own);
    FO_UNROLL
    for (int k = 0; k < Sums; ++k) terms[k * kWidenedElements + i] = own[k];
  }
}

template <class K>
FO_INLINE void measure_span(const Job& job, const AnyPlan& shared_plan, int64_t first, int64_t end,
                            void* out) {
  using Real = typename K::Real;
  const auto plan = shared_plan.as<PlanFor<K>>();
  if constexpr (is_factoring(K::kStage)) {
    work_out_terms<K, 1>(job, plan, first, end - first, static_cast<Real*>(out));
  } else {
    constexpr int kSums = kSumCount<typename K::Rule>;
    for (; first < end; first += kWidenedElements) {
      const LoopIndex count = smaller(kWidenedElements, end - first);
      alignas(kCacheLine) Real terms[kSums * kWidenedElements];
      work_out_terms<K, kSums>(job, plan, first, count, terms);
      for (int k = 0; k < kSums; ++k) {
        static_cast<double*>(out)[k] += sum_in_lanes(terms + k * kWidenedElements, count);
      }
    }
  }
}

}  // namespace fused_optim::cpu
