// The rule of Adan (Xie et al., 2022).
#pragma once

#include "bias.h"
#include "job.h"

namespace fused_optim {

template <class Real>
struct AdanCoefficients {
  Average<Real> first, difference, second;
  Real first_size, difference_size, root_scale, eps, shrink_before, shrink_after;
  Real step;  // 0 where the caller gives the corrections

  static FO_INLINE AdanCoefficients of(const Settings& settings, double lr, double step) {
    const double beta1 = settings[kBeta1], beta2 = settings[kBeta2], beta3 = settings[kBeta3];
    const bool given = settings.has(kGivenCorrections);
    const double c1 = given ? settings[kCorrection1] : bias_correction(log(beta1), step);
    const double c2 = given ? settings[kCorrection2] : bias_correction(log(beta2), step);
    const double c3_root =
        given ? settings[kCorrection3Root] : square_root(bias_correction(log(beta3), step));
    const double decay = lr * settings[kWeightDecay];
    const bool no_prox = settings.has(kDecoupledDecay);
    return {Average<Real>::of(beta1),
            Average<Real>::of(beta2),
            Average<Real>::of(beta3),
            Real(lr / c1),
            Real(lr * beta2 / c2),
            Real(1 / c3_root),
            Real(settings[kEps]),
            Real(no_prox ? 1 - decay : 1),
            Real(no_prox ? 1 : 1 / (1 + decay)),
            Real(given ? 0 : step)};
  }

  static FO_INLINE double clip_guard(const Settings& settings) { return settings[kEps]; }
};

struct AdanRule {
  static constexpr int kStates = 4;
  static constexpr const char* kStateNames[] = {"exp_avgs", "exp_avg_sqs", "exp_avg_diffs",
                                                "neg_pre_grads"};
  static FO_INLINE constexpr bool is_square(int state) { return state == kSecondMoment; }

  template <class Real>
  using Coefficients = AdanCoefficients<Real>;

  template <class Real>
  static FO_INLINE bool skips(const Coefficients<Real>&, Real /*grad*/) {
    return false;
  }

  template <class Real>
  static FO_INLINE void apply(const Coefficients<Real>& c, Real g, Real& weight, Real* states) {
    const Real d = g + (c.step == 1 ? -g : states[3]);
    const Real m = states[0] = c.first.add(states[0], g);
    const Real n = states[1] = c.second.add_square(states[1], g + c.difference.beta * d);
    const Real diff = states[2] = c.difference.add(states[2], d);
    states[3] = -g;
    const Real update =
        (c.first_size * m + c.difference_size * diff) / (square_root(n) * c.root_scale + c.eps);
    weight = (weight * c.shrink_before - update) * c.shrink_after;
  }
};

}  // namespace fused_optim
