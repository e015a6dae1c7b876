// All that the library knows of torch beyond its stable ABI of version 2.10, with the reasons.
// _torch_internals.py does the same for the Python side.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <memory>
#include <vector>

#include "python.h"

namespace fused_optim::host {

struct DeleteHandle {
  void operator()(AtenTensorHandle handle) const { aoti_torch_delete_tensor_object(handle); }
};
using Handle = std::unique_ptr<AtenTensorOpaque, DeleteHandle>;

// Takes the `TorchFacts` of _torch_internals.py. It comes before any other call.
void bind_to_torch(const Object& facts);

bool is_tensor(const Object& object);

// Whether it is exactly a Tensor or a Parameter. A subclass may want to see what is done to it.
bool is_plain_tensor(const Object& object);

// A DTensor's shard, and any other tensor as it is.
Object local_tensor(const Object& tensor);

// A 0-d tensor on the device of `like`, or on the CPU if that is None.
Object new_scalar(const Object& like, bool is_double);

// A fingerprint is a few numbers that change whenever a tensor's memory, shape, strides, dtype,
// device or kind does. They are quicker to read than those facts, and mean nothing by themselves.
// Only a plain tensor with storage and up to five dimensions has one.
bool append_fingerprint(const Object& tensor, std::vector<uint64_t>& words);
// Compares with the fingerprint at `next`, and moves past it.
bool has_fingerprint(const Object& tensor, const uint64_t*& next);

// Starts to load the metadata of the tensors after `index`. Objects that are no tensors do no harm.
void prefetch_after(const std::vector<Object>& tensors, size_t index);

// A Python tensor, and a handle through which torch's stable ABI describes it.
class TensorObject {
 public:
  explicit TensorObject(Object tensor);

  const Object& object() const { return object_; }
  AtenTensorHandle handle() const { return handle_; }

  // Whether its memory does not hold its values: torch negates, conjugates and zeroes lazily.
  bool is_lazy(bool is_complex, bool has_data) const;
  bool is_inference() const;

 private:
  Object object_;
  Handle owned_;
  AtenTensorHandle handle_ = nullptr;
};

}  // namespace fused_optim::host
