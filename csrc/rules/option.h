// A rule's hyperparameters, and the conditions that depend on them.
#pragma once

#include <math.h>

#include <array>
#include <cfloat>

namespace fused_optim {

// From `lowest` up to, but not including, `beyond`.
struct Range {
  double lowest;
  double beyond;
  const char* description;
};

constexpr Range kFinite{-DBL_MAX, INFINITY, "a finite number"};
constexpr Range kNonNegative{0, INFINITY, "a finite number >= 0"};
constexpr Range kPositive{DBL_MIN, INFINITY, "a finite number > 0"};
constexpr Range kLimit{DBL_MIN, NAN, "a number > 0"};  // infinity is no limit
constexpr Range kFraction{0, 1, "a number in [0, 1)"};

// A hyperparameter, under its key in a parameter group. The functions below make each type.
struct Option {
  enum Type { kNumber, kOptionalNumber, kSwitch, kChoice, kFixed };
  const char* key;
  Type type;
  Range range{};
  int element = -1;
  std::array<const char*, 4> choices{};
};

// A Python number, or a tensor with one element.
constexpr Option number(const char* key, Range range) { return {key, Option::kNumber, range}; }

// One number of a sequence, such as betas[1].
constexpr Option element(const char* key, int index, Range range) {
  return {key, Option::kNumber, range, index};
}

// The rule gets 0 if the group has None, or lacks the key.
constexpr Option optional_number(const char* key, Range range) {
  return {key, Option::kOptionalNumber, range};
}

// The rule gets a bool, which is `if_absent` if the group lacks the key.
constexpr Option on_off(const char* key, bool if_absent = false) {
  return {key, Option::kSwitch, {double(if_absent), 0, nullptr}};
}

// The rule gets the index of the name, which is 0 if the group lacks the key.
constexpr Option choice(const char* key, std::array<const char*, 4> names) {
  return {key, Option::kChoice, {}, -1, names};
}

// The rule gets this value, whatever the group has.
constexpr Option fixed(const char* key, double value) {
  return {key, Option::kFixed, {value, value, nullptr}};
}

// Holds while an option is on, is not zero, or has this choice. Without an option it always holds.
// Of a sequence, the first number counts.
struct When {
  const char* option = nullptr;
  const char* choice = nullptr;
  bool or_present = false;  // a moment that exists is stepped whatever the option says
};

// For a state that only Python makes, and that no step sees.
constexpr When kOutsideSteps{""};

}  // namespace fused_optim
