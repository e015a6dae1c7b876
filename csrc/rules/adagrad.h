// Adagrad (Duchi et al., 2011), as torch has it.
//
//   g <- g + wd * p
//   s <- s + g^2, from initial_accumulator_value on
//   p <- p - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)
//
// With second_moment="per_row", s adds up the mean of g^2 over a row, as in FBGEMM.
#pragma once

#include "moments.h"
#include "rule.h"

namespace fused_optim {

template <class Real>
struct Adagrad : Rule {
  static constexpr const char* kName = "adagrad";
  static constexpr std::array kOptions{
      number("lr_decay", kNonNegative), number("weight_decay", kNonNegative),
      number("initial_accumulator_value", kNonNegative), number("eps", kNonNegative),
      choice("second_moment", {"per_element", "per_row"})};
  static constexpr Start kInitial{0, false, "initial_accumulator_value"};
  static constexpr When kHasRowSums{"second_moment", "per_row"};
  static constexpr std::array kStates{
      State{"sum", kPerElement, State::kSquared, kInitial, {"second_moment", "per_element"}},
      State{"sum", kPerRow, State::kSquared, kInitial, kHasRowSums}};
  static constexpr std::array kStages{Stage{Stage::kMeasure, kHasRowSums}, Stage{Stage::kApply}};
  static constexpr std::array kSums{Sum{"squares", kPerRow}};
  static constexpr Traversal kTraversal = Traversal::kDenseOrRows;
  static constexpr std::array kNotWithSparse{"weight_decay"};

  Real rate, l2, least, eps;
  Real row_moment = 0;  // the traversal puts s here, if the row has only one

  FO_INLINE Adagrad(Now now, double lr_decay, double weight_decay, double initial, double eps,
                    int /*second_moment*/)
      : rate(now.lr / (1 + (now.step - 1) * lr_decay)),
        l2(weight_decay),
        least(initial),
        eps(eps) {}

  FO_INLINE bool measures_weights() const { return l2 != 0; }

  FO_INLINE void measure(double* terms, Real g, Real p) const {
    g = with_penalty(g, p);
    terms[0] = g * g;
  }

  // A sum only grows, so one that is less is new.
  FO_INLINE void advance_row(Real& sum, Real square) const { sum = larger(least, sum) + square; }

  FO_INLINE void apply(Real g, Real& p, Real& sum) const {
    g = with_penalty(g, p);
    advance_row(sum, g * g);
    descend(g, p, sum);
  }

  FO_INLINE void apply(Real g, Real& p) const { descend(with_penalty(g, p), p, row_moment); }

 private:
  FO_INLINE Real with_penalty(Real g, Real p) const { return choose(l2 != 0, g + l2 * p, g); }

  FO_INLINE void descend(Real g, Real& p, Real sum) const {
    p -= rate * (g / (square_root(sum) + eps));
  }
};

}  // namespace fused_optim
