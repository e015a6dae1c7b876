// Lion (Chen et al., 2023).
//
//   p <- p * (1 - lr * wd) - lr * sign(beta1 * m + (1 - beta1) * g)
//   m <- beta2 * m + (1 - beta2) * g
//
// Caution acts on the sign.
#pragma once

#include "caution.h"
#include "moments.h"

namespace fused_optim {

template <class Real>
struct Lion : Cautious<Real> {
  static constexpr const char* kName = "lion";
  static constexpr std::array kOptions{
      element("betas", 0, kFraction), element("betas", 1, kFraction),
      number("weight_decay", kNonNegative), on_off("caution"), on_off("cautious_decay")};
  static constexpr std::array kStates{State{"exp_avg", kPerElement, State::kSigned}};
  using FusedOnCpu = UsualFormats;

  MovingAverage<Real> direction, momentum;
  Real lr, shrink;
  bool decays_cautiously;

  FO_INLINE Lion(Now now, double beta1, double beta2, double weight_decay, bool caution,
                 bool cautious_decay)
      : Cautious<Real>(now, caution),
        direction(beta1),
        momentum(beta2),
        lr(now.lr),
        shrink(1 - now.lr * weight_decay),
        decays_cautiously(cautious_decay) {}

  FO_INLINE void measure(Real* terms, Real g, Real, Real m) const {
    terms[0] = this->is_kept(sign(direction.add(m, g)), g);
  }

  FO_INLINE void apply(Real g, Real& p, Real& m) const {
    const Real u = this->cautiously(sign(direction.add(m, g)), g);
    p = decayed(p, shrink, u, decays_cautiously) - lr * u;
    m = momentum.add(m, g);
  }

 private:
  // A momentum that is not finite never recovers, so it must show in the weight.
  static FO_INLINE Real sign(Real x) {
    return (x > 0 ? Real(1) : x < 0 ? Real(-1) : Real(0)) + (x - x);
  }
};

}  // namespace fused_optim
