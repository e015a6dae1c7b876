// What a rule declares about itself. docs/architecture.md shows how to write one.
#pragma once

#include "formats/list.h"
#include "option.h"

namespace fused_optim {

// What there is one value for.
enum Extent {
  kPerElement,
  kPerRow,  // along the first dimension
  kPerTensor,
  kPerLongSide,  // of each of Muon's matrices; Python advances it between the stages
  kForAll,       // parameters; such a state is kept in the groups
  // Of the matrices that the last two dimensions make up. A vector has the third in their place.
  kPerMatrixRow,
  kPerMatrixColumn,
  kPerVectorElement,
};

// A state's first value.
struct Start {
  constexpr Start(double value = 0, bool is_the_weight = false, const char* key = nullptr)
      : value(value), is_the_weight(is_the_weight), key(key) {}
  double value;
  bool is_the_weight;
  // A group's number under this key replaces the value. For the weight it is an n, and all but
  // every nth element are infinite.
  const char* key;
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
    kScalar,      // a float64, which the rule's constructor advances
    kCount,       // how often each row was stepped; the row traversal counts it
    kLowBits,     // of a master weight
    kAveraged,    // the weights' average
    kFactored,    // a part of a factored moment, which core/factors.h advances
  };
  const char* key;
  Extent extent;
  Kind kind;
  Start start{};
  When when{};

  constexpr bool is_moment() const { return kind <= kSquared && extent == kPerElement; }
};

// A sum that a Measure stage takes. It is over its whole extent, however that is sharded.
struct Sum {
  const char* key;
  Extent extent;
};

// A pass over a parameter's elements. The last one applies the update.
struct Stage {
  enum Kind : uint8_t {
    // first_term(g) is what the first factored moment averages, as factoring(0) says. The stages
    // after it get 1 / sqrt(that moment) before their moments.
    kFactorFirst,
    // measure(terms, g, p, states...) gives an element's term of each sum, and writes nothing else.
    kMeasure,
    // second_term(g, p, states...) and factoring(1) do the same for a second factored moment.
    kFactorSecond,
    // direct(g, d, states...) steps the states and gives a direction, which Python transforms.
    // `apply` then gets that in place of the gradient, and no states.
    kExternal,
    // apply(g, p, states...) steps one element.
    kApply,
  };
  // What a stage that only sums reads. With kWeights it gets no moments. With kGradient it gets
  // none either, and its weight is 0.
  enum Reads : uint8_t { kEverything, kWeights, kGradient };
  Kind kind;
  When when{};
  Reads reads = kEverything;
};

FO_INLINE constexpr bool only_sums(Stage::Kind stage) { return stage < Stage::kExternal; }
FO_INLINE constexpr bool is_factoring(Stage::Kind stage) {
  return stage == Stage::kFactorFirst || stage == Stage::kFactorSecond;
}
FO_INLINE constexpr int factored_moment_of(Stage::Kind stage) {
  return stage == Stage::kFactorSecond;
}

// How a factored moment advances: moment <- decay * moment + (1 - decay) * (the terms' mean + eps).
struct Factoring {
  double decay, eps;
};

// Which elements a step visits.
enum class Traversal {
  kDense,
  kDenseOrRows,  // by rows for a sparse gradient, or with a state for each row
  kRows,
};

// Takes the place of a moment whose option is off, if a later one is in use.
struct Absent {};
template <class Moment>
constexpr bool kIsPresent = !std::is_same_v<std::remove_cvref_t<Moment>, Absent>;

constexpr int kMostFactored = 2;
constexpr int kMostOptions = 12, kMostMoments = 4, kMostScalars = 4, kMostSums = 4;

// What a rule's constructor is told besides its options.
struct Now {
  double lr;
  double step;  // the first is 1
  // The kScalar states, in their order. What the constructor leaves there is kept, unless the step
  // is skipped.
  double* scalars;
  // The tensor's sums, in their order, and how many elements they are over. Until they have
  // been measured they are still 0, of 1 element.
  const double* sums;
  double elements;
  double resolution;  // of a stored moment, as a share of its value
};

// A rule is a template on float or double that derives from this. It has
//   kName, kOptions and kStates;
//   a constructor from Now and the options, which runs once for each parameter and stage; and
//   a function for each stage. That takes the states that have a value for each element: one that
//   is kWeightLike first, then the factored moments, and then the moments that are in use.
// It may also replace any of these defaults.
struct Rule {
  static constexpr std::array kStages{Stage{Stage::kApply}};
  static constexpr std::array<Sum, 0> kSums{};
  using Formats = ClassFormats;
  // The CPU widens all other formats to float32 first, which costs no code, and in the
  // cache takes up to twice as long.
  using FusedOnCpu = ExactFormats;
  static constexpr Traversal kTraversal = Traversal::kDense;
  // The options that would move the rows that a sparse gradient lacks.
  static constexpr std::array<const char*, 0> kNotWithSparse{};
  // Whether it has `scale_lr(factor)`, for a group's `lr_scale`.
  static constexpr bool kScalesLr = false;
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

  // A GPU's traversal says which arithmetic will do. It is loose for 8-bit moments, whose rounding
  // is far coarser, and whose steps arithmetic bounds.
  FO_INLINE void use(Arithmetic) {}

  // Options that are seldom on may cost every element a few instructions. Where none of them is on,
  // a traversal says so to the compiler, by turning them off in a copy of the rule.
  static constexpr bool kHasRareOptions = false;
  FO_INLINE bool uses_rare_options() const { return false; }
  FO_INLINE void turn_off_rare_options() {}
};

}  // namespace fused_optim
