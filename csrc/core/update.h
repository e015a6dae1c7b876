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
  Word<typename K::Copy::Bits> copy;
  Word<typename MomentStorage<K>::Bits> moments[K::kSlots];
  typename K::Real factors[kMostFactored] = {};
};

// One element as a rule sees it.
template <class K>
struct Element {
  typename K::Real weight, copy;
  typename K::Real moments[K::kSlots];
  typename K::Real factors[kMostFactored] = {};
};

template <class K>
FO_INLINE typename K::Real load_weight(Word<typename K::Weight::Bits> weight, uint32_t residual) {
  if constexpr (K::kHasResidual) {
    return K::Weight::load(weight, residual);
  } else {
    return K::Weight::load(weight);
  }
}

template <class K>
FO_INLINE Element<K> load_element(const Stored<K>& stored) {
  Element<K> element{
      load_weight<K>(stored.weight, stored.residual), K::Copy::load(stored.copy), {}};
  FO_UNROLL
  for (int k = 0; k < K::kMoments; ++k) {
    element.moments[k] = MomentStorage<K>::load(stored.moments[k]);
  }
  FO_UNROLL
  for (int k = 0; k < K::kFactors; ++k) element.factors[k] = stored.factors[k];
  return element;
}

template <class K, class Real, class... Values>
FO_INLINE void call_stage(const typename K::Rule& rule, [[maybe_unused]] Real* terms, Real grad,
                          [[maybe_unused]] Values&&... values) {
  if constexpr (K::kStage == Stage::kFactorFirst) terms[0] = rule.first_term(grad);
  if constexpr (K::kStage == Stage::kMeasure) rule.measure(terms, grad, values...);
  if constexpr (K::kStage == Stage::kFactorSecond) terms[0] = rule.second_term(grad, values...);
  if constexpr (K::kStage == Stage::kExternal) rule.direct(grad, values...);
  if constexpr (K::kStage == Stage::kApply) rule.apply(grad, values...);
}

// Of the rule's moments, the one at this place.
template <size_t Place, class K>
FO_INLINE decltype(auto) moment_at(Element<K>& element) {
  if constexpr (K::kUsed >> Place & 1) {
    constexpr int kSlot = std::popcount(K::kUsed % (1u << Place));
    return (element.moments[kSlot]);
  } else {
    return Absent{};
  }
}

template <class K, size_t... Factor, size_t... Place>
FO_INLINE void run_stage(const typename K::Rule& rule, typename K::Real* terms,
                         typename K::Real grad, Element<K>& element, std::index_sequence<Factor...>,
                         std::index_sequence<Place...>) {
  if constexpr (K::kHasCopy) {
    call_stage<K>(rule, terms, grad, element.weight, element.copy, element.factors[Factor]...,
                  moment_at<Place>(element)...);
  } else {
    call_stage<K>(rule, terms, grad, element.weight, element.factors[Factor]...,
                  moment_at<Place>(element)...);
  }
}

// Only a stage that sums has `terms`.
template <class K>
FO_INLINE void run_stage(const typename K::Rule& rule, typename K::Real* terms,
                         typename K::Real grad, Element<K>& element) {
  run_stage(rule, terms, grad, element, std::make_index_sequence<K::kFactors>(),
            std::make_index_sequence<K::kPlaces>());
}

template <class K>
FO_INLINE Element<K> load_and_apply(const Stored<K>& stored, typename K::Real raw_grad,
                                    const PlanFor<K>& plan) {
  const Element<K> before = load_element(stored);
  Element<K> after = before;
  const typename K::Real grad = raw_grad * plan.grad_factor;
  run_stage(plan.rule, nullptr, grad, after);

  // Rounding a block anew would move the elements that are to stay, so that is refused.
  const bool skipped = !K::kBlockwise && plan.rule.skips(grad);
  after.weight = skipped ? before.weight : after.weight;
  after.copy = skipped ? before.copy : after.copy;
  FO_UNROLL
  for (int k = 0; k < K::kMoments; ++k) {
    after.moments[k] = skipped ? before.moments[k] : after.moments[k];
  }
  return after;
}

