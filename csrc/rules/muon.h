// Muon (Jordan et al., 2024), as the two stages around its orthogonalisation.
//
//   m <- momentum * m + (1 - momentum) * g
//   u = momentum * m + (1 - momentum) * g with nesterov, and otherwise m
//   d = r * orthogonalise(u), matrix by matrix, which _muon/ does between the stages
//   p <- p * (1 - lr * wd) - lr * d
#pragma once

#include "moments.h"
#include "rule.h"

namespace fused_optim {

// The groups with use_muon=False: AdamW's kernels, under other keys.
struct AdamWBesideMuon : Rule {
  static constexpr const char* kName = "muon_adamw";
  static constexpr const char* kKernelsOf = "adam";
  static constexpr std::array kOptions{element("adamw_betas", 0, kFraction),
                                       element("adamw_betas", 1, kFraction),
                                       number("adamw_eps", kNonNegative),
                                       number("weight_decay", kNonNegative),
                                       fixed("decoupled_weight_decay", true),
                                       fixed("skip_zero_grads", false),
                                       fixed("caution", false),
                                       on_off("cautious_decay"),
                                       fixed("amsgrad", false)};
  static constexpr std::array kStates{State{"exp_avg", kPerElement, State::kSigned},
                                      State{"exp_avg_sq", kPerElement, State::kSquared}};
};

template <class Real>
struct Muon : Rule {
  static constexpr const char* kName = "muon";
  static constexpr std::array kOptions{
      number("momentum", kNonNegative), on_off("nesterov"), number("weight_decay", kNonNegative),
      on_off("cautious_decay"), optional_number("normuon_beta", kFraction)};
  static constexpr std::array kStates{
      State{"momentum_buffer", kPerElement, State::kSigned},
      State{"second_momentum_buffer", kPerLongSide, State::kSquared, 0, {"normuon_beta"}}};
  static constexpr std::array kStages{Stage{Stage::kExternal}, Stage{Stage::kApply}};
  static constexpr const char* kOnlyWith = "use_muon";
  using Otherwise = AdamWBesideMuon;

  MovingAverage<Real> momentum;
  Real lr, shrink;
  bool nesterov, decays_cautiously;

  FO_INLINE Muon(Now now, double momentum, bool nesterov, double weight_decay, bool cautious_decay,
                 double /*normuon_beta*/)
      : momentum(momentum),
        lr(now.lr),
        shrink(1 - now.lr * weight_decay),
        nesterov(nesterov),
        decays_cautiously(cautious_decay) {}

  FO_INLINE void direct(Real g, Real& u, Real& m) const {
    m = momentum.add(m, g);
    u = within_bfloat16(choose(nesterov, momentum.add(m, g), m));
  }

  FO_INLINE void apply(Real d, Real& p) const {
    p = decayed(p, shrink, d, decays_cautiously) - lr * d;
  }

 private:
  // A finite number must not be rounded to infinity, and an infinite one must not be hidden.
  static FO_INLINE Real within_bfloat16(Real x) {
    constexpr Real kLargest = 0x1.fep127f;
    return choose(x - x == 0, smaller(larger(x, -kLargest), kLargest), x);
  }
};

}  // namespace fused_optim
