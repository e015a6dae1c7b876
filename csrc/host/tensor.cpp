#include "tensor.h"

namespace fused_optim::host {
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

bool is_sparse(const TensorObject& tensor) {
  int32_t layout = 0;
  aoti_torch_get_layout(tensor.handle(), &layout);
  return layout == kTorch.sparse_coo;
}

TensorObject expect_tensor(Object object, const Label& label) {
  if (!is_tensor(object)) {
    label.refuse("a tensor", object.type_name(), object ? PyExc_TypeError : PyExc_RuntimeError);
  }
  return TensorObject(std::move(object));
}

Tensor::Tensor(TensorObject tensor, const Label& name) : source(std::move(tensor)), label(name) {
  const AtenTensorHandle handle = source.handle();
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
  const bool has_data = numel == 0 || (!aoti_torch_get_data_ptr(handle, &pointer) && pointer);
  lazy = source.is_lazy(is_complex(), has_data);
  if (!has_data && !lazy) label.refuse("a tensor with data", "one without");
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

void Tensor::expect_room(int32_t wanted, Device place, int64_t count, int64_t first) const {
  expect_device(place);
  expect_dtype(wanted);
  expect_aligned();
  if (!contiguous || first < 0 || first > numel - count) {
    label.refuse(std::to_string(count) + " contiguous elements from " + std::to_string(first),
                 shape());
  }
}

void Tensor::expect_updatable() const {
  // A new tensor tells the mode.
  if (source.is_inference() && !TensorObject(new_scalar({}, false)).is_inference()) {
    label.refuse("a normal tensor", "an inference tensor");
  }
}

std::vector<int64_t> contiguous_strides(const int64_t* sizes, int64_t dim) {
  std::vector<int64_t> strides(dim, 1);
  for (int64_t d = dim - 1; d > 0; --d) strides[d - 1] = strides[d] * sizes[d];
  return strides;
}

Handle allocate(const int64_t* sizes, int64_t dim, int32_t dtype, Device device) {
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(dim, sizes, contiguous_strides(sizes, dim).data(), dtype,
                               device.type, device.index, &handle)) {
    throw Error{"out of memory on " + device.name() + " for a temporary of shape " +
                shape_text(sizes, dim)};
  }
  return Handle(handle);
}

void* data_of(const Handle& handle) {
  void* data = nullptr;
  check(aoti_torch_get_data_ptr(handle.get(), &data), "give a temporary's address");
  return data;
}

}  // namespace fused_optim::host
