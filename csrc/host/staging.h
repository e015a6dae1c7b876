// Dense copies of the tensors that a kernel cannot take as they are.
#pragma once

#include "tensor.h"

namespace fused_optim::host {

// Copies that are only read, and live as long as this does: numbers, masks and indices.
class Staging {
 public:
  // The tensor's data if it is contiguous, with this dtype and device; otherwise that of a copy.
  void* read(const Tensor& tensor, int32_t dtype, Device device) {
    const bool fits =
        tensor.dtype == dtype && tensor.device == device && tensor.contiguous && !tensor.misaligned;
    return fits || tensor.numel == 0 ? tensor.data : copy(tensor, dtype, device);
  }

  void* bytes(int64_t count, Device device) {
    return data_of(copies_.emplace_back(allocate_bytes(count, device)));
  }
  void* zeroed_bytes(int64_t count, Device device);

 private:
  void* copy(const Tensor& tensor, int32_t dtype, Device device);

  std::vector<Handle> copies_;
};

// A copy of one of a parameter's arrays, in a buffer that all parameters of a step take turns at.
struct ArrayCopy {
  int array;
  const Tensor& tensor;
  const int64_t* strides;  // null for contiguous ones
  int32_t dtype;
  bool written;
  // If set, this row-major array of `dtype` is copied, and the tensor only lends its shape.
  void* stand_in = nullptr;

  // A multiple of what any access must be aligned to.
  int64_t bytes() const;
  // `device` is the buffer's. A state in pinned memory is copied by that device too, in its order.
  void fill(void* buffer, Device device) const;
  void write_back(void* buffer, Device device) const;
};

}  // namespace fused_optim::host
