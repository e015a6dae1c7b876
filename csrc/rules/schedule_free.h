// Schedule-free AdamW (Defazio et al., 2024). The parameter holds y, where gradients are taken.
//
//   lr_t = lr * min(1, t / warmup_steps)
//   w    = t^r * (the largest lr_t so far)^weight_lr_power,   c = w / (the sum of all w so far)
//   v    <- beta2 * v + (1 - beta2) * g^2
//   u    = g / (sqrt(v / (1 - beta2^t)) + eps) + wd * y
//   y    <- y + c * (z - y) + lr_t * (beta1 * (1 - c) - 1) * u
//   z    <- z - lr_t * u
#pragma once

#include "moments.h"
#include "rule.h"

namespace fused_optim {

template <class Real>
struct ScheduleFree : Rule {
  static constexpr const char* kName = "schedule_free";
  // With a beta1 of 0, y would hold nothing of the average that is to be evaluated.
  static constexpr std::array kOptions{element("betas", 0, {DBL_MIN, 1, "a number in (0, 1)"}),
                                       element("betas", 1, kFraction),
                                       number("eps", kNonNegative),
                                       number("weight_decay", kNonNegative),
                                       number("warmup_steps", kNonNegative),
                                       number("r", kFinite),
                                       number("weight_lr_power", kNonNegative)};
  static constexpr std::array kStates{
      State{"z", kPerElement, State::kWeightLike, kTheWeight},
      State{"exp_avg_sq", kPerElement, State::kSquared},
      State{"lr_max", kPerTensor, State::kScalar}, State{"weight_sum", kPerTensor, State::kScalar},
      State{"y", kPerElement, State::kWeightLike, kTheWeight, kOutsideSteps}};  // during eval()

  MovingAverage<Real> second;
  Real root_scale, eps, decay, lr, c, y_rate;
  bool is_first;  // that moves the weights

  FO_INLINE ScheduleFree(Now now, double beta1, double beta2, double eps, double weight_decay,
                         double warmup_steps, double r, double weight_lr_power)
      : second(beta2),
        root_scale(1 / square_root(bias_correction(log(beta2), now.step))),
        eps(eps),
        decay(weight_decay) {
    double &lr_max = now.scalars[0], &weight_sum = now.scalars[1];
    const double rate = now.step < warmup_steps ? now.lr * (now.step / warmup_steps) : now.lr;
    is_first = lr_max <= 0;
    lr_max = larger(rate, lr_max);
    const double weight = pow(now.step, r) * pow(lr_max, weight_lr_power);
    weight_sum += weight;
    const double share = weight_sum == 0 ? 0 : weight / weight_sum;
    lr = rate, c = share, y_rate = rate * (beta1 * (1 - share) - 1);
  }

  FO_INLINE void apply(Real g, Real& y, Real& z, Real& v) const {
    z = choose(is_first, y, z);  // the weights may have been loaded after the state was made
    v = second.add_square(v, g);
    const Real u = g / (square_root(v) * root_scale + eps) + decay * y;
    y = y + c * (z - y) + y_rate * u;
    z -= lr * u;
  }
};

}  // namespace fused_optim
