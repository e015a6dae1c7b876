// The Measure stage of a rule that goes by rows. It sums each visible row, and advances the states
// that have a value for each row, before the update reads them.
#pragma once

#include "row_selection.h"
#include "update.h"

namespace fused_optim {

// This stage is a small part of a step, so one kernel serves all formats.
template <class Real>
FO_INLINE Real load_any(const Job& job, int array, int64_t place, uint32_t residual = 0) {
  const StorageId storage = job.storage_of(array);
  const char* address = job.array<char>(array) + place * bytes_of(storage);
  if (bytes_of(storage) != 2) return load_unaligned<Real>(address);
  const uint32_t bits = load_unaligned<uint16_t>(address);
  if (storage == StorageId::kMasterBFloat16) return MasterBFloat16::load(bits, residual);
  return as_read(storage) == StorageId::kFloat16 ? Float16::load(bits) : BFloat16::load(bits);
}

// The sum over a row's columns `first`, `first + stride` and so on.
template <class Plan>
FO_INLINE double measure_row(const Job& job, const Plan& plan, int64_t candidate, int64_t row,
                             int64_t first, int64_t stride) {
  using Real = typename Plan::Real;
  double sum = 0, term;
  for (int64_t column = first; column < job.width; column += stride) {
    const Real grad = load_any<Real>(job, kGrad, job.grad_strides.at(candidate, column));
    Real weight = 0;
    if (plan.rule.measures_weights()) {
      const auto* residuals = static_cast<const uint16_t*>(job.arrays[kResidual]);
      const uint32_t residual = residuals ? residuals[job.state_strides.at(row, column)] : 0;
      weight = load_any<Real>(job, kWeight, job.weight_strides.at(row, column), residual);
    }
    plan.rule.measure(&term, grad * plan.grad_factor, weight);
    sum += term;
  }
  return sum;
}

// `sum` is over the whole row, if the job has a moment for each row.
template <class Plan>
FO_INLINE void advance_row(const Job& job, const Plan& plan, int64_t row, double sum) {
  using Real = typename Plan::Real;
  if (float* steps = static_cast<float*>(job.arrays[kRowStep])) steps[row] = next_step(steps[row]);
  if (Real* moments = static_cast<Real*>(job.arrays[kRowMoment])) {
    plan.rule.advance_row(moments[row], Real(sum / double(job.width)));
  }
}

// A row's own states, as the update reads them.
template <class K>
struct RowStates {
  float step = 0;
  typename K::Real moment = 0;

  static FO_INLINE RowStates of(const Job& job, int64_t row) {
    RowStates own;
    if (job.arrays[kRowStep]) own.step = job.array<float>(kRowStep)[row];
    if constexpr (K::kHasRowMoment) own.moment = job.array<typename K::Real>(kRowMoment)[row];
    return own;
  }

  // The plan for the row's elements.
  FO_INLINE PlanFor<K> plan(const Job& job, PlanFor<K> shared) const {
    if constexpr (kCountsRowSteps<typename K::Rule>) {
      if (job.arrays[kRowStep]) shared.rule.correct_by(shared.rule.row_correction(step));
    }
    if constexpr (K::kHasRowMoment) shared.rule.row_moment = moment;
    return shared;
  }
};

}  // namespace fused_optim
