// Compiles the CUDA kernels of the rule in slot FO_SLOT.
#pragma once

#include "rules/list.h"

#ifdef FO_RULE
#include "dense.cuh"
#include "lines.cuh"
#include "masked.cuh"
#include "measure.cuh"
#include "plans.cuh"

namespace fused_optim::cuda {
namespace {

template <template <class> class RuleFor>
Launches find_launches(KernelId id) {
  Launches found{};
  visit_kernel<RuleFor, typename RuleFor<float>::Formats>(id, [&]<class K>(K) {
    if (id.by_rows) {
      if constexpr (K::kGoesByRows) {
        found = {launch_plans<PlanFor<K>>, count_row_tiles, launch_rows<K>};
      }
    } else if constexpr (is_factoring(K::kStage)) {
      found = {launch_plans<PlanFor<K>>, count_line_blocks, launch_lines<K>};
      if (id.advances_factors) found = {found.plans, count_advancing_tiles, advance_lines};
    } else if constexpr (K::kStage == Stage::kMeasure) {
      found = {launch_plans<PlanFor<K>>, count_measuring_blocks<K>, launch_measure<K>};
    } else if constexpr (K::kGoesDensely) {
      found = {launch_plans<PlanFor<K>>, count_dense_blocks<K>, launch_dense<K>};
    }
  });
  return found;
}

const bool kIsListed = (launch_finders[FO_SLOT] = find_launches<FO_RULE>, true);

}  // namespace
}  // namespace fused_optim::cuda
#endif
