// Proves that no byte that a step writes is reached twice.
#pragma once

#include "tensor.h"

namespace fused_optim::ops {

class OverlapCheck {
 public:
  explicit OverlapCheck(size_t expected) { claims_.reserve(expected); }

  // The tensor must outlive the check.
  void add(const Tensor& tensor, bool written) {
    if (tensor.numel == 0) return;
    if (written && !tensor.contiguous) refuse_self_overlap(tensor);
    claims_.emplace_back(tensor, written);
  }

  void finish() const;

 private:
  // Devices share one address space, so addresses alone tell tensors apart.
  struct Claim {
    Claim(const Tensor& tensor, bool written)
        : begin(uintptr_t(tensor.data)),
          end(begin + tensor.extent),
          tensor(&tensor),
          written(written) {}
    uintptr_t begin, end;
    const Tensor* tensor;
    bool written;
  };

  static void refuse_self_overlap(const Tensor& tensor);
  std::vector<uint32_t> order_by_address() const;

  std::vector<Claim> claims_;
};

}  // namespace fused_optim::ops
