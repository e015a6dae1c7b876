// A block of 16-bit elements as words. A vector of words splits into its even and odd elements by
// shifts and masks, where a vector of halves needs shuffles to widen and narrow.
#pragma once

#include "span.h"

namespace fused_optim::cpu {

template <class K>
constexpr bool kIsAll16Bit = sizeof(typename K::Weight::Bits) == 2 && !K::kHasCopy &&
                             (K::kMoments == 0 || sizeof(typename K::State::Bits) == 2);

struct Pairs {
  static constexpr LoopIndex kWords = kBlockSize / 2;

  const Job& job;
  int64_t first;

  FO_INLINE Unaligned<uint32_t>& word(int array, LoopIndex i) const {
    return reinterpret_cast<Unaligned<uint32_t>*>(job.array<char>(array) + 2 * first)[i];
  }
  FO_INLINE uint32_t get(int array, LoopIndex i, int half) const {
    return word(array, i) >> 16 * half & 0xffffu;
  }
  FO_INLINE void set(int array, LoopIndex i, uint32_t even, uint32_t odd) const {
    word(array, i) = (even & 0xffffu) | odd << 16;
  }
};

template <class K>
FO_INLINE void update_pairs(const Job& job, const PlanFor<K>& plan, int64_t first) {
  constexpr LoopIndex kWords = Pairs::kWords;
  const Pairs pairs{job, first};
  alignas(kCacheLine) float weights[2][kWords], moments[K::kSlots][2][kWords];

  FO_UNROLL
  for (int half = 0; half < 2; ++half) {
    FO_INDEPENDENT
    for (LoopIndex i = 0; i < kWords; ++i) {
      Stored<K> stored{
          pairs.get(kWeight, i, half), K::kHasResidual ? pairs.get(kResidual, i, half) : 0, {}, {}};
      FO_UNROLL
      for (int k = 0; k < K::kMoments; ++k) stored.moments[k] = pairs.get(kMoment + k, i, half);
      const float grad = K::NarrowGrad::load(pairs.get(kGrad, i, half));
      const Element<K> element = load_and_apply(stored, grad, plan);
      weights[half][i] = element.weight;
      FO_UNROLL
      for (int k = 0; k < K::kMoments; ++k) moments[k][half][i] = element.moments[k];
    }
  }

  // Rounding has a loop of its own. After the division, it would make one chain of instructions
  // too long for a processor to overlap with the next.
  FO_INDEPENDENT
  for (LoopIndex i = 0; i < kWords; ++i) {
    Element<K> even{weights[0][i], 0, {}}, odd{weights[1][i], 0, {}};
    FO_UNROLL
    for (int k = 0; k < K::kMoments; ++k) {
      even.moments[k] = moments[k][0][i];
      odd.moments[k] = moments[k][1][i];
    }
    const uint32_t index = uint32_t(first) + 2 * uint32_t(i);
    const Stored<K> low = round_to_store(even, plan.noise, index);
    const Stored<K> high = round_to_store(odd, plan.noise, index + 1);
    pairs.set(kWeight, i, low.weight, high.weight);
    if constexpr (K::kHasResidual) pairs.set(kResidual, i, low.residual, high.residual);
    FO_UNROLL
    for (int k = 0; k < K::kMoments; ++k)
      pairs.set(kMoment + k, i, low.moments[k], high.moments[k]);
  }
}

}  // namespace fused_optim::cpu
