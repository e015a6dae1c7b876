// Adam (Kingma and Ba, 2015), AdamW (Loshchilov and Hutter, 2019) and AMSGrad (Reddi et al., 2018).
//
//   g <- g + wd * p, or with decoupled decay p <- p * (1 - lr * wd)
//   m <- beta1 * m + (1 - beta1) * g
//   v <- beta2 * v + (1 - beta2) * g^2            AMSGrad divides by the largest v so far
//   p <- p - lr / (1 - beta1^t) * m / (sqrt(v) / sqrt(1 - beta2^t) + eps)
#pragma once

#include "moments.h"
#include "rule.h"

namespace fused_optim {

template <class Real>
struct Adam : Rule {
  static constexpr const char* kName = "adam";
  static constexpr std::array kOptions{
      element("betas", 0, kFraction),   element("betas", 1, kFraction),
      number("eps", kNonNegative),      number("weight_decay", kNonNegative),
      on_off("decoupled_weight_decay"), on_off("skip_zero_grads")};
  static constexpr std::array kStates{State{"exp_avg", State::kSigned},
                                      State{"exp_avg_sq", State::kSquared},
                                      State{"max_exp_avg_sq", State::kSquared, "amsgrad"}};
  static constexpr const char* kSkipsWith = "skip_zero_grads";

  MovingAverage<Real> first, second;
  Real shrink, l2, step_size, root_scale, eps;
  Real skipped_grad;  // 0, or NaN, which equals no gradient

  FO_INLINE Adam(Now now, double beta1, double beta2, double eps, double weight_decay,
                 bool decoupled, bool skip_zero_grads)
      : first(beta1),
        second(beta2),
        shrink(decoupled ? 1 - now.lr * weight_decay : 1),
        l2(decoupled ? 0 : weight_decay),
        step_size(now.lr / bias_correction(log(beta1), now.step)),
        root_scale(1 / square_root(bias_correction(log(beta2), now.step))),
        eps(eps),
        skipped_grad(skip_zero_grads ? 0 : NAN) {}

  FO_INLINE void apply(Real g, Real& p, Real& m, Real& v) const {
    add_to_moments(g, p, m, v);
    descend(p, m, v);
  }

  FO_INLINE void apply(Real g, Real& p, Real& m, Real& v, Real& v_max) const {
    add_to_moments(g, p, m, v);
    v_max = v <= v_max ? v_max : v;  // a NaN wins, as in torch.maximum
    descend(p, m, v_max);
  }

  FO_INLINE bool skips(Real g) const { return g == skipped_grad; }

  FO_INLINE bool penalizes() const { return l2 != 0; }
  FO_INLINE Real with_penalty(Real g, Real p) const { return penalizes() ? g + l2 * p : g; }

 protected:
  FO_INLINE void add_to_moments(Real g, Real p, Real& m, Real& v) const {
    g = with_penalty(g, p);
    m = first.add(m, g);
    v = second.add_square(v, g);
  }

  FO_INLINE void descend(Real& p, Real m, Real v) const {
    p = p * shrink - step_size * (m / (square_root(v) * root_scale + eps));
  }
};

}  // namespace fused_optim
