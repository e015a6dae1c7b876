// What scalar code needs in order to compile for both host and device.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

// Forced inlining also keeps the CPU's instruction sets apart: a body takes the
// target of its caller, and no out-of-line copy is left for the linker to merge.
#ifdef __CUDACC__
#define FO_INLINE __host__ __device__ __forceinline__
#else
#define FO_INLINE inline __attribute__((always_inline))
#endif

// FO_INDEPENDENT marks a loop over elements: unrolled on CUDA, vectorised on the CPU.
#if defined(__CUDA_ARCH__)
#define FO_INDEPENDENT _Pragma("unroll")
#define FO_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define FO_INDEPENDENT
#define FO_UNROLL
#elif defined(__clang__)
#define FO_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#define FO_UNROLL _Pragma("unroll")
#else
#define FO_INDEPENDENT _Pragma("GCC ivdep")
#define FO_UNROLL _Pragma("GCC unroll 8")
#endif

// For a long loop in which a GPU's thread would otherwise wait for each load in turn.
#ifdef __CUDA_ARCH__
#define FO_PIPELINE _Pragma("unroll 8")
#else
#define FO_PIPELINE
#endif

// For a loop whose length only a GPU's kernels know when they are compiled.
#ifdef __CUDA_ARCH__
#define FO_UNROLL_ON_GPU _Pragma("unroll")
#else
#define FO_UNROLL_ON_GPU
#endif

namespace fused_optim {

// The counter of a loop over elements. On the CPU it is as wide as a pointer: hardened builds let
// a narrower one wrap around, and then do not vectorise the loop.
#ifdef __CUDACC__
using LoopIndex = int;
#else
using LoopIndex = int64_t;
#endif

template <class To, class From>
FO_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Weights that are mapped from a file may lie anywhere on the CPU.
template <class T>
FO_INLINE T load_unaligned(const void* address) {
#ifdef __CUDA_ARCH__
  return *static_cast<const T*>(address);
#else
  T value;
  memcpy(&value, address, sizeof(T));
  return value;
#endif
}

FO_INLINE uint32_t bits_of(float value) { return bit_cast<uint32_t>(value); }
FO_INLINE float float_of(uint32_t bits) { return bit_cast<float>(bits); }

FO_INLINE float square_root(float x) { return sqrtf(x); }
FO_INLINE double square_root(double x) { return sqrt(x); }
FO_INLINE float absolute(float x) { return fabsf(x); }
FO_INLINE double absolute(double x) { return fabs(x); }
FO_INLINE float exp_minus_one(float x) { return expm1f(x); }
FO_INLINE double exp_minus_one(double x) { return expm1(x); }

// Arithmetic that a GPU may do in fewer instructions, and then a unit or two in the last place off.
struct Arithmetic {
  bool is_loose = false;

  template <class Real>
  FO_INLINE Real multiply_add(Real a, Real b, Real c) const {
#ifdef __CUDA_ARCH__
    if (is_loose) return fmaf(a, b, c);
#endif
    return a * b + c;
  }

  template <class Real>
  FO_INLINE Real root(Real x) const {
#ifdef __CUDA_ARCH__
    if (float root; is_loose) {
      // A subnormal would count as zero, and leave nothing to divide by.
      asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(float(x) + 0x1p-126f));
      return root;
    }
#endif
    return square_root(x);
  }

  // `b` is not subnormal.
  template <class Real>
  FO_INLINE Real quotient(Real a, Real b) const {
#ifdef __CUDA_ARCH__
    if (float inverse; is_loose) {
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(float(b)));
      return a * inverse;
    }
#endif
    return a / b;
  }
};

// With both sides already worked out, nvcc makes no branch of it.
template <class T>
FO_INLINE T choose(bool condition, T if_true, T if_false) {
  return condition ? if_true : if_false;
}

template <class T>
FO_INLINE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FO_INLINE constexpr T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
FO_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

}  // namespace fused_optim
