// What a rule declares about itself. docs/architecture.md shows how to write one.
#pragma once

#include "formats/list.h"
#include "option.h"

namespace fused_optim {

// What there is one value for.
enum Extent { kPerElement, kPerRow, kPerTensor };

// A state's first value.
struct Start {
  constexpr Start(double value = 0, bool is_the_weight = false)
      : value(value), is_the_weight(is_the_weight) {}
  double value;
  bool is_the_weight;
};
constexpr Start kTheWeight{0, true};

// A tensor that the optimizer keeps for each parameter.
struct State {
  // The kind decides how it is stored. The first three are moments, which follow `state_dtype`.
  enum Kind {
    kSigned,      // grows with the gradient, as a momentum does
    kNormalized,  // signed, but already divided by the root of a squared state
    kSquared,     // never negative, and its root divides the update
    kWeightLike,  // another point in the weights' space, and as precise as they are
    kScalar,      // a float64 for the whole tensor, which the rule's constructor advances
    kCount,       // how often each row was stepped; the row traversal counts it
    kLowBits,     // of a master weight
    kAveraged,    // the weights' average
  };
  const char* key;
  Extent extent;
  Kind kind;
  Start start{};
  When when{};

  constexpr bool is_moment() const { return kind <= kSquared && extent == kPerElement; }
};

// A sum that a Measure stage takes. It is over the whole tensor or row, however that is sharded.
struct Sum {
  const char* key;
  Extent extent;
};

// A pass over a parameter's elements. The last one applies the update.
struct Stage {
  enum Kind : uint8_t {
    // measure(terms, g, p, states...) gives an element's term of each sum, and writes nothing else.
    kMeasure,
    // direct(g, d, states...) steps the states and gives a direction, which Python transforms.
    // `apply` then gets that in place of the gradient, and no states.
    kExternal,
    // apply(g, p, states...) steps one element.
    kApply,
  };
  Kind kind;
  When when{};
};

constexpr int kMostOptions = 12, kMostMoments = 4, kMostScalars = 4, kMostSums = 4;

// What a rule's constructor is told besides its options.
struct Now {
  double lr;
  double step;  // the first is 1
  // The kScalar states, in their order. What the constructor leaves there is kept, unless the step
  // is skipped.
  double* scalars;
  // The tensor's sums, in their order, and how many elements they are over. In the stage that
  // measures them they are still 0, of 1 element.
  const double* sums;
  double elements;
};

// A rule is a template on float or double that derives from this. It has
//   kName, kOptions and kStates;
//   a constructor from Now and the options, which runs once for each parameter and stage; and
//   a function for each stage. That takes the states that have a value for each element: one that
//   is kWeightLike first, and then the moments, of which the last may depend on an option.
// It may also replace any of these defaults.
struct Rule {
  static constexpr std::array kStages{Stage{Stage::kApply}};
  static constexpr std::array<Sum, 0> kSums{};
  using Formats = DenseFormats;
  // The CPU widens all other formats to float32 first, which is a little slower and costs no code.
  using FusedOnCpu = ExactFormats;
  static constexpr bool kByRows = false;
  // What clipping adds to the norm: this option, or else this number, as in clip_grad_norm_.
  static constexpr const char* kClipGuard = nullptr;
  static constexpr double kClipEps = 1e-6;
  // The switch under which `skips` can be true.
  static constexpr const char* kSkipsWith = nullptr;
  // A group that turns this switch off follows the declaration `Otherwise`. That has the kernels of
  // the listed rule named `kKernelsOf`, and options in the order of that rule's.
  static constexpr const char* kOnlyWith = nullptr;
  using Otherwise = void;
  static constexpr const char* kKernelsOf = nullptr;

  // Whether an element with this gradient keeps its weight and its states.
  FO_INLINE bool skips(double /*g*/) const { return false; }

  // Options that are seldom on may cost every element a few instructions. Where none of them is on,
  // a traversal says so to the compiler, by turning them off in a copy of the rule.
  static constexpr bool kHasRareOptions = false;
  FO_INLINE bool uses_rare_options() const { return false; }
  FO_INLINE void turn_off_rare_options() {}
};

}  // namespace fused_optim
