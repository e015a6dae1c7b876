#include "staging.h"

#include "core/portable.h"

namespace fused_optim::host {
namespace {

// A bare view of memory, so that autograd can neither record a copy nor refuse it.
Handle view(void* data, const Tensor& like, const int64_t* strides, int32_t dtype, Device device) {
  const std::vector<int64_t> contiguous = contiguous_strides(like.sizes, like.dim);
  AtenTensorHandle handle = nullptr;
  check(aoti_torch_create_tensor_from_blob(data, like.dim, like.sizes,
                                           strides ? strides : contiguous.data(), 0, dtype,
                                           device.type, device.index, &handle),
        "view a tensor");
  return Handle(handle);
}

Handle view(const Tensor& tensor, Device device) {
  return view(tensor.data, tensor, tensor.strides, tensor.dtype, device);
}

Handle original(const ArrayCopy& copy, Device device) {
  return copy.stand_in ? view(copy.stand_in, copy.tensor, nullptr, copy.dtype, device)
                       : view(copy.tensor, device);
}

}  // namespace

void* Staging::copy(const Tensor& tensor, int32_t dtype, Device device) {
  const Handle& dense = copies_.emplace_back(allocate(tensor.sizes, tensor.dim, dtype, device));
  // The host reads a copy on the CPU at once, and may reuse a source on the CPU at once.
  const bool waits = device.is_cpu() || tensor.device.is_cpu();
  if (aoti_torch_copy_(dense.get(), view(tensor, tensor.device).get(), !waits)) {
    tensor.label.refuse(
        "a tensor that can be copied to " + dtype_name(dtype) + " on " + device.name(),
        dtype_name(tensor.dtype) + " on " + tensor.device.name());
  }
  return data_of(dense);
}

void* Staging::zeroed_bytes(int64_t count, Device device) {
  void* const data = bytes(count, device);
  check(aoti_torch_zero_(copies_.back().get()), "clear a mask");
  return data;
}

int64_t ArrayCopy::bytes() const {
  constexpr int64_t kAlignment = 256;
  const int64_t exact = tensor.numel * int64_t(aoti_torch_dtype_element_size(dtype));
  return ceil_div(exact, kAlignment) * kAlignment;
}

void ArrayCopy::fill(void* buffer, Device device) const {
  check(aoti_torch_copy_(view(buffer, tensor, strides, dtype, device).get(),
                         original(*this, device).get(), true),
        "copy a tensor");
}

void ArrayCopy::write_back(void* buffer, Device device) const {
  if (!written) return;
  check(aoti_torch_copy_(original(*this, device).get(),
                         view(buffer, tensor, strides, dtype, device).get(), true),
        "copy a tensor back");
}

}  // namespace fused_optim::host
