#include "numbers.h"

#include <cstdio>

#include "backends.h"

namespace fused_optim::host {

void expect_in_range(double value, const Label& label, const Range& range) {
  if (value >= range.lowest && !(value >= range.beyond)) return;
  char text[32];
  snprintf(text, sizeof(text), "%.9g", value);
  label.refuse(range.description, text);
}

Given read_number(const Object& object, const Label& label, const Range* range, Claims& claims) {
  if (object.type() != &PyFloat_Type && is_tensor(object)) {
    const Tensor& tensor = claims.claim(local_tensor(object), label, false);
    tensor.expect_one_element();
    if (tensor.is_complex()) label.refuse("a real number", dtype_name(tensor.dtype));
    return {0, &tensor, range};
  }
  const double value = PyFloat_AsDouble(object.raw());
  if (value == -1 && PyErr_Occurred()) {
    if (!PyErr_ExceptionMatches(PyExc_TypeError)) throw PythonError();
    PyErr_Clear();
    label.refuse("a number or a tensor", object.type_name(), PyExc_TypeError);
  }
  if (range) expect_in_range(value, label, *range);
  return {value};
}

Number number_on(Device device, const Given& given, Staging& staging) {
  if (!given.tensor) return Number::of(given.value);
  const Tensor& tensor = *given.tensor;
  const Device home = tensor.device.is_cpu() ? tensor.device : device;
  const bool single = tensor.dtype == kTorch.float32;
  const void* data = staging.read(tensor, single ? kTorch.float32 : kTorch.float64, home);
  const Number pointer{uintptr_t(data), single ? Source::kFloatPointer : Source::kDoublePointer};
  if (!home.is_cpu()) return pointer;
  refuse_if_capturing(device, tensor);
  if (given.range) expect_in_range(pointer.read(), tensor.label, *given.range);
  return Number::of(pointer.read());
}

void refuse_if_capturing(Device device, const Tensor& host_tensor) {
  if (!is_capturing(device)) return;
  host_tensor.label.refuse("device " + device.name() + " while a CUDA graph is captured", "cpu");
}

}  // namespace fused_optim::host
