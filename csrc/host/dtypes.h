// The dtype of each state, and from a parameter's dtypes the format that serves it.
#pragma once

#include "request.h"

namespace fused_optim::host {

// Refuses a tensor that is not floating point or complex.
StorageId storage_of(const Tensor& tensor);

StorageId weight_storage(const Tensor& param, Precision precision);

// What an optimizer makes that state of, beside this parameter. Python asks for it too.
int32_t dtype_for(const State& state, const Tensor& param, Precision precision);

// Refuses a moment that this parameter cannot have, or that is not what its group asks for.
StorageId moment_storage(const State& state, const Tensor& moment, const Tensor& param,
                         Precision precision, const Request& request);

// Float32, or a complex number of two, as `tensor` is real or complex.
inline int32_t widened_dtype(const Tensor& tensor) {
  return tensor.is_complex() ? kTorch.complex64 : kTorch.float32;
}

inline int32_t arithmetic_dtype(const Tensor& param) {
  return real_dtype(param.dtype) == kTorch.float64 ? kTorch.float64 : kTorch.float32;
}

// Refuses a format that the rule lacks. Gives the 16-bit gradient that its kernel can read.
StorageId expect_built(KernelId kernel, const Tensor& param);

StorageId grad_storage(const Tensor& grad, const Tensor& param, KernelId kernel);

}  // namespace fused_optim::host
