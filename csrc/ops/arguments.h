// Takes an op's arguments off the dispatcher's stack, in the order of its schema.
// It does what TORCH_BOX does, less a reference-counted allocation for every tensor.
#pragma once

#include <torch/csrc/stable/stableivalue_conversions.h>

#include "tensor_list.h"

namespace fused_optim::ops {

// An op owns its arguments, so it must take them all before it can fail.
class Arguments {
 public:
  explicit Arguments(StableIValue* stack) : next_(stack) {}

  template <class T>
  T value() {
    return torch::stable::detail::to<T>(*next_++);
  }

  // A list of none or one.
  TensorList optional_tensor() {
    std::vector<Handle> handles;
    if (const auto given = value<std::optional<AtenTensorHandle>>()) handles.emplace_back(*given);
    return TensorList(std::move(handles));
  }

  TensorList tensors() { return TensorList(list<Handle, AtenTensorHandle>()); }
  std::vector<int64_t> integers() { return list<int64_t>(); }
  std::vector<double> reals() { return list<double>(); }

 private:
  template <class T, class Stored = T>
  std::vector<T> list() {
    const auto handle = value<StableListHandle>();
    size_t size = 0;
    torch_list_size(handle, &size);
    std::vector<T> items;
    items.reserve(size);
    for (size_t i = 0; i < size; ++i) {
      StableIValue item = 0;
      torch_list_get_item(handle, i, &item);
      items.emplace_back(torch::stable::detail::to<Stored>(item));
    }
    torch_delete_list(handle);
    return items;
  }

  StableIValue* next_;
};

}  // namespace fused_optim::ops
