#include "numbers.h"

#include <cstdio>

#include "backends.h"

namespace fused_optim::ops {

NumberReader::NumberReader(Device device, Staging& staging) : device_(device), staging_(staging) {}

Number NumberReader::read(double value, const Tensor* tensor, Label label,
                          const Range& range) const {
  if (tensor) {
    tensor->expect_one_element();
    if (tensor->is_complex()) label.refuse("a real number", dtype_name(tensor->dtype));
    const Device home = tensor->device.is_cpu() ? tensor->device : device_;
    const bool single = tensor->dtype == kTorch.float32;
    const void* data =
        staging_.data(*tensor, nullptr, single ? kTorch.float32 : kTorch.float64, home, false);
    const Number pointer{uintptr_t(data), single ? Source::kFloatPointer : Source::kDoublePointer};
    if (!home.is_cpu()) return pointer;
    refuse_if_capturing(*tensor);
    value = pointer.read();
  }
  if (range.description && !(value >= range.lowest && value < range.beyond)) {
    char text[32];
    snprintf(text, sizeof(text), "%.9g", value);
    label.refuse(range.description, text);
  }
  return Number::of(value);
}

void NumberReader::refuse_if_capturing(const Tensor& host_tensor) const {
  if (!is_capturing(device_)) return;
  host_tensor.label.refuse("device " + device_.name() + " while a CUDA graph is captured", "cpu");
}

}  // namespace fused_optim::ops
