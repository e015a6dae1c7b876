// The pairs of weight storage and state storage that rules are built for.
#pragma once

#include <type_traits>

#include "blocks.h"
#include "storage.h"

namespace fused_optim {

struct FormatId {
  StorageId weight;
  StorageId state;
  bool operator==(FormatId other) const { return weight == other.weight && state == other.state; }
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
  static constexpr bool kBlockwise = State::kId == StorageId::kInt8Blocks;
  static constexpr bool kHasExactStates = std::is_same_v<typename State::Bits, Real>;
  static constexpr bool kHasNarrowGrad = sizeof(typename NarrowGrad::Bits) < sizeof(Real);
};

template <class... Formats>
struct FormatList {
  template <class... More>
  using With = FormatList<Formats..., More...>;

  // Calls `visitor` with the format of that id, if there is one.
  template <class Visitor>
  static void visit(FormatId id, Visitor visitor) {
    ((id == FormatId{Formats::Weight::kId, Formats::State::kId} ? visitor(Formats{}) : void()),
     ...);
  }
};

// clang-format off
using RowFormats = FormatList<
    Format<Float32,            Float32,            Float32>,
    Format<Float64,            Float64,            Float64>,
    Format<Float16,            Float16,            Float16>,
    Format<Float16,            Float32,            Float16>,
    Format<StochasticFloat16,  StochasticFloat16,  Float16>,
    Format<StochasticFloat16,  Float32,            Float16>,
    Format<BFloat16,           BFloat16,           BFloat16>,
    Format<BFloat16,           Float32,            BFloat16>,
    Format<StochasticBFloat16, StochasticBFloat16, BFloat16>,
    Format<StochasticBFloat16, Float32,            BFloat16>,
    Format<Float32,            StochasticBFloat16, BFloat16>,
    Format<BFloat16,           StochasticBFloat16, BFloat16>,
    Format<MasterBFloat16,     Float32,            BFloat16>,
    Format<MasterBFloat16,     StochasticBFloat16, BFloat16>>;

using DenseFormats = RowFormats::With<
    Format<Float32,            Int8Blocks,         Float32>,
    Format<BFloat16,           Int8Blocks,         BFloat16>,
    Format<StochasticBFloat16, Int8Blocks,         BFloat16>,
    Format<MasterBFloat16,     Int8Blocks,         BFloat16>>;
// clang-format on

// These add a float32 copy of a 16-bit weight, beside 16-bit gradients and states.
using FormatsWithWideWeights =
    DenseFormats::With<Format<Float32, Float16, Float16>, Format<Float32, BFloat16, BFloat16>,
                       Format<Float32, StochasticFloat16, Float16>>;

// The same pairs, for a pass that sees each through `Adapt`. Equal results share a kernel.
template <class List, template <class> class Adapt>
struct Adapted {
  template <class Visitor>
  static void visit(FormatId id, Visitor visitor) {
    List::visit(id, [&](auto format) { visitor(Adapt<decltype(format)>{}); });
  }
};

// A first pass writes a bfloat16 direction in place of the weights.
template <class Of>
using ToDirection = Format<BFloat16, typename Of::State, typename Of::NarrowGrad>;

// A second pass reads it in place of the gradient, and has no states.
template <class Of>
using FromDirection =
    Format<typename Of::Weight,
           std::conditional_t<std::is_same_v<typename Of::Real, double>, Float64, Float32>,
           BFloat16>;

}  // namespace fused_optim
