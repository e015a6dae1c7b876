// The L2 norm of many gradients.
#pragma once

#include "numbers.h"

namespace fused_optim::host {

// None at all, or for each gradient its mask or null.
using Masks = std::vector<const uint8_t*>;

// A 0-d tensor on the first gradient's device, divided by `grad_scale`.
Object measure_norm(const std::vector<const Tensor*>& grads, const Given& grad_scale,
                    const Masks& masks = {});

}  // namespace fused_optim::host
