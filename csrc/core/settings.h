// A group's hyperparameters, as a backend gets them.
#pragma once

#include "catalog.h"

namespace fused_optim {

// A number is either given, or read from memory on the kernel's device at the time of the step.
enum class Source : uint8_t { kValue, kFloatPointer, kDoublePointer };

struct Number {
  uint64_t word;
  Source source;

  static Number of(double value) { return {bit_cast<uint64_t>(value), Source::kValue}; }

  FO_INLINE double read() const {
    if (source == Source::kFloatPointer) return *reinterpret_cast<const float*>(word);
    if (source == Source::kDoublePointer) return *reinterpret_cast<const double*>(word);
    return bit_cast<double>(word);
  }
};

// The options that every rule has. A rule's own come after them.
constexpr std::array kSharedOptions{
    number("lr", kFinite),  // a scheduler's rounding can take it below zero
    on_off("maximize"),
    optional_number("max_grad_norm", {0, NAN, "a number >= 0"}),
    on_off("skip_nonfinite"),
    optional_number("ema_decay", {0, 1 + DBL_EPSILON, "a number in [0, 1]"}),
    on_off("ema_warmup", true),
    choice("rounding", {"stochastic", "nearest"}),
    on_off("master_weights"),
    choice("state_dtype", {"None", "float32", "bfloat16", "int8"})};
enum SharedOption {
  kLr,
  kMaximize,
  kMaxGradNorm,
  kSkipNonfinite,
  kEmaDecay,
  kEmaWarmup,
  kRounding,
  kMasterWeights,
  kStateDtype,
  kFirstOwnOption
};
static_assert(kSharedOptions.size() == kFirstOwnOption);

// The states that every rule has. A residual exists only beside a bfloat16 weight.
inline constexpr std::array kSharedStates{
    State{"residual", kPerElement, State::kLowBits, 0, {"master_weights"}},
    State{"ema", kPerElement, State::kAveraged, kTheWeight, {"ema_decay"}}};

enum class Rounding { kStochastic, kNearest };
enum class StateDtype { kAsTheyCome, kFloat32, kBFloat16, kInt8 };

constexpr int kMostSettings = kFirstOwnOption + kMostOptions;

struct Settings {
  uint64_t words[kMostSettings];
  Source sources[kMostSettings];

  FO_INLINE double operator[](int index) const {
    return Number{words[index], sources[index]}.read();
  }
  void set(int index, Number number) {
    words[index] = number.word;
    sources[index] = number.source;
  }
};

// The numbers that hold for a whole step.
struct Controls {
  Number grad_scale;
  Number found_inf;
  Number grad_norm;
  bool unscales;
};

}  // namespace fused_optim
