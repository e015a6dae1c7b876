// Everything that is decided once per parameter and step, on the parameter's device.
#pragma once

#include "formats/noise.h"
#include "job.h"
#include "kernel.h"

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

FO_INLINE double resolution_of(StorageId storage) {
  if (storage == StorageId::kInt8Blocks) return 0x1p-5;
  if (bytes_of(storage) == 2) return as_read(storage) == StorageId::kFloat16 ? 0x1p-11 : 0x1p-8;
  return storage == StorageId::kFloat64 ? 0x1p-53 : 0x1p-24;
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

// What a plan has whatever its rule.
struct PlanHead {
  double unscale;
  Factoring factoring;  // in a stage that factors
  NoiseKey noise;
  float average_rate;  // 1 - the decay
  bool skipped;        // the weights and moments stay as they are
  bool writes_grad;
  bool averages;
  bool is_usual;  // no rare option is on, and no lr_scale
};

// Room for the plan of any rule.
struct alignas(16) AnyPlan {
  unsigned char bytes[208];

  template <class Plan>
  FO_INLINE const Plan& as() const {
    static_assert(sizeof(Plan) <= sizeof(bytes));
    return *reinterpret_cast<const Plan*>(bytes);
  }
};

template <class AnyRule, class RealType>
struct Plan : PlanHead {
  using Real = RealType;
  Real grad_factor;  // unscaling, clipping and maximize in one
  AnyRule rule;

  // If the job ends its step, this also advances its counter and its scalars.
  static FO_INLINE Plan make(const Job& job, const Settings& settings, const Controls& controls) {
    const bool skipped = is_skipped(settings, controls);
    float* counter = reinterpret_cast<float*>(job.step);
    const double step =
        job.counts_steps ? next_step(*counter) : Number{job.step, job.step_source}.read();

    double scalars[kMostScalars] = {}, sums[kMostSums + 1] = {};
    sums[kMostSums] = 1;
    for (int k = 0; k < kScalars<AnyRule>; ++k) scalars[k] = *job.array<double>(kScalar + k);
    if (kSumCount<AnyRule> > 0 && job.stage > Stage::kMeasure && job.arrays[kSums]) {
      for (int k = 0; k <= kMostSums; ++k) sums[k] = job.array<double>(kSums)[k];
    }
    const AnyRule rule = make_rule(
        {settings[kLr], step, scalars, sums, sums[kMostSums], resolution_of(job.format.state)},
        settings, std::make_index_sequence<kOptionCount<AnyRule>>());
    if (job.ends_step && !skipped) {
      if (job.counts_steps) *counter = float(step);
      for (int k = 0; k < kScalars<AnyRule>; ++k) *job.array<double>(kScalar + k) = scalars[k];
    }

    const double unscale = 1 / controls.grad_scale.read();
    constexpr int kGuard = kClipGuardIndex<AnyRule>;
    const double guard = kGuard < 0 ? AnyRule::kClipEps : settings[kFirstOwnOption + kGuard];
    const double clip = clip_factor(settings[kMaxGradNorm], controls.grad_norm.read() + guard);
    Factoring factoring{};
    if constexpr (kFactoredMoments<AnyRule> > 0) {
      factoring = rule.factoring(factored_moment_of(job.stage));
    }
    const PlanHead head{unscale,
                        factoring,
                        noise_key(fresh_noise_stream(job, step), step, uint32_t(job.first_element)),
                        float(1 - average_decay(settings, step)),
                        skipped || job.is_idle,
                        controls.unscales && !job.has_direction && !only_sums(job.stage),
                        job.arrays[kAverage] && !skipped,
                        !rule.uses_rare_options() && !(AnyRule::kScalesLr && job.arrays[kLrScale])};
    const double sign = settings[kMaximize] != 0 ? -1 : 1;
    return {head, Real(job.has_direction ? 1 : unscale * clip * sign), rule};
  }

  // For a loop that runs only unless the rule uses them.
  FO_INLINE Plan without_rare_options() const {
    Plan usual = *this;
    usual.rule.turn_off_rare_options();
    return usual;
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
