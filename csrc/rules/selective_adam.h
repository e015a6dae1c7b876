// Adam on the visible rows. As in torch's SparseAdam, eps is added before the bias correction:
//
//   p <- p - lr * sqrt(1 - beta2^t) / (1 - beta1^t) * m / (sqrt(v) + eps)
//
// With second_moment="per_row", v averages the mean of g^2 over a row.
#pragma once

#include "adam_step.h"

namespace fused_optim {

template <class Real>
struct SelectiveAdam : Rule {
  enum Correction { kGlobal, kNone, kByRow };

  static constexpr const char* kName = "selective_adam";
  static constexpr std::array kOptions{element("betas", 0, kFraction),
                                       element("betas", 1, kFraction),
                                       number("eps", kNonNegative),
                                       number("weight_decay", kNonNegative),
                                       on_off("decoupled_weight_decay"),
                                       choice("bias_correction", {"global", "none", "per_row"}),
                                       choice("second_moment", {"per_element", "per_row"})};
  static constexpr When kHasRowSquares{"second_moment", "per_row"};
  static constexpr std::array kStates{
      State{"exp_avg", kPerElement, State::kSigned, 0, kNeedsFirstMoment},
      State{"exp_avg_sq", kPerElement, State::kSquared, 0, {"second_moment", "per_element"}},
      State{"exp_avg_sq", kPerRow, State::kSquared, 0, kHasRowSquares},
      State{"row_step", kPerRow, State::kCount, 0, {"bias_correction", "per_row"}}};
  static constexpr std::array kStages{Stage{Stage::kMeasure, kHasRowSquares}, Stage{Stage::kApply}};
  static constexpr std::array kSums{Sum{"squares", kPerRow}};
  static constexpr Traversal kTraversal = Traversal::kRows;
  static constexpr bool kScalesLr = true;
  using Formats = FunctionFormats;
  using FusedOnCpu = UsualFormats;

  AdamStep<Real> adam;
  Real log_beta1, log_beta2;
  Real row_moment = 0;  // the traversal puts v here, if the row has only one

  FO_INLINE SelectiveAdam(Now now, double beta1, double beta2, double eps, double weight_decay,
                          bool decoupled, int which, int /*second_moment*/)
      : adam(now, beta1, beta2, eps, weight_decay, decoupled),
        log_beta1(log(beta1)),
        log_beta2(log(beta2)) {
    adam.root_scale = 1;
    adam.step_size = now.lr * (which == kGlobal ? correction(log(beta1), log(beta2), now.step) : 1);
  }

  FO_INLINE bool measures_weights() const { return adam.l2 != 0; }

  FO_INLINE void measure(double* terms, Real g, Real p) const {
    g = adam.with_penalty(g, p);
    terms[0] = g * g;
  }

  FO_INLINE void advance_row(Real& v, Real mean_square) const {
    v = adam.second.add(v, mean_square);
  }

  FO_INLINE void apply(Real g, Real& p, auto&& m, Real& v) const {
    g = adam.with_penalty(g, p);
    adam.advance_second(g, v);
    adam.descend(p, adam.advance_first(g, m), v);
  }

  template <class First = Absent>
  FO_INLINE void apply(Real g, Real& p, First&& m = {}) const {
    adam.descend(p, adam.advance_first(adam.with_penalty(g, p), m), row_moment);
  }

  // For a row that counts its own steps.
  FO_INLINE Real row_correction(Real step) const { return correction(log_beta1, log_beta2, step); }
  FO_INLINE void correct_by(Real factor) { adam.step_size *= factor; }

  FO_INLINE void use(Arithmetic by) { adam.by = by; }
  FO_INLINE void scale_lr(Real factor) { adam.scale_lr(factor); }

 private:
  template <class T>
  static FO_INLINE T correction(T log_beta1, T log_beta2, T step) {
    return square_root(bias_correction(log_beta2, step)) / bias_correction(log_beta1, step);
  }
};

}  // namespace fused_optim
