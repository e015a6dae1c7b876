// Prodigy (Mishchenko and Defazio, 2024), as prodigyopt has it, with a rate for each group.
//
//   rate = d * lr * (1, or Adam's correction with use_bias_correction)
//   m <- beta1 * m + (1 - beta1) * d * g
//   v <- beta2 * v + (1 - beta2) * (d * g)^2
//   s <- beta3 * s + d / d0 * (rate, or d with safeguard_warmup) * g
//   n <- beta3 * n + the sum of d / d0 * rate * g * (p0 - p) over all parameters
//   d <- the largest d_coef * n / (the sum of all |s|) so far, but at most d * growth_rate
//   p <- p * (1 - rate * wd) - rate * m / (sqrt(v) + d * eps)
#pragma once

#include "moments.h"
#include "rule.h"

namespace fused_optim {

template <class Real>
struct Prodigy : Rule {
  static constexpr const char* kName = "prodigy";
  static constexpr std::array kOptions{element("betas", 0, kFraction),
                                       element("betas", 1, kFraction),
                                       optional_number("beta3", {DBL_MIN, 1, "a number in (0, 1)"}),
                                       number("eps", kPositive),
                                       number("weight_decay", kNonNegative),
                                       on_off("decouple"),
                                       on_off("use_bias_correction"),
                                       on_off("safeguard_warmup"),
                                       number("d0", kPositive),
                                       number("d_coef", kPositive),
                                       number("growth_rate", {1, NAN, "a number >= 1"})};
  static constexpr std::array kStates{
      State{"p0", kPerElement, State::kWeightLike, {0, true, "slice_p"}},
      State{"exp_avg", kPerElement, State::kSigned},
      State{"exp_avg_sq", kPerElement, State::kSquared},
      State{"s", kPerElement, State::kSigned},
      State{"d", kForAll, State::kScalar},
      State{"d_max", kForAll, State::kScalar},
      State{"d_numerator", kForAll, State::kScalar},
      State{"k", kForAll, State::kScalar}};
  static constexpr std::array kStages{Stage{Stage::kMeasure}, Stage{Stage::kApply}};
  static constexpr std::array kSums{Sum{"progress", kForAll}, Sum{"s", kForAll}};

  MovingAverage<Real> first, second;
  Real beta3, l2, old_d, share, s_rate, s_counts, step_size, shrink, eps;
  Real restarts_below;  // the weights may have been loaded after the state was made

  FO_INLINE Prodigy(Now now, double beta1, double beta2, double given_beta3, double eps,
                    double weight_decay, bool decouple, bool corrects, bool safeguard_warmup,
                    double d0, double d_coef, double growth_rate)
      : first(now.lr > 0 ? beta1 : 1),
        second(now.lr > 0 ? beta2 : 1),
        l2(decouple ? 0 : weight_decay) {
    const bool is_paused = now.lr <= 0;  // such a group keeps its states, and counts for nothing
    double &d = now.scalars[0], &d_max = now.scalars[1];
    double &numerator = now.scalars[2], &steps = now.scalars[3];
    const double decay = given_beta3 != 0 ? given_beta3 : sqrt(beta2), before = d;
    const double correction =
        sqrt(bias_correction(log(beta2), steps + 1)) / bias_correction(log(beta1), steps + 1);
    const double rate_per_d = is_paused ? 0 : now.lr * (corrects ? correction : 1);
    beta3 = is_paused ? 1 : decay, old_d = d, s_counts = !is_paused;
    share = steps == 0 ? 0 : rate_per_d;
    restarts_below = steps == 0 ? INFINITY : -INFINITY;
    s_rate = d / d0 * d * (safeguard_warmup ? !is_paused : rate_per_d);

    const bool has_gradients = now.sums[1] != 0;
    if (has_gradients) {
      numerator = decay * numerator + d / d0 * d * now.sums[0];
      const double estimate = d_coef * numerator / now.sums[1];
      if (d == d0) d = larger(estimate, d);
      d_max = larger(estimate, d_max);
      d = smaller(d_max, d * growth_rate);
      ++steps;
    }
    const double rate = has_gradients ? before * rate_per_d : 0;
    step_size = beta1 > 0 ? rate : rate * d / before;
    shrink = decouple ? 1 - rate * weight_decay : 1;
    this->eps = d * eps;
  }

  FO_INLINE void measure(Real* terms, Real g, Real p, Real p0, Real, Real, Real s) const {
    g = with_penalty(g, p);
    terms[0] = share * g * (choose(is_sampled(p0), p0, p) - p);
    terms[1] = s_counts * absolute(next_s(g, p0, s));
  }

  FO_INLINE void apply(Real g, Real& p, Real& p0, Real& m, Real& v, Real& s) const {
    g = with_penalty(g, p);
    s = next_s(g, p0, s);
    p0 = choose(p0 < restarts_below, p, p0);
    m = first.add(m, old_d * g);
    v = second.add_square(v, old_d * g);
    p = p * shrink - step_size * (m / (square_root(v) + eps));
  }

 private:
  FO_INLINE Real with_penalty(Real g, Real p) const { return choose(l2 != 0, g + l2 * p, g); }
  static FO_INLINE bool is_sampled(Real p0) { return p0 != Real(INFINITY); }
  FO_INLINE Real next_s(Real g, Real p0, Real s) const {
    return beta3 * s + s_rate * choose<Real>(is_sampled(p0), g, 0);
  }
};

}  // namespace fused_optim
