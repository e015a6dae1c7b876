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
  FO_INLINE Real add(Real average, Real x, Arithmetic by = {}) const {
    return by.multiply_add(beta, average, rest * x);
  }
  FO_INLINE Real add_square(Real average, Real x, Arithmetic by = {}) const {
    return by.multiply_add(beta, average, rest * x * x);
  }
};

// Decoupled decay. If it is cautious (Chen et al., 2025), it spares a weight that the update, which
// is to be subtracted, moves away from zero.
template <class Real>
FO_INLINE Real decayed(Real p, Real shrink, Real update, bool is_cautious) {
  return p * choose<Real>(is_cautious & (update * p < 0), 1, shrink);
}

// What brings a root mean square down to a limit.
FO_INLINE double share_within(double limit, double mean_square) {
  return 1 / larger(1.0, sqrt(mean_square) / limit);
}

// 1 - beta^step, without the cancellation.
template <class Real>
FO_INLINE Real bias_correction(Real log_beta, Real step) {
  return -exp_minus_one(step * log_beta);
}

}  // namespace fused_optim
