// Moving averages and their bias correction, which most rules are made of.
#pragma once

#include "core/portable.h"

namespace fused_optim {

// x <- beta * x + (1 - beta) * new, with 1 - beta formed in double.
template <class Real>
struct MovingAverage {
  Real beta;
  Real rest;
  explicit FO_INLINE MovingAverage(double beta) : beta(beta), rest(1 - beta) {}
  FO_INLINE Real add(Real average, Real x) const { return beta * average + rest * x; }
  FO_INLINE Real add_square(Real average, Real x) const { return beta * average + rest * x * x; }
};

// 1 - beta^step, without the cancellation.
template <class Real>
FO_INLINE Real bias_correction(Real log_beta, Real step) {
  return -exp_minus_one(step * log_beta);
}

}  // namespace fused_optim
