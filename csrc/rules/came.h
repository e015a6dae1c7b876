// CAME (Luo et al., 2023).
//
//   v <- the factored average of g^2 + eps1, with the decay beta2
//   u = g / sqrt(v) / max(1, rms(g / sqrt(v)) / clip_threshold)
//   m <- beta1 * m + (1 - beta1) * u
//   s <- the factored average of (u - m)^2 + eps2, with the decay beta3; for a vector, 1
//   p <- p * (1 - lr * wd) - lr * m / sqrt(s)
#pragma once

#include "moments.h"
#include "rule.h"

namespace fused_optim {

template <class Real>
struct Came : Rule {
  static constexpr const char* kName = "came";
  static constexpr std::array kOptions{
      element("eps", 0, kNonNegative),     element("eps", 1, kNonNegative),
      number("clip_threshold", kLimit),    element("betas", 0, kFraction),
      element("betas", 1, kFraction),      element("betas", 2, kFraction),
      number("weight_decay", kNonNegative)};
  static constexpr std::array kStates{State{"exp_avg", kPerElement, State::kNormalized},
                                      State{"exp_avg_sq_row", kPerMatrixRow, State::kFactored},
                                      State{"exp_avg_sq_col", kPerMatrixColumn, State::kFactored},
                                      State{"exp_avg_sq", kPerVectorElement, State::kFactored},
                                      State{"exp_avg_res_row", kPerMatrixRow, State::kFactored},
                                      State{"exp_avg_res_col", kPerMatrixColumn, State::kFactored}};
  static constexpr std::array kStages{Stage{Stage::kFactorFirst, {}, Stage::kGradient},
                                      Stage{Stage::kMeasure, {}, Stage::kGradient},
                                      Stage{Stage::kFactorSecond}, Stage{Stage::kApply}};
  static constexpr std::array kSums{Sum{"updates", kPerTensor}};

  Factoring squares, instability;
  MovingAverage<Real> momentum;
  Real clip, lr, shrink;

  FO_INLINE Came(Now now, double eps1, double eps2, double clip_threshold, double beta1,
                 double beta2, double beta3, double weight_decay)
      : squares{beta2, eps1},
        instability{beta3, eps2},
        momentum(beta1),
        clip(share_within(clip_threshold, now.sums[0] / now.elements)),
        lr(now.lr),
        shrink(1 - now.lr * weight_decay) {}

  FO_INLINE Factoring factoring(int moment) const { return moment == 0 ? squares : instability; }

  FO_INLINE Real first_term(Real g) const { return g * g; }

  FO_INLINE void measure(Real* terms, Real g, Real, Real per_root) const {
    terms[0] = (g * per_root) * (g * per_root);
  }

  FO_INLINE Real second_term(Real g, Real, Real per_root, Real m) const {
    const Real u = update(g, per_root), surprise = u - momentum.add(m, u);
    return surprise * surprise;
  }

  FO_INLINE void apply(Real g, Real& p, Real per_root, Real confidence, Real& m) const {
    m = momentum.add(m, update(g, per_root));
    p = p * shrink - lr * (confidence * m);
  }

 private:
  FO_INLINE Real update(Real g, Real per_root) const { return clip * (g * per_root); }
};

}  // namespace fused_optim
