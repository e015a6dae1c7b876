// From a parameter's dtypes and options to the format that serves it.
#pragma once

#include "core/job.h"
#include "tensor.h"

namespace fused_optim::ops {

// Refuses a tensor that is not floating point or complex.
StorageId storage_of(const Tensor& tensor);

StorageId weight_storage(const Tensor& param, uint32_t flags);

// Refuses a state that this parameter cannot have.
StorageId state_storage(const Tensor& state, const Tensor& param, uint32_t flags);

// Float32, or a complex number of two, as `tensor` is real or complex.
inline int32_t widened_dtype(const Tensor& tensor) {
  return tensor.is_complex() ? kTorch.complex64 : kTorch.float32;
}

// Refuses a gradient that this format cannot read.
bool is_narrow_grad(const Tensor& grad, const Tensor& param, FormatId format);

void expect_built(FormatId format, bool by_rows, const Tensor& param);

}  // namespace fused_optim::ops
