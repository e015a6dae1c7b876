// The L2 norm of many gradients.
#pragma once

#include "numbers.h"

namespace fused_optim::host {

// A 0-d tensor on the first gradient's device, divided by `grad_scale`.
Object measure_norm(const std::vector<const Tensor*>& grads, const Given& grad_scale);

}  // namespace fused_optim::host
