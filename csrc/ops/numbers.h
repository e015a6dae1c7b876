// Hyperparameters, which come as floats or as one-element tensors on any device.
#pragma once

#include "core/job.h"
#include "staging.h"

namespace fused_optim::ops {

struct Range {
  double lowest;
  double beyond;
  const char* description;  // null admits everything
};

constexpr Range kAnyNumber{0, 0, nullptr};
constexpr Range kNonNegative{0, INFINITY, "a finite number >= 0"};

// How a kernel on one device gets at numbers.
class NumberReader {
 public:
  NumberReader(Device device, Staging& staging);

  // Without a tensor, `value` is the number. A tensor on a GPU is not read, and so not checked,
  // unless the kernel is on the CPU.
  Number read(double value, const Tensor* tensor, Label label, const Range& range) const;

  // A graph would replay whatever the host saw when it was captured.
  void refuse_if_capturing(const Tensor& host_tensor) const;

 private:
  Device device_;
  Staging& staging_;
};

}  // namespace fused_optim::ops
