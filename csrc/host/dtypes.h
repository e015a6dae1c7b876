// From a parameter's dtypes and options to the format that serves it.
#pragma once

#include "request.h"

namespace fused_optim::host {

// Refuses a tensor that is not floating point or complex.
StorageId storage_of(const Tensor& tensor);

StorageId weight_storage(const Tensor& param, const Group& group);

// Refuses a moment that this parameter cannot have, or that is not what its group asks for.
StorageId moment_storage(const Tensor& moment, const Tensor& param, const Group& group,
                         const Request& request);

// Float32, or a complex number of two, as `tensor` is real or complex.
inline int32_t widened_dtype(const Tensor& tensor) {
  return tensor.is_complex() ? kTorch.complex64 : kTorch.float32;
}

// Refuses a gradient that this kernel cannot read.
bool is_narrow_grad(const Tensor& grad, const Tensor& param, KernelId kernel);

void expect_built(KernelId kernel, const Tensor& param);

// Whether the format rounds stochastically.
bool is_noisy(FormatId format);

}  // namespace fused_optim::host
