// A block of 16-bit elements as words. A vector of words splits into its even and odd elements by
// shifts and masks, where a vector of halves needs shuffles to widen and narrow.
#pragma once

#include "span.h"

namespace fused_optim::cpu {

template <class Format>
constexpr bool kIsAll16Bit =
    sizeof(typename Format::Weight::Bits) == 2 && sizeof(typename Format::State::Bits) == 2;

template <class Rule, class Format>
FO_INLINE void update_pairs(const Job& job, const PlanFor<Rule, float>& plan, int64_t first) {
  constexpr int kWords = kBlockSize / 2, kStates = Rule::kStates;
  const auto word = [&](int array, int i) -> Unaligned<uint32_t>& {
    return reinterpret_cast<Unaligned<uint32_t>*>(job.array<char>(array) + 2 * first)[i];
  };
  alignas(kCacheLine) float weights[2][kWords], states[kStates][2][kWords];

  FO_UNROLL
  for (int half = 0; half < 2; ++half) {
    FO_INDEPENDENT
    for (int i = 0; i < kWords; ++i) {
      const auto stored = [&](int array) { return word(array, i) >> 16 * half & 0xffffu; };
      float weight, own[kStates];
      if constexpr (Format::kHasResidual) {
        weight = Format::Weight::load(stored(kWeight), stored(kResidual));
      } else {
        weight = Format::Weight::load(stored(kWeight));
      }
      FO_UNROLL
      for (int k = 0; k < kStates; ++k) own[k] = Format::State::load(stored(kState + k));
      const float grad = Format::NarrowGrad::load(stored(kGrad)) * plan.grad_factor;
      Rule::apply(plan.coefficients, grad, weight, own);
      weights[half][i] = weight;
      FO_UNROLL
      for (int k = 0; k < kStates; ++k) states[k][half][i] = own[k];
    }
  }

  // Rounding has a loop of its own. After the division, it would make one chain of instructions
  // too long for a processor to overlap with the next.
  const SpanNoise noise{plan.noise, uint32_t(first), 1};
  FO_INDEPENDENT
  for (int i = 0; i < kWords; ++i) {
    word(kWeight, i) = Format::Weight::store(weights[0][i], noise.weight(2 * i)) |
                       Format::Weight::store(weights[1][i], noise.weight(2 * i + 1)) << 16;
    if constexpr (Format::kHasResidual) {
      word(kResidual, i) = (Format::Weight::residual(weights[0][i]) & 0xffffu) |
                           Format::Weight::residual(weights[1][i]) << 16;
    }
    FO_UNROLL
    for (int k = 0; k < kStates; ++k) {
      word(kState + k, i) = Format::State::store(states[k][0][i], noise(k, 2 * i)) |
                            Format::State::store(states[k][1][i], noise(k, 2 * i + 1)) << 16;
    }
  }
}

}  // namespace fused_optim::cpu
