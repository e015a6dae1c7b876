// Everything that is decided once per parameter and step, on the parameter's device.
#pragma once

#include "formats/noise.h"
#include "job.h"

namespace fused_optim {

// From 2^24 on, adding one no longer changes a float32, and a frozen counter would repeat the same
// rounding noise for ever. It moves to the next float instead, and wraps before infinity.
FO_INLINE float next_step(float step) {
  if (step < 0x1p24f) return step + 1;
  return step < 0x1p127f ? float_of(bits_of(step) + 1) : 0x1p24f;
}

FO_INLINE bool is_skipped(const Settings& settings, const Controls& controls) {
  return controls.found_inf.read() != 0 ||
         (settings[kSkipNonfinite] != 0 && !(controls.grad_norm.read() < INFINITY));
}

FO_INLINE double clip_factor(double limit, double norm) {
  if (limit == 0 || limit == INFINITY) return 1;
  return norm <= limit ? 1 : limit / norm;  // a NaN norm spreads, as in clip_grad_norm_
}

FO_INLINE double average_decay(const Settings& settings, double step) {
  if (settings[kEmaWarmup] == 0) return settings[kEmaDecay];
  return step <= 1 ? 0 : smaller(settings[kEmaDecay], step / (9 + step));
}

// A caller that always gives the same step would otherwise get the same noise for ever.
FO_INLINE uint64_t fresh_noise_stream(const Job& job, double step) {
  double* repeats = static_cast<double*>(job.arrays[kRepeats]);
  if (!repeats) return job.noise_stream;
  repeats[1] = repeats[0] == step ? repeats[1] + 1 : 0;
  repeats[0] = step;
  // With its size, a tensor that densification has made anew does not start the same noise again.
  return job.noise_stream + uint64_t(repeats[1]) * mix64(job.size);
}

template <class AnyRule>
constexpr int kClipGuardIndex = index_of_option<AnyRule>(AnyRule::kClipGuard);
template <class AnyRule>
constexpr size_t kOptionCount = AnyRule::kOptions.size();

template <class AnyRule, class Real>
struct Plan {
  AnyRule rule;
  Real grad_factor;  // unscaling, clipping and maximize in one
  Real unscale;
  NoiseKey noise;
  float average_rate;  // 1 - the decay
  bool skipped;  // the weights and moments stay as they are
  bool writes_grad;
  bool averages;

  // Also advances the job's step counter.
  static FO_INLINE Plan make(const Job& job, const Settings& settings, const Controls& controls) {
    const bool skipped = is_skipped(settings, controls);
    float* counter = reinterpret_cast<float*>(job.step);
    const double step =
        job.counts_steps ? next_step(*counter) : Number{job.step, job.step_source}.read();
    if (job.counts_steps && !skipped) *counter = float(step);

    const double unscale = 1 / controls.grad_scale.read();
    constexpr int kGuard = kClipGuardIndex<AnyRule>;
    const double guard = kGuard < 0 ? 1e-6 : settings[kFirstOwnOption + kGuard];
    const double clip = clip_factor(settings[kMaxGradNorm], controls.grad_norm.read() + guard);
    const bool has_gradient = AnyRule::kPass != Pass::kSecond;
    return {make_rule({settings[kLr], step}, settings,
                      std::make_index_sequence<kOptionCount<AnyRule>>()),
            Real(has_gradient ? unscale * clip * (settings[kMaximize] != 0 ? -1 : 1) : 1),
            Real(unscale),
            noise_key(fresh_noise_stream(job, step), step, job.first_element),
            float(1 - average_decay(settings, step)),
            skipped || job.is_idle,
            has_gradient && controls.unscales,
            job.arrays[kAverage] && !skipped};
  }

 private:
  template <size_t... Index>
  static FO_INLINE AnyRule make_rule(Now now, const Settings& settings,
                                     std::index_sequence<Index...>) {
    return AnyRule(now, settings[kFirstOwnOption + Index]...);
  }
};

template <class K>
using PlanFor = Plan<typename K::Rule, typename K::Real>;

}  // namespace fused_optim
