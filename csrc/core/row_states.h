// The states that have one value for a whole row. A pass before the update advances them.
#pragma once

#include "row_selection.h"
#include "update.h"

namespace fused_optim {

// The sum of the squared gradients in a row's columns `first`, `first + stride` and so on.
template <class K>
FO_INLINE double sum_row_squares(const Job& job, const PlanFor<K>& plan, int64_t candidate,
                                 int64_t row, int64_t first, int64_t stride) {
  using Real = typename K::Real;
  double sum = 0;
  for (int64_t column = first; column < job.width; column += stride) {
    const int64_t place = job.grad_strides.at(candidate, column);
    const Real grad =
        K::kHasNarrowGrad && job.narrow_grad
            ? K::NarrowGrad::load(job.array<typename K::NarrowGrad::Bits>(kGrad)[place])
            : job.array<Real>(kGrad)[place];
    Real weight = 0;
    if (plan.rule.penalizes()) {
      using Bits = typename K::Weight::Bits;
      Bits bits;  // weights may be misaligned on the CPU
      memcpy(&bits, job.array<Bits>(kWeight) + job.weight_strides.at(row, column), sizeof(bits));
      const int64_t state = job.state_strides.at(row, column);
      weight = load_weight<K>(bits, K::kHasResidual ? job.array<uint16_t>(kResidual)[state] : 0);
    }
    const Real penalized = plan.rule.with_penalty(grad * plan.grad_factor, weight);
    sum += penalized * penalized;
  }
  return sum;
}

// `squares` is the sum over the whole row, if the job has a second moment for each row.
template <class K>
FO_INLINE void advance_row(const Job& job, const PlanFor<K>& plan, int64_t row, double squares) {
  using Real = typename K::Real;
  if (float* steps = static_cast<float*>(job.arrays[kRowStep])) steps[row] = next_step(steps[row]);
  if constexpr (K::kHasRowSquares) {
    Real& average = job.array<Real>(kRowSquare)[row];
    average = plan.rule.second.add(average, Real(squares / double(job.width)));
  }
}

// A row's own states, as the update reads them.
template <class K>
struct RowStates {
  float step = 0;
  typename K::Real square = 0;

  static FO_INLINE RowStates of(const Job& job, int64_t row) {
    RowStates own;
    if (job.arrays[kRowStep]) own.step = job.array<float>(kRowStep)[row];
    if constexpr (K::kHasRowSquares) own.square = job.array<typename K::Real>(kRowSquare)[row];
    return own;
  }

  // The plan for the row's elements.
  FO_INLINE PlanFor<K> plan(const Job& job, PlanFor<K> shared) const {
    if (job.arrays[kRowStep]) shared.rule.correct_by(shared.rule.row_correction(step));
    if constexpr (K::kHasRowSquares) shared.rule.row_square = square;
    return shared;
  }
};

}  // namespace fused_optim
