#include "group.h"

#include <algorithm>

namespace fused_optim::host {
namespace {

constexpr Range kFromOne{1, INFINITY, "a step count >= 1"};

Label labelled(Label blank, const std::string& key) {
  blank.key = key.c_str();
  return blank;
}

bool read_switch(const Object& value, const Label& label) {
  if (!value || value.raw() == &_Py_FalseStruct) return false;
  // A config's "false" would count as true.
  if (value.is_a(&PyUnicode_Type)) label.refuse("True or False", value.repr(), PyExc_ValueError);
  return value.is_true();
}

// A dtype counts by its name, so torch.int8 is "int8".
int read_choice(const Object& value, const Option& option, const Label& label) {
  if (!value) return 0;
  const std::string text = value.str(), name = text.substr(text.rfind("torch.", 0) == 0 ? 6 : 0);
  for (size_t index = 0; index < option.choices.size() && option.choices[index]; ++index) {
    if (name == option.choices[index]) return int(index);
  }
  std::string names;
  for (const char* choice : option.choices) names += choice ? std::string(", ") + choice : "";
  label.refuse("one of" + names.substr(1), value.repr(), PyExc_ValueError);
}

Object read_element(const Object& sequence, const DeclaredOption& option, const Label& blank) {
  if (PySequence_Size(sequence.raw()) == option.elements) return sequence[option.element];
  PyErr_Clear();
  labelled(blank, option.name.text)
      .refuse(std::to_string(option.elements) + " values", sequence.repr(), PyExc_ValueError);
}

Given read_option(const Object& value, const DeclaredOption& option, const Label& blank,
                  Claims& claims) {
  const Label label = labelled(blank, option.label);
  if (option.type == Option::kFixed || (option.type == Option::kSwitch && !value)) {
    return {option.range.lowest};
  }
  if (option.type == Option::kSwitch) return {double(read_switch(value, label))};
  if (option.type == Option::kChoice) return {double(read_choice(value, option, label))};
  if (option.type == Option::kOptionalNumber && !value) return {.is_absent = true};
  if (option.element < 0) return read_number(value, label, &option.range, claims);
  return read_number(read_element(value, option, blank), label, &option.range, claims);
}

// A tensor counts as on, because reading it might wait for a GPU.
bool is_turned_on(const Object& dict, const Name& key, const Label& blank) {
  const Object value = dict.find(key);
  if (!value || value.raw() == &_Py_FalseStruct) return false;
  return (is_tensor(value) || read_switch(value, labelled(blank, key.text)));
}

[[noreturn]] void refuse_not_built(const Label& label, const std::string& for_what) {
  throw Error{label.text() + " is not built for " + for_what, PyExc_ValueError};
}

}  // namespace

bool Group::holds(Condition condition) const {
  if (condition.option < 0) return condition.option == Condition::kAlways;
  const Given& given = options[condition.option];
  if (condition.choice != Condition::kAnyChoice) return given.value == condition.choice;
  const bool is_optional = rule->options[condition.option].type == Option::kOptionalNumber;
  return is_optional ? !given.is_absent : given.may_be_nonzero();
}

void Group::expect_to_suit_sparse(const Label& label) const {
  const auto refuse = [&](const std::string& option) {
    label.refuse("a dense tensor beside " + option, "a sparse one");
  };
  if (rule->goes_by_rows()) return;
  if (rule->info.traversal == Traversal::kDense) {
    label.refuse("a dense tensor", "a sparse one; SelectiveAdam, Adagrad and SGD step those");
  }
  for (const std::string_view key : rule->info.not_with_sparse) {
    const auto option = std::ranges::find(rule->options, key, &Option::key);
    if (options[option - rule->options.begin()].may_be_nonzero()) refuse(option->label);
  }
  if (averages) refuse("ema_decay");
  for (size_t k = 0; k < rule->states.size(); ++k) {
    const bool is_packed =
        rule->states[k].is_moment() && precision.state_dtype == StateDtype::kInt8;
    if (is_packed && states >> k & 1) refuse("state_dtype=torch.int8, whose blocks cross rows");
  }
}

const Group& GroupReader::read(const Object& dict, const Label& blank) {
  static const Name kSeed("seed"), kLrScale("lr_scale"), kOffload("offload"),
      kOffloadGradients("offload_gradients");
  if (!dict.is_a(&PyDict_Type)) Label{"group"}.refuse("a dict", dict.type_name(), PyExc_TypeError);
  choose_rule(dict, blank);
  const Declaration& rule = *last_.rule;
  for (size_t index = 0; index < rule.options.size(); ++index) {
    Object value = dict.find(rule.options[index].name);
    if (value && value.raw() == last_values_[index].raw()) continue;
    last_.options[index] = read_option(value, rule.options[index], blank, claims_);
    last_values_[index] = std::move(value);
  }
  const Object seed = dict.find(kSeed);
  last_.seed = seed ? seed.integer() : 0;
  last_.offloads = is_turned_on(dict, kOffload, blank);
  last_.offloads_gradients = is_turned_on(dict, kOffloadGradients, blank);
  last_.averages = last_.holds(rule.average().condition);
  last_.precision = {Rounding(last_.options[kRounding].value) == Rounding::kStochastic,
                     last_.is_on(kMasterWeights), StateDtype(last_.options[kStateDtype].value)};
  last_.states = 0;
  last_.has_row_states = false;
  for (size_t k = 0; k < rule.states.size(); ++k) {
    if (!last_.holds(rule.states[k].condition)) continue;
    last_.states |= 1u << k;
    last_.has_row_states |= rule.states[k].extent == kPerRow;
  }
  last_.first_stage = last_.holds(rule.has_first_stage) ? rule.first_stage() : Stage::kApply;
  if (rule.info.scales_lr) {
    // timm's schedulers keep a number under this key, and apply it themselves.
    const Object scale = dict.find(kLrScale);
    last_.lr_scale = is_tensor(scale) ? scale : Object();
    if (scale && !last_.lr_scale)
      read_number(scale, labelled(blank, kLrScale.text), nullptr, claims_);
  }
  refuse_what_is_not_built(dict, blank);
  return last_;
}

void GroupReader::choose_rule(const Object& dict, const Label& blank) {
  const std::optional<Name>& key = main_rule_.only_with;
  const bool is_off =
      key && dict.find(*key) && !read_switch(dict.find(*key), labelled(blank, key->text));
  const Declaration* rule = is_off ? main_rule_.otherwise.get() : &main_rule_;
  if (std::exchange(last_.rule, rule) == rule) return;
  std::fill(last_values_ + kFirstOwnOption, std::end(last_values_), Object());
}

void GroupReader::refuse_what_is_not_built(const Object& dict, const Label& blank) const {
  const Declaration& rule = *last_.rule;
  static const std::string kAverages = "ema_decay", kGradients = "offload_gradients";
  if (last_.averages && (rule.goes_by_rows() || last_.has_row_states)) {
    refuse_not_built(labelled(blank, kAverages),
                     rule.goes_by_rows() ? rule.info.name : "a state for each row");
  }
  if (last_.offloads_gradients && rule.goes_by_rows()) {
    refuse_not_built(labelled(blank, kGradients), rule.info.name);
  }
  // Rounding a block anew would move the elements that are to stay.
  if (last_.precision.state_dtype == StateDtype::kInt8 && rule.skips_with &&
      is_turned_on(dict, *rule.skips_with, blank)) {
    refuse_not_built(labelled(blank, rule.skips_with->text), "state_dtype=torch.int8");
  }
}

void Group::read_step(const Object& dict, Label blank, Claims& claims) {
  const Name& key = shared_keys().step;
  step = read_number(dict.find(key), labelled(blank, key.text), &kFromOne, claims);
}

Settings Group::settings_on(Device device, Staging& staging) const {
  Settings settings;
  memset(&settings, 0, sizeof(settings));  // a GPU is sent the bytes that differ, padding included
  for (int index = 0; index < int(rule->options.size()); ++index) {
    const Given& given = options[index];
    settings.set(index, given.tensor ? number_on(device, given, staging) : Number::of(given.value));
  }
  return settings;
}

}  // namespace fused_optim::host
