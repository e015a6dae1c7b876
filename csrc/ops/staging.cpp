#include "staging.h"

namespace fused_optim::ops {

void* Staging::copy(const Tensor& tensor, const int64_t* strides, int32_t dtype, Device device,
                    bool written) {
  // A bare view of the memory, so that autograd can neither record the copies nor refuse them.
  AtenTensorHandle view = nullptr;
  check(aoti_torch_create_tensor_from_blob(tensor.data, tensor.dim, tensor.sizes, tensor.strides, 0,
                                           tensor.dtype, tensor.device.type, tensor.device.index,
                                           &view),
        "view a tensor");
  Handle original(view);
  Handle dense = allocate(tensor.sizes, strides, tensor.dim, dtype, device);
  // The host reads a copy on the CPU at once, and may reuse a source on the CPU at once.
  const bool waits = device.is_cpu() || tensor.device.is_cpu();
  if (aoti_torch_copy_(dense.get(), original.get(), !waits)) {
    tensor.label.refuse(
        "a tensor that can be copied to " + dtype_name(dtype) + " on " + device.name(),
        dtype_name(tensor.dtype) + " on " + tensor.device.name());
  }
  copies_.push_back({std::move(dense), written ? std::move(original) : nullptr});
  return data_of(copies_.back().dense);
}

void* Staging::zeroed_bytes(int64_t bytes, Device device) {
  copies_.push_back({allocate_bytes(bytes, device), nullptr});
  check(aoti_torch_zero_(copies_.back().dense.get()), "clear a mask");
  return data_of(copies_.back().dense);
}

void Staging::finish() const {
  for (const Copy& copy : copies_) {
    if (copy.original)
      check(aoti_torch_copy_(copy.original.get(), copy.dense.get(), 1), "copy back");
  }
}

}  // namespace fused_optim::ops
