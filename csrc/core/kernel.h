// A kernel is one stage of a rule, with some of its moments, in one format. This finds the type of
// a kernel from what the host knows at run time.
#pragma once

#include <algorithm>
#include <string_view>
#include <utility>

#include "catalog.h"

namespace fused_optim {

template <class AnyRule, class Condition>
constexpr int count_states(Condition condition) {
  return int(std::ranges::count_if(AnyRule::kStates, condition));
}

enum class Moments { kRequired, kUsual, kAll };

// A bit for each of those moments.
template <class AnyRule>
constexpr uint32_t moment_bits(Moments which) {
  uint32_t bits = 0, next = 1;
  for (const State& state : AnyRule::kStates) {
    if (!state.is_moment()) continue;
    const bool is_usual = which == Moments::kUsual && state.when.or_present;
    if (which == Moments::kAll || is_usual || !state.when.option) bits |= next;
    next <<= 1;
  }
  return bits;
}

// How many factored moments have advanced before a stage.
template <class AnyRule>
constexpr int count_factored(Stage::Kind before) {
  return int(std::ranges::count_if(
      AnyRule::kStages, [&](Stage s) { return is_factoring(s.kind) && s.kind < before; }));
}

template <class AnyRule>
constexpr Stage::Reads reads_in(Stage::Kind stage) {
  return std::ranges::find(AnyRule::kStages, stage, &Stage::kind)->reads;
}

template <class AnyRule>
constexpr int kAllMoments = std::popcount(moment_bits<AnyRule>(Moments::kAll));
template <class AnyRule>
constexpr int kFactoredMoments = count_factored<AnyRule>(Stage::kApply);
template <class AnyRule>
constexpr int kCopies = count_states<AnyRule>(
    [](const State& s) { return s.kind == State::kWeightLike && !s.when.option; });
template <class AnyRule>
constexpr int kScalars =
    count_states<AnyRule>([](const State& s) { return s.kind == State::kScalar; });
template <class AnyRule>
constexpr int kSumCount = int(AnyRule::kSums.size());
template <class AnyRule>
constexpr Stage::Kind kFirstStage = AnyRule::kStages[0].kind;

template <class AnyRule>
constexpr bool kTakesRows = AnyRule::kTraversal != Traversal::kDense;
template <class AnyRule>
constexpr bool kCountsRowSteps =
    count_states<AnyRule>([](const State& s) { return s.kind == State::kCount; });
// It takes the place of the rule's last moment.
template <class AnyRule>
constexpr bool kMayHaveRowMoment = count_states<AnyRule>(
    [](const State& s) { return s.extent == kPerRow && s.kind == State::kSquared; });

// Whether a sparse gradient goes with these moments.
template <class AnyRule>
constexpr bool suit_sparse_gradients(uint32_t moments) {
  for (const State& state : AnyRule::kStates) {
    if (!state.is_moment()) continue;
    for (const std::string_view key : AnyRule::kNotWithSparse) {
      if (moments & 1 && state.when.option && key == state.when.option) return false;
    }
    moments >>= 1;
  }
  return true;
}

// -1 for a null key.
template <class AnyRule>
constexpr int index_of_option(const char* key) {
  int index = key ? 0 : -1;
  while (key && std::string_view(AnyRule::kOptions[index].key) != key) ++index;
  return index;
}

// Says at compile time what a declaration has that the traversals cannot serve.
template <class AnyRule>
constexpr bool check_declaration() {
  constexpr auto& states = AnyRule::kStates;
  constexpr auto& stages = AnyRule::kStages;
  constexpr bool kIsForAll = count_states<AnyRule>([](State s) { return s.extent == kForAll; });
  constexpr Extent kOfScalars = kIsForAll ? kForAll : kPerTensor;
  constexpr Extent kOfSums = kTakesRows<AnyRule> ? kPerRow : kOfScalars;
  constexpr auto suits_its_extent = [](State s) {
    return (s.extent == kOfScalars) == (s.kind == State::kScalar) &&
           (s.extent >= kPerMatrixRow) == (s.kind == State::kFactored) &&
           (s.extent != kPerRow || kTakesRows<AnyRule>);
  };
  static_assert(AnyRule::kOptions.size() <= kMostOptions && kAllMoments<AnyRule> <= kMostMoments &&
                    kScalars<AnyRule> <= kMostScalars && kSumCount<AnyRule> <= kMostSums &&
                    kCopies<AnyRule> <= (kTakesRows<AnyRule> ? 0 : 1),
                "too many options, states or sums; rule.h has the limits");
  static_assert(std::ranges::all_of(states, suits_its_extent),
                "scalars are all kPerTensor or all kForAll, the extents of matrices go with "
                "kFactored, and only a rule that goes by rows has kPerRow");
  static_assert(
      std::ranges::is_sorted(stages, {}, &Stage::kind) && stages.back().kind == Stage::kApply,
      "stages come in the order of their kinds, and the last one applies");
  static_assert(kFactoredMoments<AnyRule> ==
                    count_states<AnyRule>([](State s) { return s.extent == kPerMatrixRow; }),
                "each factored moment has a stage");
  static_assert(
      (kSumCount<AnyRule> > 0) == std::ranges::count(stages, Stage::kMeasure, &Stage::kind),
      "sums go with a Measure stage");
  static_assert(std::ranges::all_of(AnyRule::kSums, [](Sum s) { return s.extent == kOfSums; }),
                "sums are over rows in a rule that goes by rows, over all in one with scalars for "
                "all, and otherwise over the tensor");
  return true;
}

template <template <class> class RuleFor, Stage::Kind Does, uint32_t Used, class Format>
struct Kernel : Format {
  using Rule = RuleFor<typename Format::Real>;
  static constexpr Stage::Kind kStage = Does;
  static constexpr Stage::Reads kReads = reads_in<Rule>(Does);
  static constexpr uint32_t kUsed = Used;
  static constexpr int kMoments = std::popcount(Used);
  static constexpr int kPlaces = std::bit_width(Used);        // among the rule's arguments
  static constexpr int kSlots = kMoments > 0 ? kMoments : 1;  // C++ has no empty arrays
  static constexpr int kFactors = count_factored<Rule>(Does);
  static constexpr bool kReadsWeights = Does != Stage::kExternal && kReads != Stage::kGradient;
  static constexpr bool kHasCopy = kCopies<Rule> > 0 && kReads == Stage::kEverything;
  static constexpr bool kHasUsualMoments = Used == moment_bits<Rule>(Moments::kUsual);
  static constexpr bool kHasRowMoment = kMayHaveRowMoment<Rule> && kPlaces < kAllMoments<Rule>;
  static constexpr bool kGoesDensely = Rule::kTraversal != Traversal::kRows && !kHasRowMoment;
  // The 8-bit blocks of a rule that also goes densely cross its rows.
  static constexpr bool kGoesByRows = kTakesRows<Rule> && suit_sparse_gradients<Rule>(Used) &&
                                      !(kGoesDensely && Format::kBlockwise);
  // The usual case of the row traversal, which is worth faster forms of it.
  static constexpr bool kTakesPlainMasks =
      Rule::kTraversal == Traversal::kRows && kMoments == kAllMoments<Rule> && !Format::kBlockwise;
  struct Kinds {
    static constexpr int count = kMoments;
    static constexpr uint32_t squared = moment_kinds(Rule::kStates, Used).squared;
    static constexpr uint32_t normalized = moment_kinds(Rule::kStates, Used).normalized;
  };

