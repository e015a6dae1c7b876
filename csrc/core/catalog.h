// What the host and the backends know of the rules at run time. Only a rule's slot sees its header.
#pragma once

#include <bit>
#include <span>

#include "rules/rule.h"

namespace fused_optim {

// Which of a rule's moments are of which kind, with a bit for each.
struct MomentKinds {
  int count;
  uint32_t squared, normalized;
};

// `used` has a bit for each of the moments among these states.
constexpr MomentKinds moment_kinds(std::span<const State> states, uint32_t used) {
  MomentKinds kinds{};
  int declared = 0;
  for (const State& state : states) {
    if (!state.is_moment() || !(used >> declared++ & 1)) continue;
    kinds.squared |= (state.kind == State::kSquared) << kinds.count;
    kinds.normalized |= (state.kind == State::kNormalized) << kinds.count;
    ++kinds.count;
  }
  return kinds;
}

struct RuleInfo {
  const char* name;
  std::span<const Option> options;
  std::span<const State> states;
  std::span<const Stage> stages;
  Traversal traversal;
  std::span<const char* const> not_with_sparse;
  bool scales_lr;
  const char* skips_with;
  const char* only_with;
  const RuleInfo* otherwise;
  const char* kernels_of;
  // False if the rule lacks the format. Otherwise it gives the 16-bit gradient that goes with it.
  bool (*has_format)(FormatId format, StorageId& narrow_grad);
};

template <class AnyRule>
const RuleInfo* info_of() {
  if constexpr (std::is_void_v<AnyRule>) {
    return nullptr;
  } else {
    const auto has_format = [](FormatId id, StorageId& narrow_grad) {
      return AnyRule::Formats::visit(
          id, [&](auto format) { narrow_grad = decltype(format)::NarrowGrad::kId; });
    };
    static const RuleInfo info{AnyRule::kName,      AnyRule::kOptions,
                               AnyRule::kStates,    AnyRule::kStages,
                               AnyRule::kTraversal, AnyRule::kNotWithSparse,
                               AnyRule::kScalesLr,  AnyRule::kSkipsWith,
                               AnyRule::kOnlyWith,  info_of<typename AnyRule::Otherwise>(),
                               AnyRule::kKernelsOf, has_format};
    return &info;
  }
}

// Each slot that has a rule puts it here when the library loads.
constexpr int kRuleSlots = 18;
inline const RuleInfo* listed_rules[kRuleSlots];

// One stage of a rule, with some of its moments, in one format.
struct KernelId {
  int rule;  // its slot
  Stage::Kind stage;
  uint32_t moments;  // a bit for each that is in use
  FormatId format;
  bool advances_factors = false;  // in place of that stage's sums, what comes after them
  bool by_rows = false;
  bool operator==(const KernelId&) const = default;

  int moment_count() const { return std::popcount(moments); }
  MomentKinds kinds() const { return moment_kinds(listed_rules[rule]->states, moments); }
};

inline KernelId without_moments(int rule, StorageId weights) {
  const StorageId exact = weights == StorageId::kFloat64 ? weights : StorageId::kFloat32;
  return {rule, Stage::kApply, 0, {weights, exact}};
}

}  // namespace fused_optim
