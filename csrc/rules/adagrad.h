// Adagrad (Duchi et al., 2011), as torch has it.
//
//   g <- g + wd * p
//   s <- s + g^2, from initial_accumulator_value on
//   p <- p - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)
#pragma once

#include "moments.h"
#include "rule.h"

namespace fused_optim {

template <class Real>
struct Adagrad : Rule {
  static constexpr const char* kName = "adagrad";
  static constexpr std::array kOptions{
      number("lr_decay", kNonNegative), number("weight_decay", kNonNegative),
      number("initial_accumulator_value", kNonNegative), number("eps", kNonNegative)};
  static constexpr std::array kStates{State{"sum", kPerElement, State::kSquared}};

  Real rate, l2, least, eps;

  FO_INLINE Adagrad(Now now, double lr_decay, double weight_decay, double initial, double eps)
      : rate(now.lr / (1 + (now.step - 1) * lr_decay)),
        l2(weight_decay),
        least(initial),
        eps(eps) {}

  FO_INLINE void apply(Real g, Real& p, Real& sum) const {
    g = choose(l2 != 0, g + l2 * p, g);
    sum = larger(least, sum) + g * g;  // a sum only grows, so one that is less is new
    p -= rate * (g / (square_root(sum) + eps));
  }
};

}  // namespace fused_optim
