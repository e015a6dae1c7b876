// Proves that no byte that a step writes is reached twice.
#pragma once

#include <optional>

#include "tensor.h"

namespace fused_optim::host {

// The range of a tensor's bytes. Devices share one address space, so that alone tells tensors
// apart.
struct Claim {
  uintptr_t begin, end;
  const Tensor* tensor;
  bool written;
};

class WrittenRanges {
 public:
  bool meet(const Tensor& tensor) const;

 private:
  friend class OverlapCheck;
  std::vector<std::pair<uintptr_t, uintptr_t>> ranges_;  // by address
};

class OverlapCheck {
 public:
  explicit OverlapCheck(size_t expected) { claims_.reserve(expected); }

  // The tensor must outlive the check.
  void add(const Tensor& tensor, bool written) {
    if (tensor.numel == 0) return;
    if (written && !tensor.contiguous) refuse_self_overlap(tensor);
    const uintptr_t begin = uintptr_t(tensor.data);
    claims_.push_back({begin, begin + tensor.extent, &tensor, written});
  }

  const std::vector<Claim>& claims() const { return claims_; }

  // Refuses an overlap. Returns the written ranges, unless some are interleaved with others.
  std::optional<WrittenRanges> finish() const;

 private:
  static void refuse_self_overlap(const Tensor& tensor);

  std::vector<Claim> claims_;
};

}  // namespace fused_optim::host
