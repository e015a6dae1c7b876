#include "tensor.h"

#include <torch/csrc/stable/stableivalue_conversions.h>

#include <algorithm>
#include <cstdlib>

namespace fused_optim::ops {
namespace {

#ifdef CUDA_KERNEL
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

int32_t item_bytes_of(int32_t dtype) {
  if (dtype == kTorch.float32) return 4;
  if (dtype == kTorch.bfloat16) return 2;
  return int32_t(aoti_torch_dtype_element_size(dtype));
}

}  // namespace

const TorchIds kTorch = {
    aoti_torch_dtype_float64(),   aoti_torch_dtype_float32(),    aoti_torch_dtype_float16(),
    aoti_torch_dtype_bfloat16(),  aoti_torch_dtype_complex128(), aoti_torch_dtype_complex64(),
    aoti_torch_dtype_complex32(), aoti_torch_dtype_int8(),       aoti_torch_dtype_uint8(),
    aoti_torch_dtype_int16(),     aoti_torch_dtype_int32(),      aoti_torch_dtype_int64(),
    aoti_torch_dtype_bool(),      aoti_torch_device_type_cpu(),  aoti_torch_device_type_cuda(),
    aoti_torch_layout_strided(),  aoti_torch_layout_sparse_coo()};

// torch throws it: a release build has a C++ runtime of its own, which Python's side does not know.
void fail(const std::string& message) {
  aoti_torch_check(false, "fused_optim", "fused_optim", 0, message.c_str());
  std::abort();
}

std::string dtype_name(int32_t dtype) {
  const std::pair<int32_t, const char*> names[] = {
      {kTorch.float64, "float64"},
      {kTorch.float32, "float32"},
      {kTorch.float16, "float16"},
      {kTorch.bfloat16, "bfloat16"},
      {kTorch.complex64, "complex64"},
      {kTorch.complex128, "complex128"},
      {kTorch.complex32, "complex32"},
      {kTorch.int8, "int8"},
      {kTorch.uint8, "uint8"},
      {kTorch.int16, "int16"},
      {kTorch.int32, "int32"},
      {kTorch.int64, "int64"},
      {kTorch.boolean, "bool"},
      {aoti_torch_dtype_float8_e4m3fn(), "float8_e4m3fn"},
      {aoti_torch_dtype_float8_e5m2(), "float8_e5m2"}};
  for (const auto& [id, name] : names) {
    if (id == dtype) return name;
  }
  return "ScalarType " + std::to_string(dtype);
}

std::string Device::name() const {
  if (is_cpu()) return "cpu";
  if (type == kTorch.cuda) return "cuda:" + std::to_string(index);
  if (type == aoti_torch_device_type_meta()) return "meta";
  if (type == aoti_torch_device_type_mps()) return "mps";
  if (type == aoti_torch_device_type_xpu()) return "xpu";
  if (type == aoti_torch_device_type_privateuse1()) return "privateuseone";
  return "DeviceType " + std::to_string(type);
}

std::string Label::text() const {
  return index < 0 ? name : std::string(name) + "[" + std::to_string(index) + "]";
}

void Label::refuse(const std::string& expected, const std::string& got) const {
  fail(text() + ": expected " + expected + ", got " + got);
}

Tensor::Tensor(AtenTensorHandle handle, Label label) : handle(handle), label(label) {
  bool defined = false;
  aoti_torch_is_defined(handle, &defined);
  if (!defined) label.refuse("a tensor", "None");

  int32_t layout = 0;
  aoti_torch_get_layout(handle, &layout);
  if (layout != kTorch.strided) label.refuse("a dense tensor", "a sparse or other layout");

  aoti_torch_get_device_type(handle, &device.type);
  device.index = -1;
  if (!device.is_cpu()) {
    aoti_torch_get_device_index(handle, &device.index);
    if (device.type != kTorch.cuda) label.refuse("a CPU or CUDA tensor", "device " + device.name());
    if (!kHasCuda) label.refuse("a CPU tensor, as this build has no CUDA kernels", device.name());
  }

  void* pointer = nullptr;
  int64_t storage_bytes = 0, offset = 0;
  if (aoti_torch_get_dtype(handle, &dtype) | aoti_torch_get_dim(handle, &dim) |
      aoti_torch_get_sizes(handle, &sizes) | aoti_torch_get_strides(handle, &strides) |
      aoti_torch_get_storage_size(handle, &storage_bytes) |
      aoti_torch_get_storage_offset(handle, &offset)) {
    label.refuse("a tensor with sizes, strides and storage", "one without");
  }
  item_bytes = item_bytes_of(dtype);

  numel = 1;
  contiguous = true;
  int64_t last = 0;
  for (int64_t d = dim - 1; d >= 0; --d) {
    contiguous &= sizes[d] == 1 || strides[d] == numel;
    numel *= sizes[d];
    last += (sizes[d] - 1) * strides[d];
  }
  contiguous |= numel == 0;
  extent = numel == 0 ? 0 : (last + 1) * item_bytes;

  // FSDP frees a parameter by shrinking its storage.
  if (numel > 0 && offset * item_bytes + extent > storage_bytes) {
    label.refuse("a storage of " + std::to_string(offset * item_bytes + extent) + " bytes",
                 std::to_string(storage_bytes));
  }
  if (numel > 0 && (aoti_torch_get_data_ptr(handle, &pointer) || !pointer)) {
    label.refuse("a tensor with data", "one without");
  }
  misaligned = uintptr_t(pointer) & (item_bytes / (is_complex() ? 2 : 1) - 1);
  if (misaligned && !device.is_cpu()) expect_aligned();
  data = static_cast<char*>(pointer);
}

std::string shape_text(const int64_t* sizes, int64_t dim) {
  std::string text = "[";
  for (int64_t d = 0; d < dim; ++d) text += (d ? ", " : "") + std::to_string(sizes[d]);
  return text + "]";
}

std::string Tensor::shape() const { return shape_text(sizes, dim); }

bool Tensor::is_dense() const {
  if (contiguous) return true;
  for (int64_t covered = 1; covered < numel;) {
    int64_t d = 0;
    while (d < dim && (sizes[d] == 1 || strides[d] != covered)) ++d;
    if (d == dim) return false;
    covered *= sizes[d];
  }
  return true;
}

bool Tensor::has_strides(const int64_t* wanted) const {
  if (!wanted) return contiguous;
  for (int64_t d = 0; d < dim; ++d) {
    if (sizes[d] != 1 && strides[d] != wanted[d]) return false;
  }
  return true;
}

void Tensor::expect_shape_of(const Tensor& other) const {
  bool same = dim == other.dim;
  for (int64_t d = 0; same && d < dim; ++d) same = sizes[d] == other.sizes[d];
  if (!same) label.refuse("shape " + other.shape(), shape());
}

void Tensor::expect_updatable() const {
  const auto is_inference = [](AtenTensorHandle tensor) {
    return torch::stable::detail::to<bool>(call_aten("aten::is_inference", tensor));
  };
  // A new tensor tells the mode.
  if (is_inference(handle) && !is_inference(allocate_bytes(0, Device::cpu()).get())) {
    label.refuse("a normal tensor", "an inference tensor");
  }
}

Handle allocate(const int64_t* sizes, const int64_t* strides, int64_t dim, int32_t dtype,
                Device device) {
  std::vector<int64_t> contiguous(dim, 1);
  for (int64_t d = dim - 1; d > 0; --d) contiguous[d - 1] = contiguous[d] * sizes[d];
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(dim, sizes, strides ? strides : contiguous.data(), dtype,
                               device.type, device.index, &handle)) {
    fail("out of memory on " + device.name() + " for a temporary of shape " +
         shape_text(sizes, dim));
  }
  return Handle(handle);
}

void* data_of(const Handle& handle) {
  void* data = nullptr;
  check(aoti_torch_get_data_ptr(handle.get(), &data), "give a temporary's address");
  return data;
}

StableIValue call_aten(const char* name, AtenTensorHandle tensor) {
  AtenTensorHandle stolen = nullptr;
  check(aoti_torch_new_tensor_handle(tensor, &stolen), name);
  StableIValue stack[] = {torch::stable::detail::from(stolen)};
  check(torch_call_dispatcher(name, "", stack, TORCH_ABI_VERSION), name);
  return stack[0];
}

}  // namespace fused_optim::ops
