// The step ops: a rule, a traversal and the options that go with them.
#include "ops.h"
#include "step.h"

namespace fused_optim::ops {
namespace {

constexpr uint32_t kDenseFlags = kMaximize | kDecoupledDecay | kSkipNonfinite | kStochastic |
                                 kMasterWeights | kBFloat16States | kInt8States;

void step(StableIValue* stack, RuleId rule, bool by_rows, uint32_t allowed_flags) {
  Request request{Arguments(stack)};
  request.validate(allowed_flags);
  Step(request, rule, by_rows).run();
}

}  // namespace

void adam_step(StableIValue* stack, uint64_t, uint64_t) {
  step(stack, RuleId::kAdam, false, kDenseFlags | kAmsgrad | kSkipZeroGrads);
}

void adan_step(StableIValue* stack, uint64_t, uint64_t) {
  step(stack, RuleId::kAdan, false, kDenseFlags | kGivenStep | kGivenCorrections);
}

void selective_adam_step(StableIValue* stack, uint64_t, uint64_t) {
  step(stack, RuleId::kAdam, true, kStochastic | kNoBiasCorrection | kPerRowSteps | kGivenStep);
}

}  // namespace fused_optim::ops
