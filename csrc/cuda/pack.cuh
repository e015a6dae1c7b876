// A thread's elements of one array, and the ways in which they move to and from memory.
#pragma once

#include "core/update.h"

namespace fused_optim::cuda {

template <class T, int N>
struct Pack {
  Word<T> at[N];
};

template <bool CanScaleLr>
struct InRegisters {
  static constexpr bool kCanScaleLr = CanScaleLr;
  template <class T>
  using For = Word<T>;
  template <class T>
  using ForWeight = Word<T>;
};

// A hint, given only on the architecture where it was measured. The bytes are a multiple of 16.
template <class T>
__device__ __forceinline__ void prefetch_to_l2(const T* first, int count) {
#if __CUDA_ARCH__ == 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(uintptr_t(first) / 16 * 16),
               "r"(int(count * sizeof(T))));
#endif
}

// N neighbours in as few accesses as possible. They must be aligned and inside the array.
template <int N>
struct Whole {
  static constexpr int kCount = N, kStride = 1;
  int64_t first;

  __device__ __forceinline__ bool has(int) const { return true; }

  template <class T>
  struct alignas(smaller<size_t>(sizeof(T) * N, 16)) Words {
    uint32_t at[sizeof(T) * N / 4];
  };

  template <class T>
  __device__ __forceinline__ Pack<T, N> load(const T* array) const {
    const Words<T> words = *reinterpret_cast<const Words<T>*>(array + first);
    if constexpr (sizeof(T) >= 4) {
      return bit_cast<Pack<T, N>>(words);
    } else {
      Pack<T, N> pack;
      FO_UNROLL
      for (int i = 0; i < N; ++i) {
        pack.at[i] = sizeof(T) == 2 ? words.at[i / 2] >> i % 2 * 16 & 0xffffu
                                    : __byte_perm(words.at[i / 4], 0, 0x4440 + i % 4);
      }
      return pack;
    }
  }

  template <class T>
  __device__ __forceinline__ void store(T* array, const Pack<T, N>& pack) const {
    Words<T> words;
    if constexpr (sizeof(T) >= 4) {
      words = bit_cast<Words<T>>(pack);
    } else {
      FO_UNROLL
      for (int i = 0; i < N; i += 4 / sizeof(T)) {
        if constexpr (sizeof(T) == 2) {
          words.at[i / 2] = __byte_perm(pack.at[i], pack.at[i + 1], 0x5410);
        } else {
          words.at[i / 4] = __byte_perm(__byte_perm(pack.at[i], pack.at[i + 1], 0x40),
                                        __byte_perm(pack.at[i + 2], pack.at[i + 3], 0x40), 0x5410);
        }
      }
    }
    *reinterpret_cast<Words<T>*>(array + first) = words;
  }
};

// Every `Stride`th element, one at a time, so that neighbouring threads still coalesce whatever the
// alignment. Elements beyond the end load as zero and are not stored.
template <int N, int Stride>
struct Interleaved {
  static constexpr int kCount = N, kStride = Stride;
  int64_t first;
  int remaining;  // elements from `first` to the end

  __device__ __forceinline__ bool has(int i) const { return i * Stride < remaining; }

  template <class T>
  __device__ __forceinline__ Pack<T, N> load(const T* array) const {
    const T* own = array + first;
    Pack<T, N> pack;
    FO_UNROLL
    for (int i = 0; i < N; ++i) pack.at[i] = i * Stride < remaining ? own[i * Stride] : T(0);
    return pack;
  }

  template <class T>
  __device__ __forceinline__ void store(T* array, const Pack<T, N>& pack) const {
    T* own = array + first;
    FO_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i * Stride < remaining) own[i * Stride] = T(pack.at[i]);
    }
  }
};

// Those of N neighbours whose bit is set. The others are never stored. `Aligned` promises what
// `Whole` needs.
template <int N, bool Aligned>
struct Chosen {
  static constexpr int kCount = N, kStride = 1;
  int64_t first;
  uint32_t chosen;

  template <class T>
  __device__ __forceinline__ Pack<T, N> load(const T* array) const {
    Pack<T, N> pack;
    if constexpr (Aligned) {
      pack = Whole<N>{first}.load(array);
    } else {
      FO_UNROLL
      for (int i = 0; i < N; ++i) pack.at[i] = chosen >> i & 1 ? array[first + i] : T(0);
    }
    return pack;
  }

  template <class T>
  __device__ __forceinline__ void store(T* array, const Pack<T, N>& pack) const {
    if (Aligned && chosen == (1u << N) - 1) return Whole<N>{first}.store(array, pack);
    FO_UNROLL
    for (int i = 0; i < N; ++i) {
      if (chosen >> i & 1) array[first + i] = T(pack.at[i]);
    }
  }
};

}  // namespace fused_optim::cuda
