// Load, apply a rule, store: the body of every traversal. `K` is a Kernel.
#pragma once

#include "plan.h"

namespace fused_optim {

// Values that have been loaded take a whole word each. Keeping them narrow would cost an
// instruction at every turn.
template <class T>
using Word = std::conditional_t<sizeof(T) >= 4, T, uint32_t>;

// 8-bit moments are decoded a block at a time, so a single element has them as float32.
template <class K>
using MomentStorage = std::conditional_t<K::kBlockwise, Float32, typename K::State>;

// One element as it is stored.
template <class K>
struct Stored {
  Word<typename K::Weight::Bits> weight;
  uint32_t residual;
  Word<typename MomentStorage<K>::Bits> moments[K::kSlots];
};

// One element as a rule sees it.
template <class K>
struct Element {
  typename K::Real weight;
  typename K::Real moments[K::kSlots];
};

template <class K>
FO_INLINE typename K::Real load_weight(Word<typename K::Weight::Bits> weight, uint32_t residual) {
  if constexpr (K::kHasResidual) {
    return K::Weight::load(weight, residual);
  } else {
    return K::Weight::load(weight);
  }
}

template <class K, size_t... Index>
FO_INLINE void apply_rule(const typename K::Rule& rule, typename K::Real grad, Element<K>& element,
                          std::index_sequence<Index...>) {
  rule.apply(grad, element.weight, element.moments[Index]...);
}

// Without `MaySkip`, the rule is not asked whether to leave the element as it is.
template <bool MaySkip, class K>
FO_INLINE Element<K> load_and_apply(const Stored<K>& stored, typename K::Real raw_grad,
                                    const PlanFor<K>& plan) {
  Element<K> before{load_weight<K>(stored.weight, stored.residual), {}};
  FO_UNROLL
  for (int k = 0; k < K::kMoments; ++k) {
    before.moments[k] = MomentStorage<K>::load(stored.moments[k]);
  }
  Element<K> after = before;
  const typename K::Real grad = raw_grad * plan.grad_factor;
  apply_rule(plan.rule, grad, after, std::make_index_sequence<K::kMoments>());

  const bool skipped = MaySkip && plan.rule.skips(grad);
  after.weight = skipped ? before.weight : after.weight;
  FO_UNROLL
  for (int k = 0; k < K::kMoments; ++k) {
    after.moments[k] = skipped ? before.moments[k] : after.moments[k];
  }
  return after;
}

// Draw 0 of an element's noise rounds its weight, and the next ones its moments.
FO_INLINE uint32_t moment_noise(NoiseKey key, uint32_t index, int moment) {
  return noise16(key, index, moment + 1);
}

// `index` is the element's in its tensor, modulo 2^32.
template <class K>
FO_INLINE Stored<K> round_to_store(const Element<K>& element, NoiseKey key, uint32_t index) {
  Stored<K> stored{K::Weight::store(element.weight, noise16(key, index, 0)), 0, {}};
  if constexpr (K::kHasResidual) stored.residual = K::Weight::residual(element.weight);
  FO_UNROLL
  for (int k = 0; k < K::kMoments; ++k) {
    const auto value = element.moments[k];
    const auto kept = K::kSquared >> k & 1 ? keep_in_range<MomentStorage<K>>(value) : value;
    stored.moments[k] = MomentStorage<K>::store(kept, moment_noise(key, index, k));
  }
  return stored;
}

// Some elements of a parameter. `Cells` says what holds them: registers, or memory.
template <class K, class Cells>
struct Span {
  typename Cells::template ForWeight<typename K::Weight::Bits>* weights;
  typename Cells::template For<uint16_t>* residuals;
  const typename K::Real* grads;
  typename Cells::template For<typename K::State::Bits>* moments[K::kSlots];
  float* scales;  // one for each 8-bit moment
  // Element i is element `first + i * stride` of its tensor, modulo 2^32.
  uint32_t first;
  uint32_t stride;
  const typename K::Real* lr_scales = nullptr;  // one for each element, if `kScalesLr`

  static constexpr bool kScalesLr = K::Rule::kByRows && Cells::kCanScaleLr;

  FO_INLINE uint32_t index(LoopIndex i) const { return first + uint32_t(i) * stride; }
  FO_INLINE decltype(auto) plan_at(LoopIndex i, const PlanFor<K>& plan) const {
    if constexpr (kScalesLr) {
      PlanFor<K> own = plan;
      own.rule.scale_lr(lr_scales[i]);
      return own;
    } else {
      return (plan);
    }
  }
  FO_INLINE uint32_t residual(LoopIndex i) const { return K::kHasResidual ? residuals[i] : 0; }
};

template <bool MaySkip, class K, class Cells, class Moments>
FO_INLINE void update_elements(const Span<K, Cells>& span, Moments& moments, LoopIndex count,
                               const PlanFor<K>& plan) {
  FO_INDEPENDENT
  for (LoopIndex i = 0; i < count; ++i) {
    Stored<K> before{{}, span.residual(i), {}};
    if constexpr (K::kReadsWeights) before.weight = span.weights[i];
    FO_UNROLL
    for (int k = 0; k < K::kMoments; ++k) before.moments[k] = moments[k][i];

    const Stored<K> after =
        round_to_store(load_and_apply<MaySkip>(before, span.grads[i], span.plan_at(i, plan)),
                       plan.noise, span.index(i));
    span.weights[i] = after.weight;
    if constexpr (K::kHasResidual) span.residuals[i] = after.residual;
    FO_UNROLL
    for (int k = 0; k < K::kMoments; ++k) moments[k][i] = after.moments[k];
  }
}

struct SpanNoise {
  NoiseKey key;
  uint32_t first, stride;
  FO_INLINE uint32_t operator()(int moment, LoopIndex i) const {
    return moment_noise(key, first + uint32_t(i) * stride, moment);
  }
};

// With 8-bit moments, the spans of all `Lanes` make up one block, and `count` is at most
// `Capacity`.
template <int Capacity, class Lanes, bool MaySkip, class K, class Cells>
FO_INLINE void update(const Span<K, Cells>& span, LoopIndex count, const PlanFor<K>& plan) {
  if constexpr (K::kBlockwise) {
    float values[K::kMoments][Capacity];
    K::Codec::load(span.moments, span.scales, count, values);
    update_elements<false>(span, values, count, plan);
    const SpanNoise noise{plan.noise, span.first, span.stride};
    K::Codec::template store<Lanes>(values, count, noise, span.moments, span.scales);
  } else {
    update_elements<MaySkip>(span, span.moments, count, plan);
  }
}

// Moves the weights' float32 average towards the weights that a span now stores.
template <class K, class Cells>
FO_INLINE void update_average(const Span<K, Cells>& span, LoopIndex count, float rate,
                              float* averages) {
  FO_INDEPENDENT
  for (LoopIndex i = 0; i < count; ++i) {
    const float weight = float(load_weight<K>(span.weights[i], span.residual(i)));
    // decay * average + rate * weight would drift, as the two factors do not add up to 1 exactly.
    // The comparisons serve an infinite weight and a decay of 0.
    const float moved = averages[i] + rate * (weight - averages[i]);
    averages[i] = (weight == averages[i]) | (rate == 1) ? weight : moved;
  }
}

}  // namespace fused_optim
