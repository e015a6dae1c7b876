#include "declaration.h"

#include <cstdio>

#include "core/matrices.h"
#include "errors.h"

namespace fused_optim::host {
namespace {

std::string enclosed(char open, const std::string& text, char close) {
  return std::string(1, open).append(text) + close;
}

template <class Options>
void add_options(Declaration& rule, const Options& options) {
  for (const Option& option : options) {
    int elements = 0;
    for (const Option& other : options) elements += std::string_view(other.key) == option.key;
    const std::string key = option.key, index = enclosed('[', std::to_string(option.element), ']');
    rule.options.push_back({option, Name(key), option.element < 0 ? key : key + index, elements});
  }
}

template <class AnyRule>
Declaration declare(int index) {
  Declaration rule{index, AnyRule::kName, AnyRule::kByRows, {}, {}, {}, {}};
  add_options(rule, kSharedOptions);
  add_options(rule, AnyRule::kOptions);
  for (const State& state : AnyRule::kStates) {
    const std::string key = state.key;
    rule.states.push_back({state, Name(key), Name(key + "_codes"), Name(key + "_scale")});
    if (state.per_row_with)
      rule.per_row_option = kFirstOwnOption + index_of_option<AnyRule>(state.per_row_with);
    if (state.only_with) rule.last_state_with.emplace(state.only_with);
  }
  if (const char* key = AnyRule::kSkipsWith) rule.skips_with.emplace(key);
  rule.second_pass = Rules::place_of<typename AnyRule::SecondPass>();
  if constexpr (AnyRule::kOnlyWith != nullptr) {
    using Otherwise = typename AnyRule::Otherwise;
    rule.only_with.emplace(AnyRule::kOnlyWith);
    rule.otherwise = std::make_unique<Declaration>(
        declare<Otherwise>(Rules::place_of<typename Otherwise::Kernels>()));
  }
  return rule;
}

const auto& declarations() {
  int index = 0;
  static const auto all = Rules::map(
      [&](auto* rule) { return declare<std::remove_pointer_t<decltype(rule)>>(index++); });
  return all;
}

std::string json(const std::string& text) { return enclosed('"', text, '"'); }
std::string json(const char* text) { return text ? json(std::string(text)) : "null"; }
std::string json(const Name& name) { return json(name.text); }
std::string json(bool value) { return value ? "true" : "false"; }

std::string json(double value) {
  if (!std::isfinite(value)) return value > 0 ? "Infinity" : "NaN";
  char text[32];
  snprintf(text, sizeof(text), "%.17g", value);
  return text;
}

std::string json(std::initializer_list<std::pair<const char*, std::string>> fields) {
  std::string text;
  for (const auto& [key, value] : fields) text += json(key) + ':' + value + ',';
  return enclosed('{', text.substr(0, text.size() - 1), '}');
}

template <class Items>
std::string json_list(const Items& items);

std::string json(const DeclaredOption& option) {
  constexpr const char* kTypes[] = {"number", "optional number", "switch", "choice", "fixed"};
  return json({{"key", json(option.key)},
               {"type", json(kTypes[option.type])},
               {"element", std::to_string(option.element)},
               {"lowest", json(option.range.lowest)},
               {"beyond", json(option.range.beyond)}});
}

std::string json(const DeclaredState& state) {
  return json({{"key", json(state.values)},
               {"codes", json(state.codes)},
               {"scales", json(state.scales)},
               {"is_squared", json(state.kind == State::kSquared)},
               {"is_normalized", json(state.kind == State::kNormalized)},
               {"counts_rows", json(state.kind == State::kRowSteps)},
               {"only_with", json(state.only_with)},
               {"only_choice", json(state.only_choice)},
               {"per_row_with", json(state.per_row_with)}});
}

std::string json(const Declaration& rule) {
  return json({{"name", json(rule.name)},
               {"by_rows", json(rule.by_rows)},
               {"has_two_passes", json(rule.second_pass >= 0)},
               {"only_with", rule.only_with ? json(*rule.only_with) : "null"},
               {"otherwise", rule.otherwise ? json(*rule.otherwise) : "null"},
               {"options", json_list(rule.options)},
               {"states", json_list(rule.states)}});
}

template <class Items>
std::string json_list(const Items& items) {
  std::string text;
  for (const auto& item : items) text += json(item) + ',';
  return enclosed('[', text.substr(0, text.size() - 1), ']');
}

}  // namespace

const SharedKeys& shared_keys() {
  static const SharedKeys keys;
  return keys;
}

const Declaration* find_rule(const Object& name) {
  const std::string wanted = name.str();
  for (const Declaration& rule : declarations()) {
    if (wanted == rule.name) return &rule;
    if (rule.otherwise && wanted == rule.otherwise->name) return rule.otherwise.get();
  }
  Label{"rule"}.refuse("a name from the list of rules", name.repr());
}

std::string describe_rules() {
  const SharedKeys& keys = shared_keys();
  return json({{"rules", json_list(declarations())},
               {"block_size", std::to_string(kBlockSize)},
               {"matrix_parts", std::to_string(kMostMatrixParts)},
               {"step", json(keys.step)},
               {"residual", json(keys.residual)},
               {"average", json(keys.average)},
               {"repeats", json(keys.repeats)},
               {"block_layout", json(keys.block_layout)}});
}

}  // namespace fused_optim::host
