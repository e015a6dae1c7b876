// LAMB (You et al., 2020), as timm has it.
//
//   u = Adam's update at a rate of 1, plus wd * p
//   p <- p - lr * |p| / |u| * u
//
// The ratio of the norms is 1 if either is 0, and without decay unless always_adapt is on.
#pragma once

#include "adam_step.h"

namespace fused_optim {

template <class Real>
struct Lamb : Rule {
  static constexpr const char* kName = "lamb";
  static constexpr std::array kOptions{
      element("betas", 0, kFraction), element("betas", 1, kFraction),
      number("eps", kNonNegative),    number("weight_decay", kNonNegative),
      on_off("bias_correction"),      on_off("grad_averaging"),
      on_off("trust_clip"),           on_off("always_adapt")};
  static constexpr std::array kStates{State{"exp_avg", kPerElement, State::kSigned},
                                      State{"exp_avg_sq", kPerElement, State::kSquared}};
  static constexpr std::array kStages{Stage{Stage::kMeasure}, Stage{Stage::kApply}};
  static constexpr std::array kSums{Sum{"weights", kPerTensor}, Sum{"updates", kPerTensor}};
  static constexpr double kClipEps = 0;

  AdamStep<Real> adam;
  Real decay, rate;

  FO_INLINE Lamb(Now now, double beta1, double beta2, double eps, double weight_decay,
                 bool corrects, bool grad_averaging, bool trust_clip, bool always_adapt)
      : adam(now, beta1, beta2, eps, 0, true), decay(weight_decay) {
    adam.step_size = corrects ? 1 / bias_correction(log(beta1), now.step) : 1;
    adam.root_scale = corrects ? adam.root_scale : 1;
    adam.first.rest = grad_averaging ? adam.first.rest : 1;
    const double weights = now.sums[0], updates = now.sums[1];
    const bool adapts = (weight_decay != 0 || always_adapt) && weights > 0 && updates > 0;
    const double trust = adapts ? square_root(weights / updates) : 1;
    rate = now.lr * (trust_clip ? smaller(trust, 1.0) : trust);
  }

  FO_INLINE void measure(Real* terms, Real g, Real p, Real m, Real v) const {
    const Real u = update(g, p, m, v);
    terms[0] = p * p;
    terms[1] = u * u;
  }

  FO_INLINE void use(Arithmetic by) { adam.by = by; }

  FO_INLINE void apply(Real g, Real& p, Real& m, Real& v) const { p -= rate * update(g, p, m, v); }

 private:
  FO_INLINE Real update(Real g, Real p, Real& m, Real& v) const {
    adam.add_to_moments(g, m, v);
    return adam.update(m, v) + decay * p;
  }
};

}  // namespace fused_optim
