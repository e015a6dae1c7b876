// The rule of Adam, AdamW, AMSGrad and selective Adam.
#pragma once

#include "bias.h"
#include "job.h"

namespace fused_optim {

template <class Real>
struct AdamCoefficients {
  Average<Real> first, second;
  Real shrink, l2, step_size, root_scale, eps;
  Real skipped_grad;  // 0, or NaN, which equals no gradient
  Real log_beta1, log_beta2;

  static FO_INLINE AdamCoefficients of(const Settings& settings, double lr, double step) {
    const double beta1 = settings[kBeta1], beta2 = settings[kBeta2];
    const double log_beta1 = log(beta1), log_beta2 = log(beta2);
    const double decay = settings[kWeightDecay];
    const bool decoupled = settings.has(kDecoupledDecay);

    double step_size = lr, root_scale = 1;
    if (!settings.has(kSelective)) {
      step_size /= bias_correction(log_beta1, step);
      root_scale /= square_root(bias_correction(log_beta2, step));
    } else if (!settings.has(kNoBiasCorrection) && !settings.has(kPerRowSteps)) {
      step_size *= selective_correction(log_beta1, log_beta2, step);
    }
    return {Average<Real>::of(beta1),
            Average<Real>::of(beta2),
            Real(decoupled ? 1 - lr * decay : 1),
            Real(decoupled ? 0 : decay),
            Real(step_size),
            Real(root_scale),
            Real(settings[kEps]),
            Real(settings.has(kSkipZeroGrads) ? 0 : NAN),
            Real(log_beta1),
            Real(log_beta2)};
  }

  static FO_INLINE double clip_guard(const Settings&) { return 1e-6; }

  // For a row that counts its own steps.
  FO_INLINE AdamCoefficients at_row_step(Real step) const {
    AdamCoefficients row = *this;
    row.step_size *= selective_correction(log_beta1, log_beta2, step);
    return row;
  }

  template <class T>
  static FO_INLINE T selective_correction(T log_beta1, T log_beta2, T step) {
    return square_root(bias_correction(log_beta2, step)) / bias_correction(log_beta1, step);
  }
};

template <bool Amsgrad>
struct AdamRule {
  static constexpr int kStates = Amsgrad ? 3 : 2;
  static constexpr const char* kStateNames[] = {"exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs"};
  static FO_INLINE constexpr bool is_square(int state) { return state > 0; }

  template <class Real>
  using Coefficients = AdamCoefficients<Real>;

  template <class Real>
  static FO_INLINE bool skips(const Coefficients<Real>& c, Real grad) {
    return grad == c.skipped_grad;
  }

  template <class Real>
  static FO_INLINE void apply(const Coefficients<Real>& c, Real grad, Real& weight, Real* states) {
    const Real g = c.l2 != 0 ? grad + c.l2 * weight : grad;
    const Real m = states[0] = c.first.add(states[0], g);
    Real v = states[1] = c.second.add_square(states[1], g);
    // Written so that a NaN wins, as in torch.maximum.
    if constexpr (Amsgrad) v = states[2] = v <= states[2] ? states[2] : v;
    weight = weight * c.shrink - c.step_size * (m / (square_root(v) * c.root_scale + c.eps));
  }
};

}  // namespace fused_optim
