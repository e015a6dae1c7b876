// Adafactor (Shazeer and Stern, 2018), as transformers has it.
//
//   rate = (lr, or min(1 / sqrt(t), 0.01 or with warmup_init 1e-6 * t)) * (1, or max(eps2, rms(p)))
//   v    <- the factored average of g^2 + eps1, with a decay of 1 - t^decay_rate
//   u    = rate * g / sqrt(v) / max(1, rms(g / sqrt(v)) / clip_threshold)
//   m    <- beta1 * m + (1 - beta1) * u, or u itself without beta1
//   p    <- p * (1 - rate * wd) - m
#pragma once

#include "moments.h"
#include "rule.h"

namespace fused_optim {

template <class Real>
struct Adafactor : Rule {
  static constexpr const char* kName = "adafactor";
  static constexpr std::array kOptions{element("eps", 0, kNonNegative),
                                       element("eps", 1, kNonNegative),
                                       number("clip_threshold", kLimit),
                                       number("decay_rate", {-DBL_MAX, 0, "a finite number < 0"}),
                                       optional_number("beta1", kFraction),
                                       number("weight_decay", kNonNegative),
                                       on_off("scale_parameter"),
                                       on_off("relative_step"),
                                       on_off("warmup_init")};
  static constexpr std::array kStates{State{"exp_avg_sq_row", kPerMatrixRow, State::kFactored},
                                      State{"exp_avg_sq_col", kPerMatrixColumn, State::kFactored},
                                      State{"exp_avg_sq", kPerVectorElement, State::kFactored},
                                      State{"last_lr", kPerTensor, State::kScalar},
                                      State{"exp_avg", kPerElement, State::kSigned, 0, {"beta1"}}};
  static constexpr std::array kStages{Stage{Stage::kFactorFirst, {}, Stage::kGradient},
                                      Stage{Stage::kMeasure, {}, Stage::kWeights},
                                      Stage{Stage::kApply}};
  static constexpr std::array kSums{Sum{"updates", kPerTensor}, Sum{"weights", kPerTensor}};
  static constexpr bool kHasRareOptions = true;

  Factoring squares;
  MovingAverage<Real> momentum;
  Real step_size, shrink;
  bool measures_weights;

  FO_INLINE Adafactor(Now now, double eps1, double eps2, double clip_threshold, double decay_rate,
                      double beta1, double weight_decay, bool scale_parameter, bool relative_step,
                      bool warmup_init)
      : squares{1 - pow(now.step, decay_rate), eps1},
        momentum(beta1),
        measures_weights(scale_parameter) {
    const double relative = smaller(warmup_init ? 1e-6 * now.step : 1e-2, 1 / sqrt(now.step));
    const double scale = scale_parameter ? larger(eps2, sqrt(now.sums[1] / now.elements)) : 1;
    const double rate = now.scalars[0] = (relative_step ? relative : now.lr) * scale;
    step_size = rate * share_within(clip_threshold, now.sums[0] / now.elements);
    shrink = 1 - rate * weight_decay;
  }

  FO_INLINE Factoring factoring(int) const { return squares; }

  FO_INLINE Real first_term(Real g) const { return g * g; }

  FO_INLINE void measure(Real* terms, Real g, Real p, Real per_root) const {
    terms[0] = (g * per_root) * (g * per_root);
    terms[1] = choose<Real>(measures_weights, p * p, 0);
  }

  FO_INLINE void apply(Real g, Real& p, Real per_root) const {
    p = p * shrink - step_size * (g * per_root);
  }

  FO_INLINE void apply(Real g, Real& p, Real per_root, Real& m) const {
    m = momentum.add(m, step_size * (g * per_root));
    p = p * shrink - m;
  }

  // Without it, the Measure stage does not read the weights.
  FO_INLINE bool uses_rare_options() const { return measures_weights; }
  FO_INLINE void turn_off_rare_options() { measures_weights = false; }
};

}  // namespace fused_optim
