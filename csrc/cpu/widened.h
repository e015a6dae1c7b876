// A few hundred elements of a job as float32, so that one kernel of a rule serves every format.
#pragma once

#include "kernels.h"
#include "memory.h"

namespace fused_optim::cpu {

// A lambda must be inlined like any other function, to take its caller's instruction set.
#define FO_LAMBDA __attribute__((always_inline))

template <class Visitor>
FO_INLINE void visit_16_bit(StorageId storage, Visitor visitor) {
  if (storage == StorageId::kBFloat16) return visitor(BFloat16{});
  if (storage == StorageId::kStochasticBFloat16) return visitor(StochasticBFloat16{});
  if (storage == StorageId::kFloat16) return visitor(Float16{});
  return visitor(StochasticFloat16{});
}

// `residuals` count only for master weights.
FO_INLINE void decode(StorageId storage, const void* stored, const uint16_t* residuals,
                      LoopIndex count, float* to) {
  const auto* from = static_cast<const Unaligned<uint16_t>*>(stored);
  if (storage == StorageId::kMasterBFloat16) {
    FO_INDEPENDENT
    for (LoopIndex i = 0; i < count; ++i) to[i] = MasterBFloat16::load(from[i], residuals[i]);
  } else if (as_read(storage) == StorageId::kFloat16) {
    FO_INDEPENDENT
    for (LoopIndex i = 0; i < count; ++i) to[i] = Float16::load(from[i]);
  } else {
    FO_INDEPENDENT
    for (LoopIndex i = 0; i < count; ++i) to[i] = BFloat16::load(from[i]);
  }
}

class Widened {
 public:
  FO_INLINE Widened(const Job& job, const PlanHead& plan, MomentKinds kinds)
      : wide(job), job_(job), plan_(plan), codec_{kinds} {}

  // What the rule's kernel gets. Arrays that are float32 already stay where they are.
  Job wide;
  // Each element's place in its tensor, modulo 2^32. The caller fills this before `store`.
  alignas(kCacheLine) uint32_t indices[kWidenedElements];

  // Of each block of 8-bit states, unless all but the last are whole.
  const uint8_t* block_lengths = nullptr;

  // `arrays` point at the first element of each, and with 8-bit states that begins a block.
  FO_INLINE void load(char* const* arrays, LoopIndex count) {
    for (int array = 0; array <= kCopy; ++array) {
      if (!is_value(array)) continue;
      const StorageId storage = job_.storage_of(array);
      wide.arrays[array] = bytes_of(storage) == 4 ? arrays[array] : as_bytes(values_of(array));
      if (bytes_of(storage) != 2 || (array == kWeight && job_.stage == Stage::kExternal)) continue;
      decode(storage, arrays[array], residuals(arrays), count, values_of(array));
    }
    visit_blocks(arrays, count, [&](Block& block) FO_LAMBDA {
      codec_.load(block.codes, block.scales, block.count, block.values);
    });
  }

  FO_INLINE void store(char* const* arrays, LoopIndex count) {
    const NoiseKey key = plan_.noise;
    uint32_t* bases = indices;
    if (job_.format.draws_noise()) {
      FO_INDEPENDENT
      for (LoopIndex i = 0; i < count; ++i) bases[i] = noise_base(key, indices[i]);
    }
    for (int array = 0; array <= kCopy; ++array) {
      const bool is_written = array != kGrad || plan_.writes_grad;
      if (is_value(array) && is_written && job_.element_bytes(array) == 2) {
        encode(array, arrays, count);
      }
    }
    visit_blocks(arrays, count, [&](Block& block) FO_LAMBDA {
      const auto noise = [key, own = bases + block.first](int moment, LoopIndex i)
                             FO_LAMBDA { return noise16(key, own[i], kFirstMomentDraw + moment); };
      codec_.store<kBlockSize>(WholeBlock{}, block.values, block.count, noise, block.codes,
                               block.scales);
      for (int k = 0; k < codec_.kinds.count; ++k) *block.homes[k] = block.scales[k];
    });
  }

 private:
  struct Block {
    LoopIndex first, count;
    uint8_t* codes[kMostMoments];
    float *values[kMostMoments], *homes[kMostMoments];
    float scales[kMostMoments];
  };

  static FO_INLINE char* as_bytes(float* values) { return reinterpret_cast<char*>(values); }
  static FO_INLINE uint16_t* residuals(char* const* arrays) {
    return reinterpret_cast<uint16_t*>(arrays[kResidual]);
  }

  FO_INLINE bool is_value(int array) const {
    return (array < kScale || array == kCopy) && job_.arrays[array];
  }
  FO_INLINE float* values_of(int array) { return values_[array == kCopy ? kScale : array]; }

  FO_INLINE void encode(int array, char* const* arrays, LoopIndex count) {
    const StorageId storage = job_.storage_of(array);
    float* from = values_of(array);
    auto* to = reinterpret_cast<Unaligned<uint16_t>*>(arrays[array]);
    if (storage == StorageId::kMasterBFloat16) {
      uint16_t* low_bits = residuals(arrays);
      FO_INDEPENDENT
      for (LoopIndex i = 0; i < count; ++i) {
        to[i] = MasterBFloat16::store(from[i]);
        low_bits[i] = MasterBFloat16::residual(from[i]);
      }
      return;
    }
    const bool is_moment = array >= kMoment && array < kScale;
    const int draw = is_moment ? kFirstMomentDraw + array - kMoment
                               : int(array == kCopy ? kCopyDraw : kWeightDraw);
    const NoiseKey key = plan_.noise;
    const uint32_t* bases = indices;
    visit_16_bit(storage, [&]<class Storage>(Storage) FO_LAMBDA {
      if (is_moment && codec_.kinds.squared >> (array - kMoment) & 1) {
        FO_INDEPENDENT
        for (LoopIndex i = 0; i < count; ++i) from[i] = keep_in_range<Storage>(from[i]);
      }
      FO_INDEPENDENT
      for (LoopIndex i = 0; i < count; ++i)
        to[i] = Storage::store(from[i], noise16(key, bases[i], draw));
    });
  }

  template <class Visitor>
  FO_INLINE void visit_blocks(char* const* arrays, LoopIndex count, Visitor visitor) {
    if (job_.format.state != StorageId::kInt8Blocks) return;
    for (LoopIndex first = 0, number = 0, length; first < count; first += length, ++number) {
      length =
          block_lengths ? block_lengths[number] : smaller<LoopIndex>(kBlockSize, count - first);
      Block block{first, length, {}, {}, {}, {}};
      for (int k = 0; k < codec_.kinds.count; ++k) {
        block.codes[k] = reinterpret_cast<uint8_t*>(arrays[kMoment + k]) + first;
        block.values[k] = values_of(kMoment + k) + first;
        block.homes[k] = reinterpret_cast<float*>(arrays[kScale + k]) + number;
        block.scales[k] = *block.homes[k];
      }
      visitor(block);
    }
  }

  const Job& job_;
  const PlanHead plan_;
  const Int8Codec<MomentKinds> codec_;
  alignas(kCacheLine) float values_[kScale + 1][kWidenedElements];
};

}  // namespace fused_optim::cpu
