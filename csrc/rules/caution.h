// Cautious updates (Liang et al., 2024): an update is kept only where it has the gradient's sign.
//
//   u <- u * [u * g > 0] / max(the kept share of the tensor, 1e-3)
#pragma once

#include "rule.h"

namespace fused_optim {

// A rule that derives from this has the option "caution", and measures `is_kept`.
template <class Real>
struct Cautious : Rule {
  static constexpr std::array kStages{Stage{Stage::kMeasure, {"caution"}}, Stage{Stage::kApply}};
  static constexpr std::array kSums{Sum{"kept", kPerTensor}};
  static constexpr bool kHasRareOptions = true;

  Real per_kept_share;  // 0 without caution

  FO_INLINE Cautious(Now now, bool caution)
      : per_kept_share(caution ? 1 / larger(now.sums[0] / now.elements, 1e-3) : 0) {}

  FO_INLINE bool uses_rare_options() const { return per_kept_share != 0; }
  FO_INLINE void turn_off_rare_options() { per_kept_share = 0; }

 protected:
  static FO_INLINE Real is_kept(Real u, Real g) { return choose<Real>(u * g > 0, 1, 0); }

  FO_INLINE Real cautiously(Real u, Real g) const {
    return choose(per_kept_share != 0, u * choose<Real>(u * g > 0, per_kept_share, 0), u);
  }
};

}  // namespace fused_optim
