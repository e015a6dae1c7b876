// The pairs of weight storage and state storage that rules are built for.
#pragma once

#include <type_traits>

#include "blocks.h"
#include "storage.h"

namespace fused_optim {

struct FormatId {
  StorageId weight;
  StorageId state;
  bool operator==(const FormatId&) const = default;
  bool draws_noise() const {
    return fused_optim::draws_noise(weight) || fused_optim::draws_noise(state);
  }
};

// A gradient is either `Real` or `NarrowGrad`. Traversals choose at run time, which halves the
// number of kernels.
template <class WeightStorage, class StateStorage, class NarrowGradStorage>
struct Format {
  using Weight = WeightStorage;
  using State = StateStorage;
  using NarrowGrad = NarrowGradStorage;
  using Real = std::conditional_t<State::kId == StorageId::kFloat64, double, float>;
  static constexpr bool kHasResidual = Weight::kId == StorageId::kMasterBFloat16;
  // Of a state that is as precise as the weight.
  using Copy = std::conditional_t<kHasResidual, Float32, Weight>;
  static constexpr bool kBlockwise = State::kId == StorageId::kInt8Blocks;
  static constexpr bool kHasExactStates = std::is_same_v<typename State::Bits, Real>;
  static constexpr bool kHasNarrowGrad = sizeof(typename NarrowGrad::Bits) < sizeof(Real);
};

template <class... Formats>
struct FormatList {
  template <class... More>
  using With = FormatList<Formats..., More...>;

  // Calls `visitor` with the format of that id. False if there is none.
  template <class Visitor>
  static bool visit(FormatId id, Visitor visitor) {
    return (
        (id == FormatId{Formats::Weight::kId, Formats::State::kId} && (visitor(Formats{}), true)) ||
        ...);
  }
};

// clang-format off
using ExactFormats = FormatList<
    Format<Float32,            Float32,            Float32>,
    Format<Float64,            Float64,            Float64>>;

// With what bfloat16 weights have by default, and with master weights.
using UsualFormats = ExactFormats::With<
    Format<StochasticBFloat16, StochasticBFloat16, BFloat16>,
    Format<MasterBFloat16,     Float32,            BFloat16>>;

using ClassFormats = UsualFormats::With<
    Format<Float16,            Float16,            Float16>,
    Format<Float16,            Float32,            Float16>,
    Format<StochasticFloat16,  Float32,            Float16>,
    Format<BFloat16,           BFloat16,           BFloat16>,
    Format<BFloat16,           Float32,            BFloat16>,
    Format<StochasticBFloat16, Float32,            BFloat16>,
    Format<Float32,            StochasticBFloat16, BFloat16>,
    Format<BFloat16,           StochasticBFloat16, BFloat16>,
    Format<MasterBFloat16,     StochasticBFloat16, BFloat16>,
    Format<Float32,            Int8Blocks,         Float32>,
    Format<BFloat16,           Int8Blocks,         BFloat16>,
    Format<StochasticBFloat16, Int8Blocks,         BFloat16>,
    Format<MasterBFloat16,     Int8Blocks,         BFloat16>>;
// clang-format on

// The caller of a function may keep float16 states, where a class makes float32 ones.
using FunctionFormats = ClassFormats::With<Format<StochasticFloat16, StochasticFloat16, Float16>>;

// These add a float32 copy of a 16-bit weight, beside 16-bit gradients and states.
using FormatsWithWideWeights =
    FunctionFormats::With<Format<Float32, Float16, Float16>, Format<Float32, BFloat16, BFloat16>,
                          Format<Float32, StochasticFloat16, Float16>>;

// The same pairs, for a stage that sees each through `Adapt`. Equal results share a kernel.
template <class List, template <class> class Adapt>
struct Adapted {
  template <class Visitor>
  static bool visit(FormatId id, Visitor visitor) {
    return List::visit(id, [&](auto format) { visitor(Adapt<decltype(format)>{}); });
  }
};

template <class Storage>
using AsRead = std::conditional_t<
    as_read(Storage::kId) == StorageId::kFloat16, Float16,
    std::conditional_t<as_read(Storage::kId) == StorageId::kBFloat16, BFloat16, Storage>>;

// A Measure stage rounds nothing.
template <class Of>
using OnlyRead =
    Format<AsRead<typename Of::Weight>, AsRead<typename Of::State>, typename Of::NarrowGrad>;

template <class Of>
using ExactFor = std::conditional_t<std::is_same_v<typename Of::Real, double>, Float64, Float32>;

template <class Of>
using WithoutStates = Format<AsRead<typename Of::Weight>, ExactFor<Of>, typename Of::NarrowGrad>;

template <class Of>
using OnlyGradient = Format<ExactFor<Of>, ExactFor<Of>, typename Of::NarrowGrad>;

// An External stage writes a bfloat16 direction in place of the weights.
template <class Of>
using ToDirection = Format<BFloat16, typename Of::State, typename Of::NarrowGrad>;

// The stage after it reads that in place of the gradient, and has no states.
template <class Of>
using FromDirection = Format<typename Of::Weight, ExactFor<Of>, BFloat16>;

}  // namespace fused_optim
