// 8-bit states: blocks of codes that share a float32 scale. See docs/checkpoint-format.md.
#pragma once

#include "storage.h"

namespace fused_optim {

constexpr int kBlockSize = 128;

// The codes of a squared state are evenly spaced in the bits of a float32, which is nearly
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

// The codes of a signed state that no squared one gives a unit. Code c stands for c * |c| * scale,
// which is as fine as a linear grid for typical values, and reaches 127 times further down beside
// an outlier.
class RootGrid {
 public:
  explicit FO_INLINE RootGrid(float scale) : scale_(scale) {}

  // The top code is just out of reach of rounding. The floor keeps the inverse finite.
  static FO_INLINE RootGrid reaching(float peak) {
    return RootGrid(larger(peak, 0x1p-100f) * (1 / (126.99f * 126.99f)));
  }

  FO_INLINE float scale() const { return scale_; }

  FO_INLINE float decode(uint32_t code) const {
    const float root = int8_t(code);
    return choose(root == kNotFinite, float(NAN), root * fabsf(root) * scale_);
  }

  FO_INLINE uint32_t encode(float value, uint32_t noise) const {
    const bool finite = fabsf(value) < INFINITY;
    const float square = choose(finite, fabsf(value), 0.0f) * (1 / scale_);
    const int32_t below = int32_t(square_root(square));
    const float root = float(below);
    const bool up = float(int32_t(noise)) * (2 * root + 1) < (square - root * root) * 0x1p16f;
    return choose(finite, choose(value < 0, -(below + up), below + up), int32_t(kNotFinite));
  }

 private:
  static constexpr int32_t kNotFinite = -128;
  float scale_;
};

// `Lanes` joins the threads that hold one block between them; here one thread holds all of it.
struct WholeBlock {
  FO_INLINE uint32_t largest(uint32_t value) const { return value; }
};

// Converts a block of all of a rule's moments. `Kinds` has their `count`, and bits for those that
// are `squared` and `normalized`, as constants or as members. `values` and `codes` are indexed by
// moment and then by element; `noise(moment, element)` gives 16 bits.
template <class Kinds>
struct Int8Codec {
  Kinds kinds;

  template <class Code, class Values>
  FO_INLINE void load(Code* const* codes, const float* scales, LoopIndex count,
                      Values& values) const {
    const SquareGrid units(scales[units_moment()]);
    const Code* unit_codes = codes[units_moment()];
    FO_UNROLL_ON_GPU
    for (int k = 0; k < kinds.count; ++k) {
      const float scale = scales[k];
      const Code* from = codes[k];
      float* to = values[k];
      if (is_squared(k)) {
        const SquareGrid grid(scale);
        FO_INDEPENDENT
        for (LoopIndex i = 0; i < count; ++i) to[i] = grid.decode(from[i]);
      } else if (is_root(k)) {
        FO_INDEPENDENT
        for (LoopIndex i = 0; i < count; ++i) to[i] = RootGrid(scale).decode(from[i]);
      } else {
        FO_INDEPENDENT
        for (LoopIndex i = 0; i < count; ++i) {
          to[i] = float(int8_t(from[i])) * scale * units.unit(unit_codes[i]);
        }
      }
    }
  }

  // `count` is at most `Capacity`. It uses `values` as scratch space.
  template <int Capacity, class Lanes, class Values, class Noise, class Code>
  FO_INLINE void store(Lanes lanes, Values& values, LoopIndex count, Noise noise,
                       Code* const* codes, float* scales) const {
    uint32_t unit_codes[Capacity];
    FO_UNROLL_ON_GPU
    for (int k = 0; k < kinds.count; ++k) {
      const float* from = values[k];
      Code* to = codes[k];
      if (is_squared(k)) {
        const SquareGrid grid = grid_for(lanes, from, count);
        scales[k] = grid.scale();
        uint32_t unused[Capacity];
        uint32_t* whole = k == units_moment() ? unit_codes : unused;
        FO_INDEPENDENT
        for (LoopIndex i = 0; i < count; ++i) to[i] = whole[i] = grid.encode(from[i], noise(k, i));
      } else if (is_root(k)) {
        const RootGrid grid = RootGrid::reaching(finite_peak(lanes, from, count));
        scales[k] = grid.scale();
        FO_INDEPENDENT
        for (LoopIndex i = 0; i < count; ++i) to[i] = grid.encode(from[i], noise(k, i));
      }
    }

    const float* squares = values[units_moment()];
    FO_UNROLL_ON_GPU
    for (int k = 0; k < kinds.count; ++k) {
      if (is_squared(k) || is_root(k)) continue;
      const SquareGrid units(scales[units_moment()]);
      float* own = values[k];
      Code* to = codes[k];
      uint32_t peak = 0;
      FO_INDEPENDENT
      for (LoopIndex i = 0; i < count; ++i) {
        // An element that has overflowed must not take the scale of its block with it.
        const bool finite = bits_of(squares[i]) < SquareGrid::kInfinity;
        const float relative = own[i] * units.per_unit(unit_codes[i]);
        own[i] = finite ? relative : 0.0f;
        peak = larger(peak, bits_of(fabsf(own[i])));
      }
      // Just over 1/127, so that rounding cannot reach 128. The floor keeps the inverse finite.
      scales[k] = larger(float_of(lanes.largest(peak)), 0x1p-80f) * (1 / 126.99f);
      const float to_fixed_point = 0x1p15f / scales[k];
      FO_INDEPENDENT
      for (LoopIndex i = 0; i < count; ++i) {
        // Adding 1.5 * 2^23 leaves the integer in the low bits, in two's complement.
        const uint32_t fixed_point = bits_of(own[i] * to_fixed_point + 0x1.8p23f);
        to[i] = (fixed_point * 2 + noise(k, i) + 0x800000u) >> 16;
      }
    }
  }

 private:
  // The first squared one, which gives the signed ones their units.
  FO_INLINE int units_moment() const {
    return is_squared(0) ? 0 : is_squared(1) ? 1 : is_squared(2) ? 2 : is_squared(3) ? 3 : 0;
  }

  FO_INLINE bool is_squared(int moment) const { return kinds.squared >> moment & 1; }
  FO_INLINE bool is_root(int moment) const {
    return kinds.squared == 0 || kinds.normalized >> moment & 1;
  }

  template <class Lanes>
  static FO_INLINE float finite_peak(Lanes lanes, const float* values, LoopIndex count) {
    uint32_t peak = 0;
    FO_INDEPENDENT
    for (LoopIndex i = 0; i < count; ++i) {
      const float size = fabsf(values[i]);
      peak = larger(peak, bits_of(size < INFINITY ? size : 0.0f));
    }
    return float_of(lanes.largest(peak));
  }

  template <class Lanes>
  static FO_INLINE SquareGrid grid_for(Lanes lanes, const float* values, LoopIndex count) {
    // Each offset wraps what must not count out of the way: infinity and NaN for the
    // largest value, zero for the smallest.
    constexpr uint32_t kToSign = 0x80000000u - SquareGrid::kInfinity;
    int32_t high = kToSign;
    uint32_t low = ~0u;
    FO_INDEPENDENT
    for (LoopIndex i = 0; i < count; ++i) {
      high = larger(high, int32_t(bits_of(values[i]) + kToSign));
      low = smaller(low, bits_of(values[i]) - 1);
    }
    return SquareGrid::spanning(~lanes.largest(~low), lanes.largest(uint32_t(high)) - kToSign);
  }
};

}  // namespace fused_optim
