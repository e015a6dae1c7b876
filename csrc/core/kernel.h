// A kernel is one stage of a rule, with a number of moments, in one format. This finds the type of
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

template <class AnyRule>
constexpr int kAllMoments = count_states<AnyRule>([](const State& s) { return s.is_moment(); });
template <class AnyRule>
constexpr int kUsualMoments =
    count_states<AnyRule>([](const State& s) { return s.is_moment() && !s.when.option; });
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
  constexpr Extent kOfSums = AnyRule::kByRows ? kPerRow : kPerTensor;
  static_assert(AnyRule::kOptions.size() <= kMostOptions && kAllMoments<AnyRule> <= kMostMoments &&
                    kScalars<AnyRule> <= kMostScalars && kSumCount<AnyRule> <= kMostSums &&
                    kCopies<AnyRule> <= (AnyRule::kByRows ? 0 : 1),
                "too many options, states or sums; rule.h has the limits");
  static_assert(kAllMoments < AnyRule > -kUsualMoments<AnyRule> <= 1,
                "only the last moment may depend on an option");
  static_assert(std::ranges::all_of(states,
                                    [](const State& s) {
                                      return (s.extent == kPerTensor) ==
                                                 (s.kind == State::kScalar) &&
                                             (s.extent != kPerRow || AnyRule::kByRows);
                                    }),
                "kScalar goes with kPerTensor, and only a rule that goes by rows has kPerRow");
  static_assert(stages.size() <= 2 && stages.back().kind == Stage::kApply,
                "the last stage applies, and one may come before it");
  static_assert((kSumCount<AnyRule> > 0) == (kFirstStage<AnyRule> == Stage::kMeasure),
                "sums go with a Measure stage");
  static_assert(std::ranges::all_of(AnyRule::kSums, [](Sum s) { return s.extent == kOfSums; }),
                "a rule that goes by rows sums each row, and any other the whole tensor");
  return true;
}

template <template <class> class RuleFor, Stage::Kind Does, int Moments, class Format>
struct Kernel : Format {
  using Rule = RuleFor<typename Format::Real>;
  static constexpr Stage::Kind kStage = Does;
  static constexpr int kMoments = Moments;
  static constexpr int kSlots = Moments > 0 ? Moments : 1;  // C++ has no empty arrays
  static constexpr bool kReadsWeights = Does != Stage::kExternal;
  static constexpr bool kHasCopy = kCopies<Rule> > 0;
  static constexpr bool kHasRowMoment = Rule::kByRows && Moments < kAllMoments<Rule>;
  struct Kinds {
    static constexpr int count = Moments;
    static constexpr uint32_t squared = moment_kinds(Rule::kStates, Moments).squared;
    static constexpr uint32_t normalized = moment_kinds(Rule::kStates, Moments).normalized;
  };

  static_assert(check_declaration<Rule>());
  static_assert(!(Rule::kByRows && Format::kBlockwise), "a block would move hidden rows");
};

template <template <class> class RuleFor, Stage::Kind Does, class Formats, class Visitor>
void visit_stage(KernelId id, Visitor& visitor) {
  using Rule = RuleFor<float>;
  constexpr bool kHasMoments = Does == kFirstStage<Rule> || kFirstStage<Rule> != Stage::kExternal;
  const auto with_moments = [&]<int Moments>() {
    Formats::visit(id.format, [&]<class Format>(Format) {
      // Without moments, formats that differ only in their states would be the same kernel.
      if constexpr (Moments > 0 || Format::kHasExactStates) {
        if (id.moments == Moments) visitor(Kernel<RuleFor, Does, Moments, Format>{});
      }
    });
  };
  if (id.stage != Does) return;
  with_moments.template operator()<kHasMoments * kUsualMoments<Rule>>();
  with_moments.template operator()<kHasMoments * kAllMoments<Rule>>();
}

// Calls `visitor` with the kernel of that id, if its format is among `Formats`. Each stage sees a
// format in its own way, unless `AsItIs`. The row traversal measures its rows itself.
template <template <class> class RuleFor, class Formats, bool AsItIs = false, class Visitor>
void visit_kernel(KernelId id, Visitor visitor) {
  using Rule = RuleFor<float>;
  if constexpr (kFirstStage<Rule> == Stage::kExternal) {
    using First = std::conditional_t<AsItIs, Formats, Adapted<Formats, ToDirection>>;
    using Second = std::conditional_t<AsItIs, Formats, Adapted<Formats, FromDirection>>;
    visit_stage<RuleFor, Stage::kExternal, First>(id, visitor);
    visit_stage<RuleFor, Stage::kApply, Second>(id, visitor);
  } else {
    if constexpr (kFirstStage<Rule> == Stage::kMeasure && !Rule::kByRows) {
      visit_stage<RuleFor, Stage::kMeasure, Adapted<Formats, OnlyRead>>(id, visitor);
    }
    visit_stage<RuleFor, Stage::kApply, Formats>(id, visitor);
  }
}

}  // namespace fused_optim