// `index` is the element's in its tensor, modulo 2^32.
template <class K>
FO_INLINE Stored<K> round_to_store(const Element<K>& element, NoiseKey key, uint32_t index) {
  const uint32_t base = noise_base(key, index);
  Stored<K> stored{K::Weight::store(element.weight, noise16(key, base, kWeightDraw)), 0, {}, {}};
  if constexpr (K::kHasResidual) stored.residual = K::Weight::residual(element.weight);
  if constexpr (K::kHasCopy)
    stored.copy = K::Copy::store(element.copy, noise16(key, base, kCopyDraw));
  FO_UNROLL
  for (int k = 0; k < K::kMoments; ++k) {
    const auto value = element.moments[k];
    const auto kept = K::Kinds::squared >> k & 1 ? keep_in_range<MomentStorage<K>>(value) : value;
    stored.moments[k] = MomentStorage<K>::store(kept, noise16(key, base, kFirstMomentDraw + k));
  }
  return stored;
}

// Some elements of a parameter. `Cells` says what holds them: registers, or memory.
template <class K, class Cells>
struct Span {
  typename Cells::template ForWeight<typename K::Weight::Bits>* weights;
  typename Cells::template For<uint16_t>* residuals;
  typename Cells::template For<typename K::Copy::Bits>* copies;
  const typename K::Real* grads;
  typename Cells::template For<typename K::State::Bits>* moments[K::kSlots];
  // Element i is element `first + i * stride` of its tensor, modulo 2^32.
  uint32_t first;
  uint32_t stride;
  const typename K::Real* lr_scales = nullptr;  // one for each element, if `kScalesLr`
  const typename K::Real* factors[kMostFactored] = {};

  static constexpr bool kScalesLr = K::Rule::kScalesLr && Cells::kCanScaleLr;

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

  // `values` are the moments, or their decoded values if they have 8 bits.
  template <class Values>
  FO_INLINE Stored<K> at(LoopIndex i, Values& values) const {
    Stored<K> stored{};
    if constexpr (K::kReadsWeights) stored.weight = weights[i];
    if constexpr (K::kHasResidual) stored.residual = residuals[i];
    if constexpr (K::kHasCopy) stored.copy = copies[i];
    FO_UNROLL
    for (int k = 0; k < K::kMoments; ++k) stored.moments[k] = values[k][i];
    FO_UNROLL
    for (int k = 0; k < K::kFactors; ++k) stored.factors[k] = factors[k][i];
    return stored;
  }
};

template <class K, class Cells, class Moments>
FO_INLINE void update_elements(const Span<K, Cells>& span, Moments& moments, LoopIndex count,
                               const PlanFor<K>& plan) {
  FO_INDEPENDENT
  for (LoopIndex i = 0; i < count; ++i) {
    const Stored<K> after =
        round_to_store(load_and_apply(span.at(i, moments), span.grads[i], span.plan_at(i, plan)),
                       plan.noise, span.index(i));
    span.weights[i] = after.weight;
    if constexpr (K::kHasResidual) span.residuals[i] = after.residual;
    if constexpr (K::kHasCopy) span.copies[i] = after.copy;
    FO_UNROLL
    for (int k = 0; k < K::kMoments; ++k) moments[k][i] = after.moments[k];
  }
}

// Element i's term of each sum.
template <class K, class Cells, class Moments>
FO_INLINE void measure_element(const Span<K, Cells>& span, Moments& moments, LoopIndex i,
                               const PlanFor<K>& plan, typename K::Real* terms) {
  Element<K> element = load_element(span.at(i, moments));
  run_stage(plan.rule, terms, span.grads[i] * plan.grad_factor, element);
}

}  // namespace fused_optim
