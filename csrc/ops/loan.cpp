#include "loan.h"

#include <algorithm>

#include "ops.h"

// From Python's stable ABI. Weak, because a process without Python may load the ops.
extern "C" {
__attribute__((weak, visibility("default"))) ptrdiff_t PyTuple_Size(void*);
__attribute__((weak, visibility("default"))) void* PyTuple_GetItem(void*, ptrdiff_t);
}

namespace fused_optim::ops {
namespace {

// The start of a tensor's Python object. A handle is the address of a pointer like `impl`.
struct TensorObject {
  int64_t references;
  int64_t type;
  const int64_t* impl;
};

// torch asserts that a TensorImpl is no longer. The search ends at the keys, inside it.
constexpr int64_t kImplWords = 26;

// Python's lock must be held.
class Tuple {
 public:
  explicit Tuple(int64_t address) : object_(reinterpret_cast<void*>(address)) {}
  size_t size() const { return PyTuple_Size(object_); }
  Tuple tuple(size_t index) const { return Tuple(int64_t(PyTuple_GetItem(object_, index))); }
  TensorObject& tensor(size_t index) const {
    return *static_cast<TensorObject*>(PyTuple_GetItem(object_, index));
  }

 private:
  void* object_;
};

bool contains(const std::vector<int64_t>& values, int64_t value) {
  return std::find(values.begin(), values.end(), value) != values.end();
}

}  // namespace

TensorList lent_or_given(int64_t loan, int place, const std::vector<Handle>& given) {
  TensorList handles(given.size());
  for (size_t i = 0; i < handles.size(); ++i) handles[i] = given[i].get();
  if (loan == 0) return handles;

  const Tuple lent = Tuple(loan).tuple(place);
  handles.resize(lent.size());
  for (size_t i = 0; i < handles.size(); ++i) {
    handles[i] = reinterpret_cast<AtenTensorHandle>(&lent.tensor(i).impl);
  }
  return handles;
}

void find_dispatch_keys(StableIValue* stack, uint64_t, uint64_t) {
  Arguments arguments(stack);
  const std::vector<Handle> samples = arguments.tensors();
  const Tuple objects(arguments.value<int64_t>());
  const std::vector<int64_t> keys = arguments.list<int64_t>();
  InterpreterLock lock;
  lock.take();
  expect_length("objects", objects.size(), samples.size());
  expect_length("keys", keys.size(), samples.size());

  // No pointer is followed unless the object and torch's own handle agree on it.
  const auto holds_keys = [&](int64_t word) {
    for (size_t i = 0; i < samples.size(); ++i) {
      const int64_t* impl = *reinterpret_cast<const int64_t* const*>(samples[i].get());
      if (objects.tensor(i).impl != impl || impl[word] != keys[i]) return false;
    }
    return true;
  };
  int64_t word = 0;
  while (word < kImplWords && !holds_keys(word)) ++word;
  stack[0] = torch::stable::detail::from(word < kImplWords ? word : int64_t(-1));
}

void are_plain(StableIValue* stack, uint64_t, uint64_t) {
  Arguments arguments(stack);
  const Tuple loan(arguments.value<int64_t>());
  const int64_t keys_word = arguments.value<int64_t>();
  const std::vector<int64_t> types = arguments.list<int64_t>();
  const std::vector<int64_t> keys = arguments.list<int64_t>();
  InterpreterLock lock;
  lock.take();

  bool plain = true;
  for (size_t place = 0; plain && place < loan.size(); ++place) {
    const Tuple tensors = loan.tuple(place);
    for (size_t i = 0, size = tensors.size(); plain && i < size; ++i) {
      const TensorObject& object = tensors.tensor(i);
      plain = contains(types, object.type) && contains(keys, object.impl[keys_word]);
    }
  }
  stack[0] = torch::stable::detail::from(plain);
}

}  // namespace fused_optim::ops
