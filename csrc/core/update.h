// Load, apply a rule, store: the body of every traversal.
#pragma once

#include "formats.h"
#include "plan.h"

namespace fused_optim {

// Values that have been loaded take a whole word each. Keeping them narrow would cost an
// instruction at every turn.
struct InRegisters {
  template <class T>
  using Cell = std::conditional_t<sizeof(T) >= 4, T, uint32_t>;
  template <class T>
  using WeightCell = Cell<T>;
};

// `Place` says what holds a stored value while it is worked on.
template <class Rule, class Format, class Place>
struct Span {
  typename Place::template WeightCell<typename Format::Weight::Bits>* weights;
  typename Place::template Cell<uint16_t>* residuals;
  const typename Format::Real* grads;
  typename Place::template Cell<typename Format::State::Bits>* states[Rule::kStates];
  float* scales;  // one per state
  // Element i is element `first + i * stride` of its tensor, modulo 2^32.
  uint32_t first;
  uint32_t stride;
};

// Draw 0 rounds the weight.
struct SpanNoise {
  NoiseKey key;
  uint32_t first, stride;
  FO_INLINE uint32_t weight(int i) const { return (*this)(-1, i); }
  FO_INLINE uint32_t operator()(int state, int i) const {
    return noise16(key, first + uint32_t(i) * stride, state + 1);
  }
};

template <class Rule, class Format, class Place>
FO_INLINE typename Format::Real load_weight(const Span<Rule, Format, Place>& span, int i) {
  if constexpr (Format::kHasResidual) {
    return Format::Weight::load(span.weights[i], span.residuals[i]);
  } else {
    return Format::Weight::load(span.weights[i]);
  }
}

template <class Rule, class Format, class Place>
FO_INLINE void store_weight(const Span<Rule, Format, Place>& span, int i,
                            typename Format::Real weight, uint32_t noise) {
  span.weights[i] = Format::Weight::store(weight, noise);
  if constexpr (Format::kHasResidual) span.residuals[i] = Format::Weight::residual(weight);
}

// With 8-bit states, the spans of all `Lanes` make up one block, and `count` is at most `Capacity`.
// Without `MaySkip`, the rule is not asked whether to leave an element as it is.
template <int Capacity, class Lanes, bool MaySkip, class Rule, class Format, class Place>
FO_INLINE void update(const Span<Rule, Format, Place>& span, int count,
                      const PlanFor<Rule, typename Format::Real>& plan) {
  using Real = typename Format::Real;
  using State = typename Format::State;
  constexpr int kStates = Rule::kStates;
  const SpanNoise noise{plan.noise, span.first, span.stride};

  if constexpr (Format::kBlockwise) {
    float values[kStates][Capacity];
    State::template load<Rule>(span.states, span.scales, count, values);
    FO_INDEPENDENT
    for (int i = 0; i < count; ++i) {
      Real weight = load_weight(span, i), states[kStates];
      FO_UNROLL
      for (int k = 0; k < kStates; ++k) states[k] = values[k][i];
      Rule::apply(plan.coefficients, span.grads[i] * plan.grad_factor, weight, states);
      store_weight(span, i, weight, noise.weight(i));
      FO_UNROLL
      for (int k = 0; k < kStates; ++k) values[k][i] = states[k];
    }
    State::template store<Rule, Lanes>(values, count, noise, span.states, span.scales);
  } else {
    FO_INDEPENDENT
    for (int i = 0; i < count; ++i) {
      const Real grad = span.grads[i] * plan.grad_factor;
      const Real old_weight = load_weight(span, i);
      Real weight = old_weight, old_states[kStates], states[kStates];
      FO_UNROLL
      for (int k = 0; k < kStates; ++k) states[k] = old_states[k] = State::load(span.states[k][i]);
      Rule::apply(plan.coefficients, grad, weight, states);
      const bool skipped = MaySkip && Rule::skips(plan.coefficients, grad);
      store_weight(span, i, skipped ? old_weight : weight, noise.weight(i));
      FO_UNROLL
      for (int k = 0; k < kStates; ++k) {
        span.states[k][i] = State::store(skipped ? old_states[k] : states[k], noise(k, i));
      }
    }
  }
}

}  // namespace fused_optim
