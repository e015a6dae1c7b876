// What a rule's slot gives the CPU's backend.
#pragma once

#include "core/plan.h"
#include "instruction_sets.h"
#include "tiles.h"

namespace fused_optim::cpu {

// A dense stage, on the elements from `first` up to `end`. A Measure stage adds to the doubles at
// `out`. One that factors writes its terms there, for at most kWidenedElements elements.
using SpanKernel = void (*)(const Job& job, const AnyPlan& plan, int64_t first, int64_t end,
                            void* out);
using TileKernel = void (*)(const Job& job, const AnyPlan& plan, int64_t tile);
// Steps at most kBlockSize elements from `first` on, which are those of `row` from `column` on.
using RowKernel = void (*)(const Job& job, const AnyPlan& plan, int64_t first, int64_t count,
                           int64_t row, int64_t column);

// A Measure stage adds up runs of this length in their order, and so has the same bits whether or
// not its arrays are widened.
constexpr int64_t kWidenedElements = 512;

// The order of the additions is written out, so every instruction set gives the same bits.
template <class Real>
FO_INLINE Real sum_in_lanes(const Real* terms, LoopIndex count) {
  constexpr LoopIndex kLanes = 16;
  const LoopIndex whole = count / kLanes * kLanes;
  Real sum = 0;
  if (whole > 0) {
    Real lanes[kLanes] = {};
    for (LoopIndex start = 0; start < whole; start += kLanes) {
      FO_INDEPENDENT
      for (LoopIndex lane = 0; lane < kLanes; ++lane) lanes[lane] += terms[start + lane];
    }
    for (const Real lane : lanes) sum += lane;
  }
  for (LoopIndex i = whole; i < count; ++i) sum += terms[i];
  return sum;
}

struct Kernels {
  void (*make_plan)(const Job&, const Settings&, const Controls&, AnyPlan&);
  // Whether `span` or `row_span` wants float32 arrays in place of the job's own.
  bool is_widened;
  SpanKernel span;
  // For a rule that goes by rows.
  TileKernel prepare_rows, rows;
  RowKernel row_span;
};

inline Kernels (*kernel_finders[kRuleSlots])(KernelId);

// These run a kernel that `is_widened` on part of a job.
void widened_span(const Job& job, const AnyPlan& plan, SpanKernel kernel, MomentKinds kinds,
                  int64_t first, int64_t end, void* out);
void widened_rows(const Job& job, const AnyPlan& plan, RowKernel kernel, MomentKinds kinds,
                  int64_t tile);

// Moves a tile's averages towards the weights that it now stores.
void average_tile(const Job& job, float rate, int64_t tile);

}  // namespace fused_optim::cpu
