// Muon (Jordan et al., 2024), as the two passes around its orthogonalisation.
//
//   m <- momentum * m + (1 - momentum) * g
//   u = momentum * m + (1 - momentum) * g with nesterov, and otherwise m
//   d = r * orthogonalise(u), matrix by matrix, which _muon/ does between the passes
//   p <- p * (1 - lr * wd) - lr * d
#pragma once

#include "adam.h"

namespace fused_optim {

// The groups with use_muon=False: AdamW's kernels, under other keys.
struct AdamWBesideMuon : Rule {
  using Kernels = Adam<float>;
  static constexpr const char* kName = "muon_adamw";
  static constexpr std::array kOptions{
      element("adamw_betas", 0, kFraction),  element("adamw_betas", 1, kFraction),
      number("adamw_eps", kNonNegative),     number("weight_decay", kNonNegative),
      fixed("decoupled_weight_decay", true), fixed("skip_zero_grads", false)};
  static constexpr std::array kStates{Kernels::kStates[0], Kernels::kStates[1]};
};

constexpr std::array kMuonOptions{number("momentum", kNonNegative), on_off("nesterov"),
                                  number("weight_decay", kNonNegative)};

template <class Real>
struct MuonDescent : Rule {
  using Formats = Adapted<DenseFormats, FromDirection>;
  static constexpr const char* kName = "muon_descent";
  static constexpr std::array kOptions = kMuonOptions;
  static constexpr std::array<State, 0> kStates{};
  static constexpr Pass kPass = Pass::kSecond;

  Real lr, shrink;

  FO_INLINE MuonDescent(Now now, double, bool, double weight_decay)
      : lr(now.lr), shrink(1 - now.lr * weight_decay) {}

  FO_INLINE void apply(Real d, Real& p) const { p = p * shrink - lr * d; }
};

template <class Real>
struct Muon : Rule {
  using Formats = Adapted<DenseFormats, ToDirection>;
  static constexpr const char* kName = "muon";
  static constexpr std::array kOptions = kMuonOptions;
  static constexpr std::array kStates{State{"momentum_buffer", State::kSigned}};
  static constexpr Pass kPass = Pass::kFirst;
  using SecondPass = MuonDescent<float>;
  static constexpr const char* kOnlyWith = "use_muon";
  using Otherwise = AdamWBesideMuon;

  MovingAverage<Real> momentum;
  bool nesterov;

  FO_INLINE Muon(Now, double momentum, bool nesterov, double)
      : momentum(momentum), nesterov(nesterov) {}

  FO_INLINE void apply(Real g, Real& u, Real& m) const {
    m = momentum.add(m, g);
    u = within_bfloat16(choose(nesterov, momentum.add(m, g), m));
  }

 private:
  // A finite number must not be rounded to infinity, and an infinite one must not be hidden.
  static FO_INLINE Real within_bfloat16(Real x) {
    constexpr Real kLargest = 0x1.fep127f;
    return choose(x - x == 0, smaller(larger(x, -kLargest), kLargest), x);
  }
};

}  // namespace fused_optim
