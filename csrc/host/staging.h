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

  void* zeroed_bytes(int64_t bytes, Device device);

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

  // A multiple of what any access must be aligned to.
  int64_t bytes() const;
  void fill(void* buffer) const;
  void write_back(void* buffer) const;
};

}  // namespace fused_optim::host
