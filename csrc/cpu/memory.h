// Where elements lie in memory, and asking for them early.
#pragma once

#include "core/job.h"

namespace fused_optim::cpu {

constexpr int kCacheLine = 64;

template <class T>
struct __attribute__((packed, may_alias)) Unaligned {
  T value;
  FO_INLINE operator T() const { return value; }
  FO_INLINE void operator=(T given) { value = given; }
};

// Where a prefetch puts its line. For the many streams of a step, the first level is a third slower
// on Zen 4. For the norm's one stream it is faster.
enum Cache { kSecondLevel = 2, kFirstLevel = 3 };

template <Cache Level = kSecondLevel, class T>
FO_INLINE void prefetch(const T* array, int64_t first, LoopIndex count) {
  // Integers, because the address may lie beyond the array.
  const uintptr_t begin = uintptr_t(array) + uintptr_t(first) * sizeof(T);
  for (uintptr_t offset = 0; offset < count * sizeof(T); offset += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(begin + offset), 0, Level);
  }
}

// Where a span begins in each kind of array, and which element of its tensor that is.
struct SpanStart {
  int64_t weight, state, grad, element;
  static FO_INLINE SpanStart dense(int64_t first) { return {first, first, first, first}; }
  static FO_INLINE SpanStart in_row(const Job& job, int64_t candidate, int64_t row,
                                    int64_t column) {
    return {job.weight_strides.at(row, column), job.state_strides.at(row, column),
            job.grad_strides.at(candidate, column), row * job.width + column};
  }
};

}  // namespace fused_optim::cpu
