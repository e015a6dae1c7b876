// RMSprop (Hinton, 2012), centred (Graves, 2013) or not, as torch has it.
//
//   g <- g + wd * p
//   v <- alpha * v + (1 - alpha) * g^2,   a <- alpha * a + (1 - alpha) * g if it is centred
//   u = g / (sqrt(v - a^2) + eps)
//   b <- momentum * b + u, or u itself without a momentum
//   p <- p - lr * b
#pragma once

#include "moments.h"
#include "rule.h"

namespace fused_optim {

template <class Real>
struct RmsProp : Rule {
  static constexpr const char* kName = "rmsprop";
  static constexpr std::array kOptions{
      number("alpha", {0, 1 + DBL_EPSILON, "a number in [0, 1]"}), number("eps", kNonNegative),
      number("weight_decay", kNonNegative), number("momentum", kNonNegative), on_off("centered")};
  static constexpr std::array kStates{
      State{"square_avg", kPerElement, State::kSquared},
      State{"momentum_buffer", kPerElement, State::kNormalized, 0, {"momentum"}},
      State{"grad_avg", kPerElement, State::kSigned, 0, {"centered"}}};

  MovingAverage<Real> average;
  Real lr, eps, l2, momentum, resolution;

  FO_INLINE RmsProp(Now now, double alpha, double eps, double weight_decay, double momentum, bool)
      : average(alpha),
        lr(now.lr),
        eps(eps),
        l2(weight_decay),
        momentum(momentum),
        resolution(now.resolution) {}

  // A moment whose option is off is left out, or else it is `Absent`.
  template <class Buffer = Absent, class Mean = Absent>
  FO_INLINE void apply(Real g, Real& p, Real& v, Buffer&& b = {}, Mean&& a = {}) const {
    g = choose(l2 != 0, g + l2 * p, g);
    Real variance = average.add_square(v, g);
    if constexpr (kIsPresent<Mean>) {
      // This is the new v - a^2. Rounding may have taken the old one to zero or below.
      variance =
          average.beta * (larger(resolution * v, v - a * a) + average.rest * (g - a) * (g - a));
      a = average.add(a, g);
    }
    v = average.add_square(v, g);
    Real u = g / (square_root(variance) + eps);
    if constexpr (kIsPresent<Buffer>) u = b = momentum * b + u;
    p -= lr * u;
  }
};

}  // namespace fused_optim
