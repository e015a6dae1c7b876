// 8-bit states: blocks of codes that share a float32 scale. docs/checkpoints.md gives the format.
#pragma once

#include "storage.h"

namespace fused_optim {

constexpr int kBlockSize = 128;

// Every rule keeps its second moment at this place among its states.
constexpr int kSecondMoment = 1;

// The codes of a second moment are evenly spaced in the bits of a float32, which is nearly
// logarithmic. The spacing is the finest power of two that spans the block, so a uniform block
// keeps bfloat16's precision and an outlier does not crush its neighbours. All such grids are
// nested: a value that has not moved is stored again without new rounding error.
class SquareGrid {
 public:
  static constexpr uint32_t kInfinity = 0x7f800000u;

  explicit FO_INLINE SquareGrid(float scale)
      : SquareGrid(bits_of(scale) & ~0xffffu, kFinestShift + (bits_of(scale) & 7u)) {}

  // `low` and `high` are the bits of the smallest and largest finite value above zero.
  static FO_INLINE SquareGrid spanning(uint32_t low, uint32_t high) {
    const uint32_t range = high - smaller(low, high);
    uint32_t shift = kFinestShift;
    FO_UNROLL
    for (uint32_t tried = kFinestShift; tried < kCoarsestShift; ++tried) {
      shift += range > (kTopCode - 2) << tried;
    }
    return {(high + (1u << shift) - 1) >> shift << shift, shift};
  }

  FO_INLINE float scale() const { return float_of(point(kTopCode) | (shift_ - kFinestShift)); }

  FO_INLINE float decode(uint32_t code) const {
    // As an exponent, code 0 is zero and code 255 is infinity.
    return float_of(choose(code - 1 < kTopCode, point(code), code << 23));
  }

  // A value below the grid rounds up, never to zero: that can only shorten an update.
  FO_INLINE uint32_t encode(float value, uint32_t noise) const {
    const uint32_t bits = bits_of(value);
    const int32_t lowest = larger(int32_t(point(1)), int32_t(spacing_)) - int32_t(origin_);
    const int32_t rounded = int32_t(bits + noise * (spacing_ >> 16) - origin_);
    const uint32_t code = larger(rounded, lowest) >> shift_;
    return choose(bits >= kInfinity, kTopCode + 1, choose(bits == 0, 0u, code));
  }

  // A power of two near the root of a code's value, and its inverse. The other states are stored
  // in this unit, so their error is small against the element's own denominator.
  FO_INLINE float unit(uint32_t code) const { return float_of((64u << 23) + half_exponent(code)); }
  FO_INLINE float per_unit(uint32_t code) const {
    return float_of((190u << 23) - half_exponent(code));
  }

 private:
  static constexpr uint32_t kTopCode = 254;
  static constexpr uint32_t kFinestShift = 16;
  static constexpr uint32_t kCoarsestShift = 21;

  FO_INLINE SquareGrid(uint32_t top, uint32_t shift)
      : shift_(shift), spacing_(1u << shift), origin_(top - (kTopCode << shift)) {}

  FO_INLINE uint32_t point(uint32_t code) const { return origin_ + code * spacing_; }
  FO_INLINE uint32_t half_exponent(uint32_t code) const { return (point(code) & 0x7f000000u) >> 1; }

  uint32_t shift_;
  uint32_t spacing_;
  uint32_t origin_;
};

// `Lanes` joins the threads that hold one block between them; here one thread holds all of it.
struct WholeBlock {
  static FO_INLINE uint32_t largest(uint32_t value) { return value; }
};

// In all functions, `values` and `codes` are indexed by state and then by element, and
// `noise(state, element)` gives sixteen bits.
struct Int8Blocks {
  static constexpr StorageId kId = StorageId::kInt8Blocks;
  using Bits = uint8_t;

  template <class Rule, int N, class Code>
  static FO_INLINE void load(Code* const* codes, const float* scales, int count,
                             float (&values)[Rule::kStates][N]) {
    const SquareGrid second(scales[kSecondMoment]);
    FO_UNROLL
    for (int k = 0; k < Rule::kStates; ++k) {
      const float scale = scales[k];
      const SquareGrid grid(scale);
      FO_INDEPENDENT
      for (int i = 0; i < count; ++i) {
        values[k][i] = Rule::is_square(k) ? grid.decode(codes[k][i])
                                          : float(int8_t(codes[k][i])) * scale *
                                                second.unit(codes[kSecondMoment][i]);
      }
    }
  }

  template <class Rule, class Lanes, int N, class Noise, class Code>
  static FO_INLINE void store(float (&values)[Rule::kStates][N], int count, Noise noise,
                              Code* const* codes, float* scales) {
    uint32_t square_codes[Rule::kStates][N];
    FO_UNROLL
    for (int k = 0; k < Rule::kStates; ++k) {
      if (!Rule::is_square(k)) continue;
      const SquareGrid grid = grid_for<Lanes>(values[k], count);
      scales[k] = grid.scale();
      FO_INDEPENDENT
      for (int i = 0; i < count; ++i) {
        square_codes[k][i] = grid.encode(values[k][i], noise(k, i));
        codes[k][i] = square_codes[k][i];
      }
    }

    const SquareGrid second(scales[kSecondMoment]);
    FO_UNROLL
    for (int k = 0; k < Rule::kStates; ++k) {
      if (Rule::is_square(k)) continue;
      uint32_t peak = 0;
      FO_INDEPENDENT
      for (int i = 0; i < count; ++i) {
        // An element that has overflowed must not take the scale of its block with it.
        const bool finite = bits_of(values[kSecondMoment][i]) < SquareGrid::kInfinity;
        const float relative = values[k][i] * second.per_unit(square_codes[kSecondMoment][i]);
        values[k][i] = finite ? relative : 0.0f;
        peak = larger(peak, bits_of(fabsf(values[k][i])));
      }
      // Just over 1/127, so that rounding cannot reach 128. The floor keeps the inverse finite.
      scales[k] = larger(float_of(Lanes::largest(peak)), 0x1p-80f) * (1 / 126.99f);
      const float to_fixed_point = 0x1p15f / scales[k];
      FO_INDEPENDENT
      for (int i = 0; i < count; ++i) {
        // Adding 1.5 * 2^23 leaves the integer in the low bits, in two's complement.
        const uint32_t fixed_point = bits_of(values[k][i] * to_fixed_point + 0x1.8p23f);
        codes[k][i] = (fixed_point * 2 + noise(k, i) + 0x800000u) >> 16;
      }
    }
  }

 private:
  template <class Lanes>
  static FO_INLINE SquareGrid grid_for(const float* values, int count) {
    // Each offset wraps what must not count out of the way: infinity and NaN for the
    // largest value, zero for the smallest.
    constexpr uint32_t kToSign = 0x80000000u - SquareGrid::kInfinity;
    int32_t high = kToSign;
    uint32_t low = ~0u;
    FO_INDEPENDENT
    for (int i = 0; i < count; ++i) {
      high = larger(high, int32_t(bits_of(values[i]) + kToSign));
      low = smaller(low, bits_of(values[i]) - 1);
    }
    return SquareGrid::spanning(~Lanes::largest(~low), Lanes::largest(uint32_t(high)) - kToSign);
  }
};

}  // namespace fused_optim
