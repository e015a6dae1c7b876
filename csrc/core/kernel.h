// A kernel is a rule with a number of states in one format. This turns the list of rules into the
// list of kernels, and finds one from what the host knows at run time.
#pragma once

#include <algorithm>
#include <string_view>
#include <utility>

#include "rules/list.h"

namespace fused_optim {

// Moments are the states that have a value for each element, and that `apply` takes.
template <class AnyRule>
constexpr int count_moments(bool with_optional) {
  int count = 0;
  for (const State& state : AnyRule::kStates) {
    count += state.kind != State::kRowSteps &&
             (with_optional || !(state.only_with || state.per_row_with));
  }
  return count;
}

// A bit for each of the first `count` states that is of this kind.
template <class AnyRule>
constexpr uint32_t states_of_kind(State::Kind kind, int count) {
  uint32_t bits = 0;
  for (int k = 0; k < count; ++k) bits |= (AnyRule::kStates[k].kind == kind) << k;
  return bits;
}

// -1 for a null key.
template <class AnyRule>
constexpr int index_of_option(const char* key) {
  int index = key ? 0 : -1;
  while (key && std::string_view(AnyRule::kOptions[index].key) != key) ++index;
  return index;
}

template <class AnyRule>
constexpr bool states_are_in_order() {
  for (size_t k = 0; k != AnyRule::kStates.size(); ++k) {
    const State& state = AnyRule::kStates[k];
    const bool counts_rows = state.kind == State::kRowSteps;
    if ((state.only_with || counts_rows) && k + 1 != AnyRule::kStates.size()) return false;
    if (counts_rows && !AnyRule::kByRows) return false;
  }
  return true;
}

template <template <class> class RuleFor, int Moments, class Format>
struct Kernel : Format {
  using Rule = RuleFor<typename Format::Real>;
  static constexpr int kMoments = Moments;
  static constexpr int kSlots = Moments > 0 ? Moments : 1;  // C++ has no empty arrays
  static constexpr uint32_t kSquared = states_of_kind<Rule>(State::kSquared, Moments);
  static constexpr bool kReadsWeights = Rule::kPass != Pass::kFirst;
  static constexpr bool kHasRowSquares = Rule::kByRows && Moments < count_moments<Rule>(true);
  using Codec = Int8Codec<Moments, kSquared, states_of_kind<Rule>(State::kNormalized, Moments)>;

  static_assert(states_are_in_order<Rule>(),
                "only the last state may be optional, or count rows for a rule that has rows");
  static_assert(!(Rule::kByRows && Format::kBlockwise), "a block would move hidden rows");
};

struct KernelId {
  int rule;  // its place in the list
  int moments;
  FormatId format;
  bool operator==(const KernelId& other) const {
    return rule == other.rule && moments == other.moments && format == other.format;
  }
};

template <template <class> class... Listed>
struct RuleList {
  static constexpr int kMostMoments = std::max({count_moments<Listed<float>>(true)...});
  static constexpr int kMostOptions = int(std::max({Listed<float>::kOptions.size()...}));
  static constexpr size_t kMostBytes = std::max({sizeof(Listed<double>)...});

  template <class AnyRule>
  static constexpr int place_of() {
    int place = 0;
    return ((std::is_same_v<AnyRule, Listed<float>> || (++place, false)) || ...) ? place : -1;
  }

  // An array of what `make` returns for a null pointer to each rule.
  template <class Make>
  static auto map(Make make) {
    return std::array{make(static_cast<Listed<float>*>(nullptr))...};
  }

  // Calls `visitor` with the kernel of that id. Returns false if that kernel is not built.
  template <class Visitor>
  static bool visit_kernel(KernelId id, Visitor visitor) {
    int place = 0;
    return ((place++ == id.rule && visit_moments<Listed>(id, visitor)) || ...);
  }

 private:
  template <template <class> class RuleFor, class Visitor>
  static bool visit_moments(KernelId id, Visitor& visitor) {
    return visit_format<RuleFor, count_moments<RuleFor<float>>(false)>(id, visitor) ||
           visit_format<RuleFor, count_moments<RuleFor<float>>(true)>(id, visitor);
  }

  template <template <class> class RuleFor, int Moments, class Visitor>
  static bool visit_format(KernelId id, Visitor& visitor) {
    bool built = false;
    RuleFor<float>::Formats::visit(id.format, [&](auto format) {
      // Without moments, formats that differ only in their states would be the same kernel.
      if constexpr (Moments > 0 || decltype(format)::kHasExactStates) {
        built = id.moments == Moments;
        if (built) visitor(Kernel<RuleFor, Moments, decltype(format)>{});
      }
    });
    return built;
  }
};

using Rules = RuleList<FUSED_OPTIM_RULES>;

}  // namespace fused_optim
