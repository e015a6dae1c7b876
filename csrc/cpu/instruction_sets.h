// Compiles a function once for each instruction set. Whatever it calls is FO_INLINE, and so takes
// that set too.
#pragma once

#include "backend.h"

namespace fused_optim::cpu {

struct Baseline {
  static constexpr bool kPrefetches = false;
  template <auto Body, class... Arguments>
  static void run(Arguments... arguments) {
    Body(arguments...);
  }
};

#ifdef __x86_64__
struct Avx2 {
  static constexpr bool kPrefetches = false;  // a burst of them costs Zen 3 a quarter of its speed
  template <auto Body, class... Arguments>
  __attribute__((target("avx2"))) static void run(Arguments... arguments) {
    Body(arguments...);
  }
};

struct Avx512 {
  static constexpr bool kPrefetches = true;  // it helps on Zen 4 and Xeons, and is free on Zen 5
  template <auto Body, class... Arguments>
  __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))) static void run(
      Arguments... arguments) {
    Body(arguments...);
  }
};
#endif

template <class Set, auto Body, class... Arguments>
constexpr auto pointer_to(void (*)(Arguments...)) {
  return Set::template run<Body, Arguments...>;
}

// A pointer to `Body` as it is compiled for `Set`.
template <class Set, auto Body>
constexpr auto compiled = pointer_to<Set, Body>(decltype(Body){});

// Gives what `visitor` returns for the set in use.
template <class Visitor>
auto with_chosen_set(Visitor visitor) {
#ifdef __x86_64__
  if (chosen_set() == InstructionSet::kAvx512) return visitor(Avx512{});
  if (chosen_set() == InstructionSet::kAvx2) return visitor(Avx2{});
#endif
  return visitor(Baseline{});
}

}  // namespace fused_optim::cpu
