// Everything that is decided once per parameter and step, on the parameter's device.
#pragma once

#include "bias.h"
#include "job.h"
#include "noise.h"

namespace fused_optim {

template <class Coefficients, class Real>
struct Plan {
  Coefficients coefficients;
  Real grad_factor;  // unscaling, clipping and maximize in one
  Real unscale;
  NoiseKey noise;
  bool skipped;
  bool writes_grad;
};

template <class Rule, class Real>
using PlanFor = Plan<typename Rule::template Coefficients<Real>, Real>;

FO_INLINE bool is_skipped(const Settings& settings, const Controls& controls) {
  return controls.found_inf.read() != 0 ||
         (settings.has(kSkipNonfinite) && !(controls.grad_norm.read() < INFINITY));
}

FO_INLINE double clip_factor(const Settings& settings, const Controls& controls, double guard) {
  if (settings[kMaxGradNorm] == 0) return 1;
  const double limit = settings[kMaxGradNorm], norm = controls.grad_norm.read() + guard;
  return norm <= limit ? 1 : limit / norm;  // a NaN norm spreads, as in clip_grad_norm_
}

// Also advances the job's step counter.
template <class Coefficients, class Real>
FO_INLINE void make_plan(const Job& job, const Settings& settings, const Controls& controls,
                         Plan<Coefficients, Real>& plan) {
  plan.skipped = is_skipped(settings, controls);
  if (plan.skipped) return;

  double step;
  if (settings.has(kGivenStep)) {
    step = settings[kStep];
  } else if (job.step_is_value) {
    step = bit_cast<double>(job.step);
  } else {
    float& counter = *reinterpret_cast<float*>(job.step);
    step = counter = next_step(counter);
  }

  plan.coefficients = Coefficients::of(settings, read_number(job.lr, job.lr_source), step);
  const double unscale = 1 / controls.grad_scale.read();
  const double clip = clip_factor(settings, controls, Coefficients::clip_guard(settings));
  plan.grad_factor = Real(unscale * clip * (settings.has(kMaximize) ? -1 : 1));
  plan.unscale = Real(unscale);
  plan.noise = noise_key(job.noise_stream, step);
  plan.writes_grad = controls.unscales;
}

}  // namespace fused_optim
