// How a single value is loaded and stored. `noise` is sixteen uniform bits. Narrow values come and
// go in the low bits of a word.
#pragma once

#include "core/portable.h"

namespace fused_optim {

enum class StorageId : uint8_t {
  kFloat64,
  kFloat32,
  kFloat16,
  kBFloat16,
  kStochasticFloat16,
  kStochasticBFloat16,
  kMasterBFloat16,
  kInt8Blocks,
};

FO_INLINE constexpr int bytes_of(StorageId storage) {
  return storage == StorageId::kFloat64      ? 8
         : storage == StorageId::kFloat32    ? 4
         : storage == StorageId::kInt8Blocks ? 1
                                             : 2;
}

// How a value was rounded makes no difference to whoever only reads it.
FO_INLINE constexpr StorageId as_read(StorageId storage) {
  return storage == StorageId::kStochasticFloat16    ? StorageId::kFloat16
         : storage == StorageId::kStochasticBFloat16 ? StorageId::kBFloat16
                                                     : storage;
}

FO_INLINE constexpr bool draws_noise(StorageId storage) {
  return as_read(storage) != storage || storage == StorageId::kInt8Blocks;
}

template <class T, StorageId Id>
struct Exact {
  static constexpr StorageId kId = Id;
  using Bits = T;
  static FO_INLINE T load(T stored) { return stored; }
  static FO_INLINE T store(T value, uint32_t /*noise*/ = 0) { return value; }
};

using Float64 = Exact<double, StorageId::kFloat64>;
using Float32 = Exact<float, StorageId::kFloat32>;

// The host conversions are branch-free, so that loops over them vectorise on any instruction set.
struct Float16 {
  static constexpr StorageId kId = StorageId::kFloat16;
  using Bits = uint16_t;
  static constexpr float kTiniest = 0x1p-24f;

  static FO_INLINE float load(uint32_t stored) {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(Bits(stored)));
    return value;
#else
    const uint32_t magnitude = stored & 0x7fffu;
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00u ? 224u << 23 : 112u << 23);
    const uint32_t subnormal = bits_of(float(int32_t(magnitude)) * 0x1p-24f);
    return float_of((magnitude < 0x400u ? subnormal : normal) | ((stored & 0x8000u) << 16));
#endif
  }

  static FO_INLINE uint32_t store(float value, uint32_t /*noise*/ = 0) {
#ifdef __CUDA_ARCH__
    Bits stored;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored) : "f"(value));
    return stored;
#else
    const uint32_t magnitude = bits_of(value) & 0x7fffffffu;
    const uint32_t normal = (magnitude - (112u << 23) + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
    // Floats beside 0.5 are as far apart as float16 subnormals, so the addition does the rounding.
    const uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    const uint32_t number = magnitude < (113u << 23) ? subnormal : smaller(normal, 0x7c00u);
    return (magnitude > 0x7f800000u ? 0x7e00u : number) | ((bits_of(value) >> 16) & 0x8000u);
#endif
  }
};

struct StochasticFloat16 : Float16 {
  static constexpr StorageId kId = StorageId::kStochasticFloat16;
  static constexpr float kLargest = 65504;

  static FO_INLINE uint32_t store(float value, uint32_t noise) {
    constexpr uint32_t kLeastNormal = 113u << 23;
    const uint32_t magnitude = bits_of(value) & 0x7fffffffu;
    const uint32_t normal = (magnitude - (112u << 23) + (noise >> 3)) >> 13;
    const int32_t fixed_point = int32_t(float_of(smaller(magnitude, kLeastNormal)) * 0x1p40f);
    const uint32_t subnormal = (uint32_t(fixed_point) + noise) >> 16;
    const uint32_t number = magnitude < kLeastNormal ? subnormal : smaller(normal, 0x7c00u);
    return (magnitude > 0x7f800000u ? 0x7e00u : number) | ((bits_of(value) >> 16) & 0x8000u);
  }
};

// Rounding adds to the bits, which would carry some NaNs over into a zero.
FO_INLINE uint32_t bits_with_plain_nan(float value) {
  return value != value ? 0x7fc00000u : bits_of(value);
}

struct BFloat16 {
  static constexpr StorageId kId = StorageId::kBFloat16;
  using Bits = uint16_t;
  static constexpr float kTiniest = 0x1p-133f;
  static FO_INLINE float load(uint32_t stored) { return float_of(stored << 16); }
  static FO_INLINE uint32_t store(float value, uint32_t /*noise*/ = 0) {
#if __CUDA_ARCH__ >= 800
    uint32_t stored;
    asm("cvt.rn.bf16x2.f32 %0, 0f00000000, %1;" : "=r"(stored) : "f"(value));
    return stored;
#else
    const uint32_t bits = bits_with_plain_nan(value);
    return (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
#endif
  }
};

struct StochasticBFloat16 : BFloat16 {
  static constexpr StorageId kId = StorageId::kStochasticBFloat16;
  static FO_INLINE uint32_t store(float value, uint32_t noise) {
    return (bits_with_plain_nan(value) + noise) >> 16;
  }
};

// A float32 as its nearest bfloat16 and the signed distance between their bits.
// Ties go away from zero: with ties to even, the distance would need 17 bits.
struct MasterBFloat16 {
  static constexpr StorageId kId = StorageId::kMasterBFloat16;
  using Bits = uint16_t;

  static FO_INLINE float load(uint32_t stored, uint32_t residual) {
    const float weight = float_of(stored << 16);
    const float exact = float_of((stored << 16) + uint32_t(int16_t(residual)));
    // A user may have set the weight to zero or infinity, where an old residual would make a NaN.
    return fabsf(exact - weight) < INFINITY ? exact : weight;
  }

  static FO_INLINE uint32_t store(float value, uint32_t /*noise*/ = 0) {
    return (bits_with_plain_nan(value) + 0x8000u) >> 16;
  }

  static FO_INLINE uint32_t residual(float value) { return bits_with_plain_nan(value); }
};

// A squared state that underflowed to zero would leave eps alone to divide the next update. One
// that overflowed would stop its weight for good.
template <class Storage, class Real>
FO_INLINE Real keep_in_range(Real square) {
  if constexpr (Storage::kId == StorageId::kStochasticFloat16) {
    square = choose(square > Storage::kLargest, Storage::kLargest, square);
  }
  if constexpr (sizeof(typename Storage::Bits) == 2) {
    // Zero wraps around to the largest number, and back.
    return float_of(larger(bits_of(square) - 1, bits_of(Storage::kTiniest) - 1) + 1);
  } else {
    return square;
  }
}

// 8-bit moments, whose codes are in blocks.h.
struct Int8Blocks {
  static constexpr StorageId kId = StorageId::kInt8Blocks;
  using Bits = uint8_t;
};

}  // namespace fused_optim
