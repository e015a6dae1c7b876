// The arithmetic of Adam (Kingma and Ba, 2015), which the rules that build on it share.
//
//   g <- g + wd * p, or with decoupled decay p <- p * (1 - lr * wd)
//   m <- beta1 * m + (1 - beta1) * g
//   v <- beta2 * v + (1 - beta2) * g^2
//   p <- p - lr / (1 - beta1^t) * m / (sqrt(v) / sqrt(1 - beta2^t) + eps)
#pragma once

#include "moments.h"
#include "rule.h"

namespace fused_optim {

// With beta1 = 0, m is the gradient.
constexpr When kNeedsFirstMoment{"betas", nullptr, true};

template <class Real>
struct AdamStep {
  MovingAverage<Real> first, second;
  Real decay, shrink, l2, step_size, root_scale, eps;
  Arithmetic by;

  FO_INLINE AdamStep(Now now, double beta1, double beta2, double eps, double weight_decay,
                     bool decoupled)
      : first(beta1),
        second(beta2),
        decay(decoupled ? now.lr * weight_decay : 0),
        shrink(decoupled ? 1 - now.lr * weight_decay : 1),
        l2(decoupled ? 0 : weight_decay),
        step_size(now.lr / bias_correction(log(beta1), now.step)),
        root_scale(1 / square_root(bias_correction(log(beta2), now.step))),
        eps(eps) {}

  FO_INLINE Real with_penalty(Real g, Real p) const {
    return l2 != 0 ? by.multiply_add(l2, p, g) : g;
  }

  FO_INLINE Real advance_first(Real g, Real& m) const { return m = first.add(m, g, by); }
  FO_INLINE Real advance_first(Real g, Absent) const { return g; }

  FO_INLINE void advance_second(Real g, Real& v) const { v = second.add_square(v, g, by); }

  FO_INLINE void add_to_moments(Real g, Real& m, Real& v) const {
    advance_first(g, m);
    advance_second(g, v);
  }

  FO_INLINE Real update(Real m, Real v) const {
    return step_size * by.quotient(m, by.multiply_add(by.root(v), root_scale, eps));
  }

  FO_INLINE void descend(Real& p, Real m, Real v) const { p = p * shrink - update(m, v); }

  // A factor of 1 changes no bit.
  FO_INLINE void scale_lr(Real factor) {
    step_size *= factor;
    shrink = choose<Real>(factor == 0, 1, shrink + (1 - factor) * decay);
  }
};

}  // namespace fused_optim
