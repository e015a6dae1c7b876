// AdEMAMix (Pagliardini et al., 2024): AdamW with a second, slow momentum, as bitsandbytes has it.
//
//   slow <- beta3 * slow + (1 - beta3) * g
//   p    <- AdamW's step, with m / (1 - beta1^t) + alpha * slow in place of m / (1 - beta1^t)
//
// alpha rises evenly over t_alpha steps, and beta3's half-life from beta1's over t_beta3 steps.
#pragma once

#include "adam_step.h"

namespace fused_optim {

template <class Real>
struct AdEMAMix : Rule {
  static constexpr const char* kName = "ademamix";
  static constexpr std::array kOptions{element("betas", 0, kFraction),
                                       element("betas", 1, kFraction),
                                       element("betas", 2, kFraction),
                                       number("alpha", kNonNegative),
                                       optional_number("t_alpha", kNonNegative),
                                       optional_number("t_beta3", kNonNegative),
                                       number("eps", kNonNegative),
                                       number("weight_decay", kNonNegative)};
  static constexpr std::array kStates{State{"exp_avg", kPerElement, State::kSigned},
                                      State{"exp_avg_sq", kPerElement, State::kSquared},
                                      State{"exp_avg_slow", kPerElement, State::kSigned}};

  AdamStep<Real> adam;
  MovingAverage<Real> slow;
  Real slow_share;

  FO_INLINE AdEMAMix(Now now, double beta1, double beta2, double beta3, double alpha,
                     double t_alpha, double t_beta3, double eps, double weight_decay)
      : adam(now, beta1, beta2, eps, weight_decay, true),
        slow(now.step < t_beta3 ? on_the_way(beta1, beta3, now.step / t_beta3) : beta3),
        slow_share(alpha * (now.step < t_alpha ? now.step / t_alpha : 1) *
                   bias_correction(log(beta1), now.step)) {}

  FO_INLINE void use(Arithmetic by) { adam.by = by; }

  FO_INLINE void apply(Real g, Real& p, Real& m, Real& v, Real& m_slow) const {
    adam.add_to_moments(g, m, v);
    m_slow = slow.add(m_slow, g);
    adam.descend(p, m + slow_share * m_slow, v);
  }

 private:
  static FO_INLINE double on_the_way(double from, double to, double share) {
    return smaller(exp(1 / ((1 - share) / log(from) + share / log(to))), to);
  }
};

}  // namespace fused_optim
