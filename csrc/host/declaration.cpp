#include "declaration.h"

#include <algorithm>
#include <deque>
#include <string_view>

#include "core/factors.h"
#include "core/matrices.h"
#include "errors.h"

namespace fused_optim::host {
namespace {

void add_options(Declaration& rule, std::span<const Option> options) {
  for (const Option& option : options) {
    const std::string key = option.key;
    const int elements = int(std::ranges::count(options, key, &Option::key));
    std::string label = key;
    if (option.element >= 0) label.append("[").append(std::to_string(option.element)).append("]");
    rule.options.push_back({option, Name(key), label, elements});
  }
}

Condition condition_of(const Declaration& rule, When when) {
  if (!when.option) return {};
  const std::string_view key = when.option;
  if (key.empty()) return {Condition::kNever};
  const auto option = std::ranges::find(rule.options, key, &Option::key);
  if (option == rule.options.end())
    Label{rule.info.name}.refuse("an option of its own", when.option);
  Condition condition{int(option - rule.options.begin())};
  for (int i = 0; when.choice && i < int(option->choices.size()); ++i) {
    if (option->choices[i] && !strcmp(option->choices[i], when.choice)) condition.choice = i;
  }
  return condition;
}

int array_of(const State& state, const std::vector<DeclaredState>& earlier) {
  if (state.is_moment()) return kMoment + int(std::ranges::count_if(earlier, &State::is_moment));
  if (state.kind == State::kScalar) {
    return kScalar + int(std::ranges::count(earlier, State::kScalar, &State::kind));
  }
  if (state.kind == State::kFactored) {
    const int rows = int(std::ranges::count(earlier, kPerMatrixRow, &State::extent));
    const int moment = state.extent == kPerMatrixRow ? rows : rows - 1;
    return kLineMoment + 2 * moment + (state.extent == kPerMatrixColumn);
  }
  if (state.extent == kPerRow) return state.kind == State::kCount ? kRowStep : kRowMoment;
  return state.kind == State::kLowBits    ? kResidual
         : state.kind == State::kAveraged ? kAverage
                                          : kCopy;
}

void add_states(Declaration& rule, std::span<const State> states) {
  for (const State& state : states) {
    const std::string key = state.key;
    rule.states.push_back({state, condition_of(rule, state.when), array_of(state, rule.states),
                           Name(key), Name(key + "_codes"), Name(key + "_scale")});
  }
}

int slot_of(std::string_view name) {
  const auto has_name = [&](const RuleInfo* info) { return info && name == info->name; };
  return int(std::ranges::find_if(listed_rules, has_name) - listed_rules);
}

Declaration declare(const RuleInfo& info) {
  Declaration rule{info, slot_of(info.kernels_of ? info.kernels_of : info.name), {}, {}, {}, {}, {},
                   {}};
  add_options(rule, kSharedOptions);
  add_options(rule, info.options);
  add_states(rule, info.states);
  add_states(rule, kSharedStates);
  rule.has_first_stage = condition_of(rule, info.stages[0].when);
  if (info.skips_with) rule.skips_with.emplace(info.skips_with);
  if (info.only_with) {
    rule.only_with.emplace(info.only_with);
    rule.otherwise = std::make_unique<Declaration>(declare(*info.otherwise));
  }
  return rule;
}

const std::deque<Declaration>& declarations() {
  static const auto all = [] {
    std::deque<Declaration> found;
    for (const RuleInfo* info : listed_rules) {
      if (info) found.push_back(declare(*info));
    }
    return found;
  }();
  return all;
}

Object describe(const DeclaredOption& option) {
  constexpr const char* kTypes[] = {"number", "optional number", "switch", "choice", "fixed"};
  return Object::of("ssiddz", option.key, kTypes[option.type], option.element, option.range.lowest,
                    option.range.beyond, option.range.description);
}

Object describe(const DeclaredState& state) {
  constexpr const char* kExtents[] = {"element", "row",        "tensor",        "long side",
                                      "all",     "matrix row", "matrix column", "vector"};
  constexpr const char* kKinds[] = {"signed", "normalized", "squared", "weight",  "scalar",
                                    "count",  "low bits",   "average", "factored"};
  const Object start = state.start.is_the_weight ? Object() : Object::of("d", state.start.value);
  return Object::of("sssOsssiiss", state.key, kExtents[state.extent], kKinds[state.kind],
                    start.raw(), state.start.key, state.when.option, state.when.choice,
                    state.condition.choice == 0, state.when.or_present, state.codes.text.c_str(),
                    state.scales.text.c_str());
}

Object describe(const Declaration& rule) {
  constexpr const char* kStages[] = {"factor", "measure", "factor", "external", "apply"};
  constexpr const char* kTraversals[] = {"dense", "dense or rows", "rows"};
  const auto each = [](const auto& item) { return describe(item); };
  const Object otherwise = rule.otherwise ? describe(*rule.otherwise) : Object();
  return Object::of("ssissOOsO", rule.info.name, kTraversals[int(rule.info.traversal)],
                    rule.info.scales_lr, kStages[rule.first_stage()],
                    rule.info.stages[0].when.option, Object::tuple(rule.options, each).raw(),
                    Object::tuple(rule.states, each).raw(), rule.info.only_with, otherwise.raw());
}

}  // namespace

const SharedKeys& shared_keys() {
  static const SharedKeys keys;
  return keys;
}

const Declaration* find_rule(const std::string& name) {
  for (const Declaration& rule : declarations()) {
    if (name == rule.info.name) return &rule;
    if (rule.otherwise && name == rule.otherwise->info.name) return rule.otherwise.get();
  }
  Label{"rule"}.refuse("a name from the list of rules", name);
}

Object describe_rules() {
  const SharedKeys& keys = shared_keys();
  const Object rules = Object::tuple(declarations(), [](auto& rule) { return describe(rule); });
  return Object::of("{sOsisisisisisOsOsO}", "rules", rules.raw(), "block_size", kBlockSize,
                    "matrix_parts", kMostMatrixParts, "sum_words", kMostSums + 1, "most_scalars",
                    kMostScalars, "factor_alignment", int(kFactorAlignment), "step",
                    keys.step.object, "repeats", keys.repeats.object, "block_layout",
                    keys.block_layout.object);
}

}  // namespace fused_optim::host
