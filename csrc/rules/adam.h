// Adam, AdamW (Loshchilov and Hutter, 2019) and AMSGrad (Reddi et al., 2018), which divides by the
// largest v so far. Caution acts on m. adam_step.h has the formulas.
#pragma once

#include "adam_step.h"
#include "caution.h"

namespace fused_optim {

template <class Real>
struct Adam : Cautious<Real> {
  static constexpr const char* kName = "adam";
  static constexpr std::array kOptions{element("betas", 0, kFraction),
                                       element("betas", 1, kFraction),
                                       number("eps", kNonNegative),
                                       number("weight_decay", kNonNegative),
                                       on_off("decoupled_weight_decay"),
                                       on_off("skip_zero_grads"),
                                       on_off("caution"),
                                       on_off("cautious_decay"),
                                       on_off("amsgrad")};
  static constexpr std::array kStates{
      State{"exp_avg", kPerElement, State::kSigned, 0, kNeedsFirstMoment},
      State{"exp_avg_sq", kPerElement, State::kSquared},
      State{"max_exp_avg_sq", kPerElement, State::kSquared, 0, {"amsgrad"}}};
  static constexpr const char* kSkipsWith = "skip_zero_grads";
  static constexpr bool kScalesLr = true;
  using Formats = FunctionFormats;
  using FusedOnCpu = UsualFormats::With<Format<BFloat16, BFloat16, BFloat16>>;

  AdamStep<Real> adam;
  bool skips_zeros, decays_cautiously;

  FO_INLINE Adam(Now now, double beta1, double beta2, double eps, double weight_decay,
                 bool decoupled, bool skip_zero_grads, bool caution, bool cautious_decay,
                 bool /*amsgrad*/)
      : Cautious<Real>(now, caution),
        adam(now, beta1, beta2, eps, weight_decay, decoupled),
        skips_zeros(skip_zero_grads),
        decays_cautiously(cautious_decay) {}

  FO_INLINE void measure(Real* terms, Real g, Real p, auto m, Real, Real = 0) const {
    const Real penalized = adam.with_penalty(g, p);
    terms[0] =
        choose<Real>(skips(g), 0, this->is_kept(adam.advance_first(penalized, m), penalized));
  }

  FO_INLINE void apply(Real g, Real& p, auto&& m, Real& v) const {
    g = adam.with_penalty(g, p);
    adam.advance_second(g, v);
    descend(g, p, adam.advance_first(g, m), v);
  }

  FO_INLINE void apply(Real g, Real& p, auto&& m, Real& v, Real& v_max) const {
    g = adam.with_penalty(g, p);
    adam.advance_second(g, v);
    v_max = v <= v_max ? v_max : v;  // a NaN wins, as in torch.maximum
    descend(g, p, adam.advance_first(g, m), v_max);
  }

  FO_INLINE void use(Arithmetic by) { adam.by = by; }
  FO_INLINE void scale_lr(Real factor) { adam.scale_lr(factor); }

  FO_INLINE bool skips(Real g) const { return skips_zeros & (g == 0); }

  FO_INLINE bool uses_rare_options() const {
    return skips_zeros || decays_cautiously || Cautious<Real>::uses_rare_options();
  }
  FO_INLINE void turn_off_rare_options() {
    skips_zeros = decays_cautiously = false;
    Cautious<Real>::turn_off_rare_options();
  }

 private:
  FO_INLINE void descend(Real g, Real& p, Real m, Real v) const {
    const Real u = adam.update(this->cautiously(m, g), v);
    p = decayed(p, adam.shrink, u, decays_cautiously) - u;
  }
};

}  // namespace fused_optim
