// The tensors of one argument, whether they came through the dispatcher or are lent.
#pragma once

#include "tensor.h"

namespace fused_optim::ops {

// torch asserts that a TensorImpl has no more words than this.
constexpr int kImplWords = 26;

// Only once find_dispatch_keys has shown that a handle leads there.
inline const int64_t* impl_of(AtenTensorHandle handle) {
  return *reinterpret_cast<const int64_t* const*>(handle);
}

class TensorList {
 public:
  explicit TensorList(std::vector<Handle> owned) : owned_(std::move(owned)) {
    handles_.reserve(owned_.size());
    for (const Handle& handle : owned_) handles_.push_back(handle.get());
  }
  explicit TensorList(std::vector<AtenTensorHandle> lent) : handles_(std::move(lent)) {}

  size_t size() const { return handles_.size(); }
  bool empty() const { return handles_.empty(); }
  bool is_lent() const { return owned_.size() < handles_.size(); }

  AtenTensorHandle operator[](size_t index) const {
    if (is_lent()) prefetch_after(index);
    return handles_[index];
  }

 private:
  // Metadata is three dependent loads away: the handle, the TensorImpl and the storage. A prefetch
  // of a wrong address does no harm.
  void prefetch_after(size_t index) const {
    constexpr int kLineWords = 8, kStorageWord = 2;
    if (index + 6 >= size()) return;
    __builtin_prefetch(handles_[index + 6]);
    const int64_t* impl = impl_of(handles_[index + 4]);
    for (int word = 0; word < kImplWords; word += kLineWords) __builtin_prefetch(impl + word);
    const int64_t storage = impl_of(handles_[index + 2])[kStorageWord];
    __builtin_prefetch(reinterpret_cast<const int64_t*>(storage));
    __builtin_prefetch(reinterpret_cast<const int64_t*>(storage + kLineWords * sizeof(int64_t)));
  }

  std::vector<Handle> owned_;
  std::vector<AtenTensorHandle> handles_;
};

}  // namespace fused_optim::ops
