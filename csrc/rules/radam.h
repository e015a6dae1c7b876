// RAdam (Liu et al., 2020), as torch has it.
//
//   rho = most - 2 * t * beta2^t / (1 - beta2^t),   most = 2 / (1 - beta2) - 1
//
// While rho <= 5, the step is Adam's without its denominator. Afterwards it is Adam's times
// sqrt((rho - 4) * (rho - 2) * most / ((most - 4) * (most - 2) * rho)), with eps added before v is
// corrected.
#pragma once

#include "adam_step.h"

namespace fused_optim {

template <class Real>
struct RAdam : Rule {
  static constexpr const char* kName = "radam";
  static constexpr std::array kOptions{
      element("betas", 0, kFraction), element("betas", 1, kFraction), number("eps", kNonNegative),
      number("weight_decay", kNonNegative), on_off("decoupled_weight_decay")};
  static constexpr std::array kStates{State{"exp_avg", kPerElement, State::kSigned},
                                      State{"exp_avg_sq", kPerElement, State::kSquared}};

  AdamStep<Real> adam;

  FO_INLINE RAdam(Now now, double beta1, double beta2, double eps, double weight_decay,
                  bool decoupled)
      : adam(now, beta1, beta2, eps, weight_decay, decoupled) {
    const double seen = bias_correction(log(beta2), now.step), most = 2 / (1 - beta2) - 1;
    const double rho = most - 2 * now.step * (1 - seen) / seen;
    const double ratio = (rho - 4) * (rho - 2) * most / ((most - 4) * (most - 2) * rho);
    const bool adapts = rho > 5;
    adam.step_size *= adapts ? sqrt(ratio * seen) : 1;
    adam.root_scale = adapts;
    adam.eps = adapts ? eps : 1;
  }

  FO_INLINE void use(Arithmetic by) { adam.by = by; }

  FO_INLINE void apply(Real g, Real& p, Real& m, Real& v) const {
    adam.add_to_moments(adam.with_penalty(g, p), m, v);
    adam.descend(p, m, v);
  }
};

}  // namespace fused_optim
