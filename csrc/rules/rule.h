// What a rule declares about itself. docs/architecture.md shows how to write one.
#pragma once

#include <array>
#include <cfloat>

#include "formats/list.h"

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

// A tensor that the optimizer keeps for each parameter. It starts at zero.
struct State {
  // The kind decides how a state is stored in 16 and in 8 bits.
  enum Kind {
    kSigned,      // grows with the gradient, as a momentum does
    kNormalized,  // signed, but already divided by the root of a squared state
    kSquared,     // never negative, and its root divides the update
    kRowSteps,    // how often each row was stepped; the row traversal counts it
  };
  const char* key;
  Kind kind;
  // The last state may exist only while this option is on, is not zero, or has this choice.
  const char* only_with = nullptr;
  const char* only_choice = nullptr;
  // The last moment of a rule that goes by rows has one value for a row while this is "per_row".
  const char* per_row_with = nullptr;
};

// What a rule's constructor is told besides its options. The first step is 1.
struct Now {
  double lr;
  double step;
};

// A rule that is not element-wise has two passes. The `apply` of the first writes a direction in
// place of the weight. Python transforms that, and the second gets it in place of the gradient.
enum class Pass { kOnly, kFirst, kSecond };

// A rule is a template on float or double that derives from this. It has
//   kName, kOptions and kStates;
//   a constructor from Now and the options, which runs once for each parameter and step; and
//   apply(g, p, states...), which steps one element, with and without an optional state.
// It may also replace any of these defaults.
struct Rule {
  using Formats = DenseFormats;
  static constexpr bool kByRows = false;
  // The option that clipping adds to the norm, in place of clip_grad_norm_'s 1e-6.
  static constexpr const char* kClipGuard = nullptr;
  // The switch under which `skips` can be true.
  static constexpr const char* kSkipsWith = nullptr;
  // A first pass names its second, which is in the list too and has the same options.
  static constexpr Pass kPass = Pass::kOnly;
  using SecondPass = void;
  // A group that turns this switch off follows the declaration `Otherwise`. That names the listed
  // rule whose `Kernels` it uses, and has options in the order of that rule's.
  static constexpr const char* kOnlyWith = nullptr;
  using Otherwise = void;

  // Whether an element with this gradient keeps its weight and its states.
  FO_INLINE bool skips(double /*g*/) const { return false; }
};

}  // namespace fused_optim
