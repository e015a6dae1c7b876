// A thread's elements of one array, and the two ways in which they move to and from memory.
#pragma once

#include "core/portable.h"

namespace fused_optim::cuda {

template <class T, int N>
struct alignas(smaller<size_t>(sizeof(T) * N, 16)) Pack {
  T at[N];
};

template <size_t Bytes>
struct WordOfSize;
template <>
struct WordOfSize<4> {
  using Type = uint32_t;
};
template <>
struct WordOfSize<8> {
  using Type = uint2;
};
template <>
struct WordOfSize<16> {
  using Type = uint4;
};

// N neighbours in as few accesses as possible. They must be aligned and inside the array.
template <int N>
struct Whole {
  static constexpr int kStride = 1;
  int64_t first;

  template <class T>
  using Words = Pack<typename WordOfSize<alignof(Pack<T, N>)>::Type,
                     sizeof(Pack<T, N>) / alignof(Pack<T, N>)>;

  template <class T>
  __device__ __forceinline__ Pack<T, N> load(const T* array) const {
    return bit_cast<Pack<T, N>>(*reinterpret_cast<const Words<T>*>(array + first));
  }

  template <class T>
  __device__ __forceinline__ void store(T* array, const Pack<T, N>& pack) const {
    *reinterpret_cast<Words<T>*>(array + first) = bit_cast<Words<T>>(pack);
  }
};

// Every `Stride`th element, one at a time, so that neighbouring threads still coalesce whatever the
// alignment. Elements beyond the end load as zero and are not stored.
template <int N, int Stride>
struct Interleaved {
  static constexpr int kStride = Stride;
  int64_t first;
  int remaining;  // elements from `first` to the end

  template <class T>
  __device__ __forceinline__ Pack<T, N> load(const T* array) const {
    Pack<T, N> pack;
    FO_UNROLL
    for (int i = 0; i < N; ++i) {
      pack.at[i] = i * Stride < remaining ? (array + first)[i * Stride] : T(0);
    }
    return pack;
  }

  template <class T>
  __device__ __forceinline__ void store(T* array, const Pack<T, N>& pack) const {
    FO_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i * Stride < remaining) (array + first)[i * Stride] = pack.at[i];
    }
  }
};

}  // namespace fused_optim::cuda
