#include "torch_internals.h"

#include <dlfcn.h>

#include "errors.h"

namespace fused_optim::host {
namespace {

// The dispatcher takes longer to box a tensor than a step takes to validate it, so the library
// reads Python's tensors itself. From torch 2.14 on, this function gives a handle for one.
AOTITorchError (*handle_from_object)(void*, AtenTensorHandle*) = nullptr;

// Later versions of torch can tell these of a handle. Where they are null, Python is asked.
using Question = AOTITorchError (*)(AtenTensorHandle, bool*);
Question is_neg = nullptr, is_inference_tensor = nullptr;

// Older torch has no such function, and it doubles the host's time. So on the versions that
// _torch_internals.py lists, memory is read instead. A tensor's Python object holds a pointer to
// its TensorImpl right after its header, and a handle is the address of such a pointer. The
// TensorImpl points to its storage, and ends in the number of dimensions, the sizes, the strides, a
// few more numbers and the dispatch keys.
constexpr int kStorageWord = 2, kStorageDataWord = 2, kStorageOwnerWord = 4, kStorageBytesWord = 6;
constexpr int kInlineDims = 5, kWordsAfterStrides = 4;
struct {
  int dim_word, keys_word;
  uint64_t lazy_keys, normal_keys;
} layout;

PyObject *tensor_type, *parameter_type, *scalar_maker;

const uint64_t* impl_of(AtenTensorHandle handle) {
  return *reinterpret_cast<const uint64_t* const*>(handle);
}

AtenTensorHandle handle_inside(const Object& tensor) {
  return reinterpret_cast<AtenTensorHandle>(tensor.after_header());
}

// Checks the layout on a sample, and follows no pointer that torch does not confirm.
bool learn_layout(const Object& facts) {
  const auto fact = [&](const char* name) { return facts.attribute(Name(name)).integer(); };
  layout = {0, 0, fact("lazy_keys"), fact("normal_keys")};
  const AtenTensorHandle sample = handle_inside(facts.attribute(Name("sample")));
  const uint64_t* impl = impl_of(sample);
  if (uintptr_t(impl) != fact("sample_impl") || impl[kStorageWord] != fact("sample_storage")) {
    return false;
  }
  int64_t dim = 0, bytes = 0, *sizes = nullptr;
  void* data = nullptr;
  aoti_torch_get_dim(sample, &dim);
  aoti_torch_get_sizes(sample, &sizes);
  aoti_torch_get_storage_size(sample, &bytes);
  aoti_torch_get_data_ptr(sample, &data);
  layout.dim_word = int((uintptr_t(sizes) - uintptr_t(impl)) / sizeof(uint64_t)) - 1;
  layout.keys_word = layout.dim_word + 2 * kInlineDims + kWordsAfterStrides;

  constexpr int kImplWords = 26;  // torch asserts that a TensorImpl has no more
  const auto* storage = reinterpret_cast<const uint64_t*>(impl[kStorageWord]);
  return layout.dim_word > kStorageWord && layout.keys_word < kImplWords &&
         impl[layout.dim_word] == uint64_t(dim) && impl[layout.keys_word] == fact("sample_keys") &&
         storage[kStorageDataWord] == uintptr_t(data) &&
         storage[kStorageBytesWord] == uint64_t(bytes);
}

bool ask(const TensorObject& tensor, Question question, const Name& method) {
  bool answer = false;
  if (question && question(tensor.handle(), &answer) == AOTI_TORCH_SUCCESS) return answer;
  return tensor.object().call(method).is_true();
}

// These give `sink` the number of dimensions first. It returns whether to go on.
template <class Sink>
bool fingerprint_from_memory(const Object& tensor, Sink sink) {
  const uint64_t *impl = impl_of(handle_inside(tensor)), *dim = impl + layout.dim_word;
  const auto* storage = reinterpret_cast<const uint64_t*>(impl[kStorageWord]);
  if (!storage || *dim > kInlineDims || !sink(*dim)) return false;
  bool same = true;
  for (uint64_t d = 1; d <= *dim; ++d) same = same && sink(dim[d]) && sink(dim[kInlineDims + d]);
  for (int i = 1; i <= kWordsAfterStrides; ++i) same &= sink(dim[2 * kInlineDims + i]);
  for (int i : {kStorageDataWord, kStorageOwnerWord, kStorageBytesWord}) same &= sink(storage[i]);
  return same;
}

// The shim does not tell of a lazy sign. A view that has one is another Python object, though.
// Devices share one address space, so the address of the data also tells the device.
template <class Sink>
bool fingerprint_from_shim(const Object& tensor, Sink sink) {
  const TensorObject source(tensor);
  const AtenTensorHandle handle = source.handle();
  int32_t tensor_layout = 0, dtype = 0;
  int64_t dim = 0, bytes = 0, *sizes = nullptr, *strides = nullptr;
  void* data = nullptr;
  aoti_torch_get_layout(handle, &tensor_layout);
  aoti_torch_get_dim(handle, &dim);
  if (tensor_layout != aoti_torch_layout_strided() || dim > kInlineDims || !sink(dim) ||
      aoti_torch_get_dtype(handle, &dtype) || aoti_torch_get_sizes(handle, &sizes) ||
      aoti_torch_get_strides(handle, &strides) || aoti_torch_get_storage_size(handle, &bytes) ||
      aoti_torch_get_data_ptr(handle, &data)) {
    return false;
  }
  bool same = true;
  for (int64_t fact : {int64_t(dtype), bytes, intptr_t(data), intptr_t(tensor.raw())})
    same &= sink(fact);
  for (int64_t d = 0; d < dim; ++d) same = same && sink(sizes[d]) && sink(strides[d]);
  return same;
}

template <class Sink>
bool fingerprint(const Object& tensor, Sink sink) {
  if (!is_plain_tensor(tensor)) return false;
  return handle_from_object ? fingerprint_from_shim(tensor, sink)
                            : fingerprint_from_memory(tensor, sink);
}

}  // namespace

void bind_to_torch(const Object& facts) {
  Object::header_bytes = facts.attribute(Name("header_bytes")).integer();
  tensor_type = facts.attribute(Name("tensor_type")).release();
  parameter_type = facts.attribute(Name("parameter_type")).release();
  scalar_maker = facts.attribute(Name("new_scalar")).release();
  if (const Object known = facts.attribute(Name("layout")); known && learn_layout(known)) return;
  // Looked up by name, so that the library still loads on older torch.
  is_neg = reinterpret_cast<Question>(dlsym(RTLD_DEFAULT, "torch_is_neg"));
  is_inference_tensor = reinterpret_cast<Question>(dlsym(RTLD_DEFAULT, "torch_is_inference"));
  handle_from_object = reinterpret_cast<decltype(handle_from_object)>(
      dlsym(RTLD_DEFAULT, "torch_tensor_from_pyobject"));
  if (!handle_from_object) {
    throw Error{"fused-optim cannot read the tensors of this build of torch; use 2.14 or newer"};
  }
}

bool is_plain_tensor(const Object& object) {
  const PyObject* type = object.type();
  return type == tensor_type || type == parameter_type;
}

bool is_tensor(const Object& object) { return is_plain_tensor(object) || object.is_a(tensor_type); }

Object local_tensor(const Object& tensor) {
  // The public to_local() goes through autograd, and takes longer than a small step.
  static const Name kLocal("_local_tensor");
  if (!tensor || is_plain_tensor(tensor)) return tensor;
  if (PyObject* local = PyObject_GetAttr(tensor.raw(), kLocal.object)) return Object::owned(local);
  PyErr_Clear();
  return tensor;
}

Object new_scalar(const Object& like, bool is_double) {
  return Object::owned(PyObject_CallFunction(scalar_maker, "Oi", like.raw(), int(is_double)));
}

bool append_fingerprint(const Object& tensor, std::vector<uint64_t>& words) {
  return fingerprint(tensor, [&](uint64_t word) { return words.push_back(word), true; });
}

bool has_fingerprint(const Object& tensor, const uint64_t*& next) {
  const uint64_t* own = next;
  const bool same = fingerprint(tensor, [&](uint64_t word) { return *own++ == word; });
  next = own;
  return same;
}

// Metadata is three dependent loads away: the Python object, the TensorImpl and the storage.
void prefetch_after(const std::vector<Object>& tensors, size_t index) {
  constexpr size_t kAhead = 4, kLineWords = 8;
  if (index + 3 * kAhead >= tensors.size()) return;
  __builtin_prefetch(tensors[index + 3 * kAhead].raw());
  if (handle_from_object) return;
  if (const Object& later = tensors[index + 2 * kAhead]; is_plain_tensor(later)) {
    const uint64_t* impl = impl_of(handle_inside(later));
    for (size_t line = 0; line < 4; ++line) __builtin_prefetch(impl + line * kLineWords);
  }
  if (const Object& sooner = tensors[index + kAhead]; is_plain_tensor(sooner)) {
    // After the storage comes the autograd record, which holds a parameter's gradient.
    const uint64_t* impl = impl_of(handle_inside(sooner));
    const auto prefetch = [](uint64_t address) {
      __builtin_prefetch(reinterpret_cast<void*>(address));
    };
    prefetch(impl[kStorageWord] + kStorageDataWord * sizeof(uint64_t));
    prefetch(impl[kStorageWord] + kStorageBytesWord * sizeof(uint64_t));
    prefetch(impl[kStorageWord + 1]);
  }
}

TensorObject::TensorObject(Object tensor) : object_(std::move(tensor)) {
  if (!handle_from_object) {
    handle_ = handle_inside(object_);
  } else if (handle_from_object(object_.raw(), &handle_) == AOTI_TORCH_SUCCESS) {
    owned_.reset(handle_);
  } else {
    throw Error{"torch failed to give a tensor's handle"};
  }
}

bool TensorObject::is_lazy(bool is_complex, bool has_data) const {
  if (!handle_from_object) return impl_of(handle_)[layout.keys_word] & layout.lazy_keys;
  // Nothing public tells the gradient of sgn() from a tensor that lacks its data.
  static const Name kIsNeg("is_neg"), kIsConj("is_conj"), kIsZero("_is_zerotensor");
  return ask(*this, is_neg, kIsNeg) || (is_complex && object_.call(kIsConj).is_true()) ||
         (!has_data && object_.call(kIsZero).is_true());
}

bool TensorObject::is_inference() const {
  if (!handle_from_object) return !(impl_of(handle_)[layout.keys_word] & layout.normal_keys);
  static const Name kIsInference("is_inference");
  return ask(*this, is_inference_tensor, kIsInference);
}

}  // namespace fused_optim::host
