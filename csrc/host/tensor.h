// A torch tensor and its metadata, read once through the stable C interface.
#pragma once

#include <vector>

#include "errors.h"
#include "torch_internals.h"

namespace fused_optim::host {

// Checks the result of a call into torch.
inline void check(AOTITorchError error, const char* action) {
  if (error != AOTI_TORCH_SUCCESS) throw Error{std::string("torch failed to ") + action};
}

// torch's numbers for dtypes, devices and layouts, which the stable interface leaves to run time.
struct TorchIds {
  int32_t float64, float32, float16, bfloat16, complex128, complex64, complex32;
  int32_t int8, uint8, int16, int32, int64, boolean;
  int32_t cpu, cuda, strided, sparse_coo;
};
extern const TorchIds kTorch;

std::string dtype_name(int32_t dtype);

// The dtype of a complex number's parts; any other dtype as it is.
inline int32_t real_dtype(int32_t dtype) {
  return dtype == kTorch.complex64    ? kTorch.float32
         : dtype == kTorch.complex128 ? kTorch.float64
         : dtype == kTorch.complex32  ? kTorch.float16
                                      : dtype;
}

struct Device {
  int32_t type;
  int32_t index;
  static Device cpu() { return {kTorch.cpu, -1}; }
  bool is_cpu() const { return type == kTorch.cpu; }
  bool operator==(Device other) const { return type == other.type && index == other.index; }
  std::string name() const;
};

bool is_sparse(const TensorObject& tensor);

// Refuses an object that is no tensor.
TensorObject expect_tensor(Object object, const Label& label);

struct Tensor {
  // Refuses anything but a strided tensor on a supported device that lies inside its storage.
  Tensor(TensorObject tensor, const Label& label);

  TensorObject source;
  Label label;
  char* data;
  int64_t* sizes;
  int64_t* strides;
  int64_t dim;
  int64_t numel;
  int64_t extent;  // bytes from the first element to the end of the last
  int32_t dtype;
  int32_t item_bytes;
  Device device;
  bool contiguous;
  bool misaligned;  // not on a multiple of the element size, as weights mapped from a file may be
  bool lazy;        // see TensorObject::is_lazy

  bool is_complex() const { return real_dtype(dtype) != dtype; }
  std::string shape() const;

  // Whether the elements fill a block of memory, in whatever order of dimensions.
  bool is_dense() const;
  // Null stands for contiguous strides.
  bool has_strides(const int64_t* wanted) const;

  void expect_device(Device wanted) const {
    if (!(device == wanted)) label.refuse("device " + wanted.name(), device.name());
  }
  void expect_dtype(int32_t wanted) const {
    if (dtype != wanted) label.refuse("dtype " + dtype_name(wanted), dtype_name(dtype));
  }
  void expect_aligned() const {
    if (misaligned) label.refuse("data aligned to its element size", "an address that is not");
  }
  void expect_not_lazy() const {
    if (lazy) label.refuse("values in memory", "a lazily negated, conjugated or zeroed tensor");
  }
  void expect_shape_of(const Tensor& other) const;
  // For a buffer: it must be contiguous, and have `count` elements from `first` on.
  void expect_room(int32_t dtype, Device device, int64_t count, int64_t first = 0) const;
  // As in torch, an inference tensor may change only in inference mode.
  void expect_updatable() const;
  void expect_one_element() const {
    if (numel != 1) label.refuse("one element", "shape " + shape());
  }
};

std::string shape_text(const int64_t* sizes, int64_t dim);

std::vector<int64_t> contiguous_strides(const int64_t* sizes, int64_t dim);

// Uninitialised and contiguous.
Handle allocate(const int64_t* sizes, int64_t dim, int32_t dtype, Device device);
inline Handle allocate_bytes(int64_t bytes, Device device) {
  return allocate(&bytes, 1, kTorch.uint8, device);
}
void* data_of(const Handle& handle);

}  // namespace fused_optim::host
