// Steps consecutive elements where they lie in memory.
#pragma once

#include "core/update.h"
#include "factors.h"
#include "memory.h"

namespace fused_optim::cpu {

template <bool CanScaleLr>
struct InMemory {
  static constexpr bool kCanScaleLr = CanScaleLr;
  template <class T>
  using For = T;
  template <class T>
  using ForWeight = Unaligned<T>;
};

template <class K>
FO_INLINE void prefetch_span(const Job& job, SpanStart start, LoopIndex count) {
  const int64_t first = start.state, first_grad = start.grad;
  prefetch(job.array<typename K::Weight::Bits>(kWeight), start.weight, count);
  if (K::kHasNarrowGrad && job.has_narrow_grad()) {
    prefetch(job.array<typename K::NarrowGrad::Bits>(kGrad), first_grad, count);
  } else {
    prefetch(job.array<typename K::Real>(kGrad), first_grad, count);
  }
  FO_UNROLL
  for (int k = 0; k < K::kMoments; ++k) {
    prefetch(job.array<typename K::State::Bits>(kMoment + k), first, count);
  }
  if constexpr (K::kHasResidual) prefetch(job.array<uint16_t>(kResidual), first, count);
  if constexpr (K::kHasCopy) prefetch(job.array<typename K::Copy::Bits>(kCopy), first, count);
}

// The elements of a job from `start` on, without their gradients.
template <class K, bool ScalesLr = false>
FO_INLINE auto span_at(const Job& job, SpanStart start) {
  static_assert(!K::kBlockwise, "8-bit moments are widened");
  Span<K, InMemory<ScalesLr>> span{};
  if constexpr (K::kReads != Stage::kGradient) {
    span.weights = job.array<Unaligned<typename K::Weight::Bits>>(kWeight) + start.weight;
  }
  if constexpr (K::kHasResidual) span.residuals = job.array<uint16_t>(kResidual) + start.state;
  if constexpr (K::kHasCopy) span.copies = job.array<typename K::Copy::Bits>(kCopy) + start.state;
  FO_UNROLL
  for (int k = 0; k < K::kMoments; ++k) {
    span.moments[k] = job.array<typename K::State::Bits>(kMoment + k) + start.state;
  }
  span.first = uint32_t(start.element);
  span.stride = 1;
  return span;
}

template <class Real>
constexpr auto kOnes = [] {
  std::array<Real, kBlockSize> ones;
  ones.fill(1);
  return ones;
}();

// At most kBlockSize elements.
template <class K, bool ScalesLr = false>
FO_INLINE void update_span(const Job& job, const PlanFor<K>& plan, SpanStart start, LoopIndex count,
                           const typename K::Real* lr_scales = nullptr) {
  const int64_t first_grad = start.grad;
  using Real = typename K::Real;
  using NarrowGrad = typename K::NarrowGrad;
  const bool narrow = K::kHasNarrowGrad && job.has_narrow_grad();
  alignas(kCacheLine) Real widened[kBlockSize];
  Real* grads = narrow ? widened : job.array<Real>(kGrad) + first_grad;
  auto* narrow_grads = job.array<typename NarrowGrad::Bits>(kGrad) + first_grad;
  if (narrow) {
    FO_INDEPENDENT
    for (LoopIndex i = 0; i < count; ++i) widened[i] = NarrowGrad::load(narrow_grads[i]);
  }

  auto span = span_at<K, ScalesLr>(job, start);
  span.lr_scales = lr_scales;
  span.grads = grads;
  alignas(kCacheLine) Real factors[kMostFactored][kBlockSize];
  for (int k = 0; k < K::kFactors; ++k) {
    gather_factors(job, k, start.element, count, factors[k]);
    span.factors[k] = factors[k];
  }
  update_elements(span, span.moments, count, plan);

  const Real unscale = Real(plan.unscale);
  if (plan.writes_grad && narrow) {
    FO_INDEPENDENT
    for (LoopIndex i = 0; i < count; ++i) narrow_grads[i] = NarrowGrad::store(grads[i] * unscale);
  } else if (plan.writes_grad) {
    FO_INDEPENDENT
    for (LoopIndex i = 0; i < count; ++i) grads[i] *= unscale;
  }
}

}  // namespace fused_optim::cpu
