// The list of rules.
#pragma once

#include "adam.h"
#include "adan.h"

namespace fused_optim {

constexpr RuleId kRules[] = {RuleId::kAdam, RuleId::kAmsgrad, RuleId::kAdan};

using SelectiveRule = AdamRule<false>;

template <class Visitor>
void visit_rule(RuleId id, Visitor visitor) {
  switch (id) {
    case RuleId::kAdam:
      return visitor(AdamRule<false>{});
    case RuleId::kAmsgrad:
      return visitor(AdamRule<true>{});
    case RuleId::kAdan:
      return visitor(AdanRule{});
  }
}

}  // namespace fused_optim
