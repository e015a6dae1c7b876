// Steps consecutive elements where they lie in memory.
#pragma once

#include "core/update.h"

namespace fused_optim::cpu {

constexpr int kCacheLine = 64;

template <class T>
struct __attribute__((packed, may_alias)) Unaligned {
  T value;
  FO_INLINE operator T() const { return value; }
  FO_INLINE void operator=(T given) { value = given; }
};

template <bool CanScaleLr>
struct InMemory {
  static constexpr bool kCanScaleLr = CanScaleLr;
  template <class T>
  using For = T;
  template <class T>
  using ForWeight = Unaligned<T>;
};

// Where a prefetch puts its line. For the many streams of a step, the first level is a third slower
// on Zen 4. For the norm's one stream it is faster.
enum Cache { kSecondLevel = 2, kFirstLevel = 3 };

template <Cache Level = kSecondLevel, class T>
FO_INLINE void prefetch(const T* array, int64_t first, LoopIndex count) {
  // Integers, because the address may lie beyond the array.
  const uintptr_t begin = uintptr_t(array) + uintptr_t(first) * sizeof(T);
  for (uintptr_t offset = 0; offset < count * sizeof(T); offset += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(begin + offset), 0, Level);
  }
}

// Where a span begins in each kind of array, and which element of its tensor that is.
struct SpanStart {
  int64_t weight, state, grad, element;
  static FO_INLINE SpanStart dense(int64_t first) { return {first, first, first, first}; }
};

template <class K>
FO_INLINE void prefetch_span(const Job& job, SpanStart start, LoopIndex count) {
  const int64_t first = start.state, first_grad = start.grad;
  prefetch(job.array<typename K::Weight::Bits>(kWeight), start.weight, count);
  if (K::kHasNarrowGrad && job.narrow_grad) {
    prefetch(job.array<typename K::NarrowGrad::Bits>(kGrad), first_grad, count);
  } else {
    prefetch(job.array<typename K::Real>(kGrad), first_grad, count);
  }
  FO_UNROLL
  for (int k = 0; k < K::kMoments; ++k) {
    prefetch(job.array<typename K::State::Bits>(kMoment + k), first, count);
  }
  if constexpr (K::kHasResidual) prefetch(job.array<uint16_t>(kResidual), first, count);
}

// The weights of a job from `start` on, without their gradients and moments.
template <class K, bool ScalesLr = false>
FO_INLINE auto weights_from(const Job& job, SpanStart start) {
  Span<K, InMemory<ScalesLr>> span{};
  span.weights = job.array<Unaligned<typename K::Weight::Bits>>(kWeight) + start.weight;
  if constexpr (K::kHasResidual) span.residuals = job.array<uint16_t>(kResidual) + start.state;
  return span;
}

// At most kBlockSize elements. With 8-bit states, they begin a block.
template <class K, bool MaySkip, bool ScalesLr = false>
FO_INLINE void update_span(const Job& job, const PlanFor<K>& plan, SpanStart start, LoopIndex count,
                           const typename K::Real* lr_scales = nullptr) {
  const int64_t first = start.state, first_grad = start.grad;
  using Real = typename K::Real;
  using NarrowGrad = typename K::NarrowGrad;
  const bool narrow = K::kHasNarrowGrad && job.narrow_grad;
  alignas(kCacheLine) Real widened[kBlockSize];
  Real* grads = narrow ? widened : job.array<Real>(kGrad) + first_grad;
  auto* narrow_grads = job.array<typename NarrowGrad::Bits>(kGrad) + first_grad;
  if (narrow) {
    FO_INDEPENDENT
    for (LoopIndex i = 0; i < count; ++i) widened[i] = NarrowGrad::load(narrow_grads[i]);
  }

  float scales[K::kSlots];
  auto span = weights_from<K, ScalesLr>(job, start);
  span.lr_scales = lr_scales;
  span.grads = grads;
  span.scales = scales;
  span.first = uint32_t(start.element);
  span.stride = 1;
  FO_UNROLL
  for (int k = 0; k < K::kMoments; ++k) {
    span.moments[k] = job.array<typename K::State::Bits>(kMoment + k) + first;
    if constexpr (K::kBlockwise) scales[k] = job.array<float>(kScale + k)[first / kBlockSize];
  }

  update<kBlockSize, WholeBlock, MaySkip>(span, count, plan);

  if constexpr (K::kBlockwise) {
    FO_UNROLL
    for (int k = 0; k < K::kMoments; ++k) {
      job.array<float>(kScale + k)[first / kBlockSize] = scales[k];
    }
  }
  if (plan.writes_grad && narrow) {
    FO_INDEPENDENT
    for (LoopIndex i = 0; i < count; ++i)
      narrow_grads[i] = NarrowGrad::store(grads[i] * plan.unscale);
  } else if (plan.writes_grad) {
    FO_INDEPENDENT
    for (LoopIndex i = 0; i < count; ++i) grads[i] *= plan.unscale;
  }
}

}  // namespace fused_optim::cpu
