// Lists the rule in slot FO_SLOT, and compiles its CPU kernels.
#pragma once

#include "rules/list.h"

#ifdef FO_RULE
#include "dense.h"
#include "kernels.h"
#include "rows.h"

namespace fused_optim::cpu {
namespace {

template <class Plan>
void make_plan(const Job& job, const Settings& settings, const Controls& controls, AnyPlan& room) {
  static_assert(sizeof(Plan) <= sizeof(room));
  new (&room) Plan(Plan::make(job, settings, controls));
}

template <template <class> class RuleFor, class Set>
Kernels kernels_for(KernelId id) {
  Kernels found{};
  const auto take = [&]<class K>(K) {
    found.make_plan = make_plan<PlanFor<K>>;
    if constexpr (kMayHaveRowMoment<typename K::Rule>)
      found.prepare_rows = prepare_rows<PlanFor<K>>;
  };
  visit_kernel<RuleFor, typename RuleFor<float>::FusedOnCpu>(id, [&]<class K>(K kernel) {
    if constexpr (K::kGoesByRows) found.rows = compiled<Set, rows_tile<K>>;
    if constexpr (K::kGoesDensely && !only_sums(K::kStage)) {
      found.span = compiled<Set, dense_span<K, Set>>;
    } else if constexpr (K::kGoesDensely && sizeof(typename K::Weight::Bits) > 2) {
      found.span = compiled<Set, measure_span<K>>;
    }
    take(kernel);
  });
  if (found.span || found.rows) return found;

  found.is_widened = true;
  id.format = {StorageId::kFloat32, StorageId::kFloat32};
  visit_kernel<RuleFor, FormatList<Format<Float32, Float32, Float32>>, true>(
      id, [&]<class K>(K kernel) {
        if constexpr (K::kGoesByRows) found.row_span = compiled<Set, row_span<K>>;
        if constexpr (K::kGoesDensely && !only_sums(K::kStage)) {
          found.span = compiled<Set, dense_span<K, Set>>;
        } else if constexpr (K::kGoesDensely) {
          found.span = compiled<Set, measure_span<K>>;
        }
        take(kernel);
      });
  return found;
}

Kernels find_kernels(KernelId id) {
  return with_chosen_set([&]<class Set>(Set) { return kernels_for<FO_RULE, Set>(id); });
}

const bool kIsListed = (listed_rules[FO_SLOT] = info_of<FO_RULE<float>>(),
                        kernel_finders[FO_SLOT] = find_kernels, true);

}  // namespace
}  // namespace fused_optim::cpu
#endif
