// Dense copies of the tensors that a kernel cannot take as they are.
#pragma once

#include "tensor.h"

namespace fused_optim::ops {

class Staging {
 public:
  // The tensor's data if it has this form, and otherwise that of a copy that has.
  // Null strides stand for contiguous ones.
  void* data(const Tensor& tensor, const int64_t* strides, int32_t dtype, Device device,
             bool written) {
    const bool fits = tensor.dtype == dtype && tensor.device == device &&
                      tensor.has_strides(strides) && !tensor.misaligned;
    return fits || tensor.numel == 0 ? tensor.data : copy(tensor, strides, dtype, device, written);
  }

  void* zeroed_bytes(int64_t bytes, Device device);

  // Copies the written ones back.
  void finish() const;

 private:
  void* copy(const Tensor& tensor, const int64_t* strides, int32_t dtype, Device device,
             bool written);

  struct Copy {
    Handle dense;
    Handle original;  // null unless written
  };
  std::vector<Copy> copies_;
};

}  // namespace fused_optim::ops
