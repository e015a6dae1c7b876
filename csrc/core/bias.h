// Step counters and bias corrections.
#pragma once

#include "portable.h"

namespace fused_optim {

// From 2^24 on, adding one no longer changes a float32, and a frozen counter would repeat the same
// rounding noise for ever. It moves to the next float instead, and wraps before infinity.
FO_INLINE float next_step(float step) {
  if (step < 0x1p24f) return step + 1;
  return step < 0x1p127f ? float_of(bits_of(step) + 1) : 0x1p24f;
}

// 1 - beta^step, without the cancellation.
template <class Real>
FO_INLINE Real bias_correction(Real log_beta, Real step) {
  return -exp_minus_one(step * log_beta);
}

// An exponential moving average. 1 - beta is formed in double.
template <class Real>
struct Average {
  Real beta;
  Real rest;
  static FO_INLINE Average of(double beta) { return {Real(beta), Real(1 - beta)}; }
  FO_INLINE Real add(Real average, Real x) const { return beta * average + rest * x; }
  FO_INLINE Real add_square(Real average, Real x) const { return beta * average + rest * x * x; }
};

}  // namespace fused_optim
