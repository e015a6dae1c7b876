#include "loan.h"

#include "ops.h"

// From Python's stable ABI. Weak, because a process without Python may load the ops.
#pragma GCC visibility push(default)
extern "C" {
__attribute__((weak)) ptrdiff_t PyTuple_Size(void*);
__attribute__((weak)) void* PyTuple_GetItem(void*, ptrdiff_t);
__attribute__((weak)) long long PyLong_AsLongLong(void*);
__attribute__((weak)) double PyFloat_AsDouble(void*);
__attribute__((weak)) void* PyErr_Occurred();
__attribute__((weak)) void PyErr_Clear();
}
#pragma GCC visibility pop

namespace fused_optim::ops {
namespace {

// The start of a tensor's Python object. A handle is the address of a pointer like `impl`.
struct TensorObject {
  int64_t references;
  int64_t type;
  const int64_t* impl;
};

}  // namespace

Loan::Loan(StableIValue* stack)
    : tuples_(reinterpret_cast<void*>(Arguments(stack).value<int64_t>())) {
  lock_.take();
  facts_ = integers();
}

template <class T, class Convert>
std::vector<T> Loan::next_tuple(Convert convert) {
  if (!plain_) return {};
  void* tuple = PyTuple_GetItem(tuples_, taken_++);
  std::vector<T> items(PyTuple_Size(tuple));
  for (size_t i = 0; i < items.size(); ++i) items[i] = convert(PyTuple_GetItem(tuple, i));
  // A number that does not convert gets its message from the dispatcher.
  if (PyErr_Occurred()) {
    PyErr_Clear();
    plain_ = false;
  }
  return items;
}

TensorList Loan::tensors() {
  return TensorList(next_tuple<AtenTensorHandle>([&](void* item) {
    auto& object = *static_cast<TensorObject*>(item);
    const bool is_tensor =
        object.type == facts_[kTensorType] || object.type == facts_[kParameterType];
    const int64_t keys = is_tensor ? object.impl[facts_[kKeysWord]] : 0;
    if (keys != facts_[kCpuKeys] && keys != facts_[kCudaKeys]) plain_ = false;
    return reinterpret_cast<AtenTensorHandle>(&object.impl);
  }));
}

std::vector<int64_t> Loan::integers() { return next_tuple<int64_t>(PyLong_AsLongLong); }

std::vector<double> Loan::reals() { return next_tuple<double>(PyFloat_AsDouble); }

bool Loan::close() {
  lock_.release();
  return plain_;
}

void find_dispatch_keys(StableIValue* stack, uint64_t, uint64_t) {
  Arguments arguments(stack);
  const TensorList samples = arguments.tensors();
  const std::vector<int64_t> objects = arguments.integers();
  const std::vector<int64_t> keys = arguments.integers();
  expect_length("objects", objects.size(), samples.size());
  expect_length("keys", keys.size(), samples.size());

  // No pointer is followed unless the object and torch's own handle agree on it.
  const auto holds_keys = [&](int64_t word) {
    for (size_t i = 0; i < samples.size(); ++i) {
      const int64_t* impl = reinterpret_cast<const TensorObject*>(objects[i])->impl;
      if (impl != impl_of(samples[i]) || impl[word] != keys[i]) return false;
    }
    return true;
  };
  int64_t word = 0;
  while (word < kImplWords && !holds_keys(word)) ++word;
  stack[0] = torch::stable::detail::from(word < kImplWords ? word : int64_t(-1));
}

}  // namespace fused_optim::ops
