// Tensors that Python lends to an op: a tuple of tuples of tensors, passed as its address.
// _loan.py is the other half. docs/architecture.md says why, and what this assumes.
#pragma once

#include "tensor.h"

namespace fused_optim::ops {

// The tensors of a list argument, whether they came through the dispatcher or are lent.
using TensorList = std::vector<AtenTensorHandle>;

// The tuple at `place` of the loan or, if that is 0, the `given` tensors. Valid while they live.
// A loan needs Python's lock.
TensorList lent_or_given(int64_t loan, int place, const std::vector<Handle>& given);

}  // namespace fused_optim::ops
