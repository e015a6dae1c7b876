// Hyperparameters, which come as Python numbers or as one-element tensors on any device.
#pragma once

#include "claims.h"
#include "core/settings.h"
#include "staging.h"

namespace fused_optim::host {

// A number as the caller gave it. The tensor, if there is one, is on a GPU or has yet to be read.
struct Given {
  double value = 0;
  const Tensor* tensor = nullptr;
  const Range* range = nullptr;  // null admits everything
  bool is_absent = false;        // an optional number that is None

  bool may_be_nonzero() const { return tensor || value != 0; }
};

// Refuses what is no real number, and a Python number outside the range.
Given read_number(const Object& object, const Label& label, const Range* range, Claims& claims);

void expect_in_range(double value, const Label& label, const Range& range);

// How a kernel on `device` gets at the number. A tensor on a GPU is not read, and so not checked,
// unless the kernel is on the CPU.
Number number_on(Device device, const Given& given, Staging& staging);

// A graph would replay whatever the host saw when it was captured.
void refuse_if_capturing(Device device, const Tensor& host_tensor);

}  // namespace fused_optim::host
