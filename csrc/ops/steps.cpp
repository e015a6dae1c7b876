// The step ops: a rule, a traversal and the options that go with them.
#include "loan.h"
#include "ops.h"
#include "step.h"

namespace fused_optim::ops {
namespace {

constexpr uint32_t kDenseFlags = kMaximize | kDecoupledDecay | kSkipNonfinite | kStochastic |
                                 kMasterWeights | kBFloat16States | kInt8States;

struct StepKind {
  RuleId rule;
  bool by_rows;
  uint32_t allowed_flags;
};

constexpr StepKind kAdam{RuleId::kAdam, false, kDenseFlags | kAmsgrad | kSkipZeroGrads};
constexpr StepKind kAdan{RuleId::kAdan, false, kDenseFlags | kGivenStep | kGivenCorrections};
constexpr StepKind kSelectiveAdam{RuleId::kAdam, true,
                                  kStochastic | kNoBiasCorrection | kPerRowSteps | kGivenStep};

void run(Request& request, StepKind kind) {
  request.validate(kind.allowed_flags);
  Step(request, kind.rule, kind.by_rows).run();
}

void step(StableIValue* stack, StepKind kind) {
  Arguments arguments(stack);
  Request request(arguments);
  run(request, kind);
}

void step_lent(StableIValue* stack, StepKind kind) {
  Loan loan(stack);
  Request request(loan);
  const bool plain = loan.close();
  if (plain) run(request, kind);
  stack[0] = torch::stable::detail::from(plain ? std::optional(true) : std::nullopt);
}

}  // namespace

void adam_step(StableIValue* stack, uint64_t, uint64_t) { step(stack, kAdam); }
void adan_step(StableIValue* stack, uint64_t, uint64_t) { step(stack, kAdan); }
void selective_adam_step(StableIValue* stack, uint64_t, uint64_t) { step(stack, kSelectiveAdam); }

void adam_step_lent(StableIValue* stack, uint64_t, uint64_t) { step_lent(stack, kAdam); }
void adan_step_lent(StableIValue* stack, uint64_t, uint64_t) { step_lent(stack, kAdan); }
void selective_adam_step_lent(StableIValue* stack, uint64_t, uint64_t) {
  step_lent(stack, kSelectiveAdam);
}

}  // namespace fused_optim::ops
