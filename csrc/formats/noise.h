// Stateless noise for stochastic rounding: a hash of stream, step and element.
#pragma once

#include "core/portable.h"

namespace fused_optim {

struct NoiseKey {
  uint32_t offset;
  uint32_t twist;
};

// The finaliser of SplitMix64.
FO_INLINE uint64_t mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
  return x ^ (x >> 31);
}

constexpr uint32_t kNoiseStride = 0x9e3779b1u;

// Under this key, element 0 draws the noise of element `first`.
FO_INLINE NoiseKey noise_key(uint64_t stream, double step, uint32_t first) {
  const uint64_t key = mix64(stream + mix64(bit_cast<uint64_t>(step)));
  return {uint32_t(key) + first * kNoiseStride, uint32_t(key >> 32)};
}

// What all draws of an element share. Only 32-bit operations, so that CPUs vectorise it.
FO_INLINE uint32_t noise_base(NoiseKey key, uint32_t element) {
  uint32_t x = element * kNoiseStride + key.offset;
  x = (x ^ (x >> 16)) * 0x21f0aaadu;
  return x ^ (x >> 15);
}

// An element has one draw for each value that it stores.
enum Draw { kWeightDraw, kFirstMomentDraw, kCopyDraw = 5 };

// Sixteen uniform bits. Draws 2k and 2k + 1 share the product.
FO_INLINE uint32_t noise16(NoiseKey key, uint32_t base, int draw) {
  // Keying the middle too keeps two streams from being shifted copies of each other.
  const uint32_t x = (base ^ (key.twist + uint32_t(draw / 2) * 0x68e31da5u)) * 0x735a2d97u;
  return (x >> 16) ^ (x & (draw % 2 == 0 ? 0 : 0xffffu));
}

}  // namespace fused_optim