  static_assert(check_declaration<Rule>());
};

template <template <class> class RuleFor, Stage::Kind Does, class Formats, class Visitor>
void visit_stage(KernelId id, Visitor& visitor) {
  using Rule = RuleFor<float>;
  constexpr bool kFollowsPython = Does == Stage::kApply && kFirstStage<Rule> == Stage::kExternal;
  constexpr bool kHasMoments = !kFollowsPython && reads_in<Rule>(Does) == Stage::kEverything;
  constexpr uint32_t kRequired = kHasMoments * moment_bits<Rule>(Moments::kRequired);
  const auto with_moments = [&]<uint32_t Used>() {
    if constexpr ((Used & kRequired) == kRequired) {
      Formats::visit(id.format, [&]<class Format>(Format) {
        // Without moments, formats that differ only in their states would be the same kernel.
        if constexpr (Used != 0 || Format::kHasExactStates) {
          if (id.moments == Used) visitor(Kernel<RuleFor, Does, Used, Format>{});
        }
      });
    }
  };
  if (id.stage != Does) return;
  [&]<uint32_t... Used>(std::integer_sequence<uint32_t, Used...>) {
    (with_moments.template operator()<Used>(), ...);
  }(std::make_integer_sequence<uint32_t, kHasMoments * moment_bits<Rule>(Moments::kAll) + 1>());
}

// How a stage sees the formats.
template <class AnyRule, Stage::Kind Does, class Formats>
constexpr auto formats_in() {
  constexpr Stage::Reads kReads = reads_in<AnyRule>(Does);
  if constexpr (Does == Stage::kExternal) {
    return Adapted<Formats, ToDirection>{};
  } else if constexpr (kFirstStage<AnyRule> == Stage::kExternal) {
    return Adapted<Formats, FromDirection>{};
  } else if constexpr (Does == Stage::kApply) {
    return Formats{};
  } else if constexpr (kReads == Stage::kEverything) {
    return Adapted<Formats, OnlyRead>{};
  } else if constexpr (kReads == Stage::kWeights) {
    return Adapted<Formats, WithoutStates>{};
  } else {
    return Adapted<Formats, OnlyGradient>{};
  }
}

// Calls `visitor` with the kernel of that id, if its format is among `Formats`. Each stage sees a
// format in its own way, unless `AsItIs`. The row traversal measures its rows itself.
template <template <class> class RuleFor, class Formats, bool AsItIs = false, size_t Index = 0,
          class Visitor>
void visit_kernel(KernelId id, Visitor visitor) {
  using Rule = RuleFor<float>;
  constexpr Stage::Kind kDoes = Rule::kStages[Index].kind;
  if constexpr (kDoes == Stage::kApply || !kTakesRows<Rule>) {
    using Own = std::conditional_t<AsItIs, Formats, decltype(formats_in<Rule, kDoes, Formats>())>;
    visit_stage<RuleFor, kDoes, Own>(id, visitor);
  }
  if constexpr (kDoes != Stage::kApply) {
    visit_kernel<RuleFor, Formats, AsItIs, Index + 1>(id, visitor);
  }
}

}  // namespace fused_optim
