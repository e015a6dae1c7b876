// The ops, in the dispatcher's boxed form. torch_binding.cpp has their schemas.
#pragma once

#include "request.h"

namespace fused_optim::ops {

void adam_step(StableIValue* stack, uint64_t, uint64_t);
void adan_step(StableIValue* stack, uint64_t, uint64_t);
void selective_adam_step(StableIValue* stack, uint64_t, uint64_t);
void grad_norm(StableIValue* stack, uint64_t, uint64_t);
void convert_blocks(StableIValue* stack, uint64_t, uint64_t);
void cpu_instruction_set(StableIValue* stack, uint64_t, uint64_t);

// With their arguments on loan. Unless all of these are plain, they do nothing and return None.
void adam_step_lent(StableIValue* stack, uint64_t, uint64_t);
void adan_step_lent(StableIValue* stack, uint64_t, uint64_t);
void selective_adam_step_lent(StableIValue* stack, uint64_t, uint64_t);
void grad_norm_lent(StableIValue* stack, uint64_t, uint64_t);

// The word of a TensorImpl that holds its dispatch keys, or -1 if tensors cannot be lent.
void find_dispatch_keys(StableIValue* stack, uint64_t, uint64_t);

}  // namespace fused_optim::ops
