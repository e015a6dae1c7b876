// Adam on the visible rows. As in torch's SparseAdam, eps is added before the bias correction:
//
//   p <- p - lr * sqrt(1 - beta2^t) / (1 - beta1^t) * m / (sqrt(v) + eps)
//
// With second_moment="per_row", v averages the mean of g^2 over a row.
#pragma once

#include "adam.h"

namespace fused_optim {

template <class Real>
struct SelectiveAdam : Adam<Real> {
  enum Correction { kGlobal, kNone, kPerRow };

  static constexpr const char* kName = "selective_adam";
  static constexpr std::array kOptions{element("betas", 0, kFraction),
                                       element("betas", 1, kFraction),
                                       number("eps", kNonNegative),
                                       number("weight_decay", kNonNegative),
                                       on_off("decoupled_weight_decay"),
                                       choice("bias_correction", {"global", "none", "per_row"}),
                                       choice("second_moment", {"per_element", "per_row"})};
  static constexpr std::array kStates{
      State{"exp_avg", State::kSigned},
      State{"exp_avg_sq", State::kSquared, nullptr, nullptr, "second_moment"},
      State{"row_step", State::kRowSteps, "bias_correction", "per_row"}};
  static constexpr const char* kSkipsWith = nullptr;
  static constexpr bool kByRows = true;
  using Formats = RowFormats;

  Real log_beta1, log_beta2, decay;
  Real row_square = 0;  // v, if the row has only one

  FO_INLINE SelectiveAdam(Now now, double beta1, double beta2, double eps, double weight_decay,
                          bool decoupled, int which, int /*second_moment*/)
      : Adam<Real>(now, beta1, beta2, eps, weight_decay, decoupled, false),
        log_beta1(log(beta1)),
        log_beta2(log(beta2)),
        decay(decoupled ? now.lr * weight_decay : 0) {
    this->root_scale = 1;
    this->step_size =
        now.lr * (which == kGlobal ? correction(log(beta1), log(beta2), now.step) : 1);
  }

  using Adam<Real>::apply;

  FO_INLINE void apply(Real g, Real& p, Real& m) const {
    m = this->first.add(m, this->with_penalty(g, p));
    this->descend(p, m, row_square);
  }

  // For a row that counts its own steps.
  FO_INLINE Real row_correction(Real step) const { return correction(log_beta1, log_beta2, step); }
  FO_INLINE void correct_by(Real factor) { this->step_size *= factor; }

  // A factor of 1 changes no bit.
  FO_INLINE void scale_lr(Real factor) {
    this->step_size *= factor;
    this->shrink = factor == 0 ? 1 : this->shrink + (1 - factor) * decay;
  }

 private:
  template <class T>
  static FO_INLINE T correction(T log_beta1, T log_beta2, T step) {
    return square_root(bias_correction(log_beta2, step)) / bias_correction(log_beta1, step);
  }
};

}  // namespace fused_optim
