// Adan (Xie et al., 2022), with ck = 1 - betak^t.
//
//   d    = g - the previous g, and 0 at the first step
//   m    <- beta1 * m + (1 - beta1) * g
//   diff <- beta2 * diff + (1 - beta2) * d
//   n    <- beta3 * n + (1 - beta3) * (g + beta2 * d)^2
//   u    = lr * (m / c1 + beta2 * diff / c2) / (sqrt(n) / sqrt(c3) + eps)
//   p    <- (p - u) / (1 + lr * wd), or with no_prox p * (1 - lr * wd) - u
//
// Caution acts on the m in u, as in timm.
#pragma once

#include "caution.h"
#include "moments.h"

namespace fused_optim {

template <class Real>
struct Adan : Cautious<Real> {
  static constexpr const char* kName = "adan";
  // The callers of compat's functions give the corrections, and set the previous g themselves.
  static constexpr std::array kOptions{element("betas", 0, kFraction),
                                       element("betas", 1, kFraction),
                                       element("betas", 2, kFraction),
                                       number("eps", kNonNegative),
                                       number("weight_decay", kNonNegative),
                                       on_off("no_prox"),
                                       on_off("caution"),
                                       optional_number("bias_correction1", kPositive),
                                       optional_number("bias_correction2", kPositive),
                                       optional_number("bias_correction3_sqrt", kPositive)};
  static constexpr std::array kStates{State{"exp_avg", kPerElement, State::kSigned},
                                      State{"exp_avg_sq", kPerElement, State::kSquared},
                                      State{"exp_avg_diff", kPerElement, State::kSigned},
                                      State{"neg_pre_grad", kPerElement, State::kSigned}};
  static constexpr const char* kClipGuard = "eps";
  using Formats = FormatsWithWideWeights;
  using FusedOnCpu = UsualFormats;

  MovingAverage<Real> first, difference, second;
  Real first_size, difference_size, root_scale, eps, shrink_before, shrink_after;
  Real step;  // 0 if the corrections are given

  FO_INLINE Adan(Now now, double beta1, double beta2, double beta3, double eps, double weight_decay,
                 bool no_prox, bool caution, double c1, double c2, double c3_root)
      : Cautious<Real>(now, caution),
        first(beta1),
        difference(beta2),
        second(beta3),
        first_size(now.lr / (c1 ? c1 : bias_correction(log(beta1), now.step))),
        difference_size(now.lr * beta2 / (c2 ? c2 : bias_correction(log(beta2), now.step))),
        root_scale(1 / (c3_root ? c3_root : square_root(bias_correction(log(beta3), now.step)))),
        eps(eps),
        shrink_before(no_prox ? 1 - now.lr * weight_decay : 1),
        shrink_after(no_prox ? 1 : 1 / (1 + now.lr * weight_decay)),
        step(c1 ? 0 : now.step) {}

  FO_INLINE void measure(Real* terms, Real g, Real, Real m, Real, Real, Real) const {
    terms[0] = this->is_kept(first.add(m, g), g);
  }

  FO_INLINE void apply(Real g, Real& p, Real& m, Real& n, Real& diff, Real& neg_pre_grad) const {
    const Real d = g + (step == 1 ? -g : neg_pre_grad);
    m = first.add(m, g);
    diff = difference.add(diff, d);
    n = second.add_square(n, g + difference.beta * d);
    neg_pre_grad = -g;
    const Real u = (first_size * this->cautiously(m, g) + difference_size * diff) /
                   (square_root(n) * root_scale + eps);
    p = (p * shrink_before - u) * shrink_after;
  }
};

}  // namespace fused_optim
