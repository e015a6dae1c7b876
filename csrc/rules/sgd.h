// Stochastic gradient descent with momentum, as torch has it.
//
//   g <- g + wd * p
//   b <- momentum * b + (1 - dampening) * g, and g at the first step
//   p <- p - lr * b, or with nesterov p - lr * (g + momentum * b), or without momentum p - lr * g
#pragma once

#include "rule.h"

namespace fused_optim {

template <class Real>
struct Sgd : Rule {
  static constexpr const char* kName = "sgd";
  static constexpr std::array kOptions{number("momentum", kNonNegative),
                                       number("dampening", kFinite),
                                       number("weight_decay", kNonNegative), on_off("nesterov")};
  static constexpr std::array kStates{
      State{"momentum_buffer", kPerElement, State::kSigned, 0, {"momentum"}}};
  static constexpr Traversal kTraversal = Traversal::kDenseOrRows;
  static constexpr std::array kNotWithSparse{"momentum", "weight_decay"};
  using FusedOnCpu = UsualFormats;

  // These factors make the first step's buffer the gradient. A test for that in `apply` would be
  // one more than gcc 14 moves out of a loop, and cost a sixth on AVX2.
  Real lr, momentum, undamped, l2;
  Real look_ahead;  // the momentum with nesterov, and otherwise 0

  FO_INLINE Sgd(Now now, double momentum, double dampening, double weight_decay, bool nesterov)
      : lr(now.lr),
        momentum(now.step == 1 ? 0 : momentum),
        undamped(now.step == 1 ? 1 : 1 - dampening),
        l2(weight_decay),
        look_ahead(nesterov ? momentum : 0) {}

  FO_INLINE void apply(Real g, Real& p) const { p -= lr * with_decay(g, p); }

  FO_INLINE void apply(Real g, Real& p, Real& b) const {
    g = with_decay(g, p);
    b = momentum * b + undamped * g;
    p -= lr * (look_ahead != 0 ? g + look_ahead * b : b);
  }

 private:
  FO_INLINE Real with_decay(Real g, Real p) const { return l2 != 0 ? g + l2 * p : g; }
};

}  // namespace fused_optim
