#include "dtypes.h"

namespace fused_optim::ops {
namespace {

bool is_16_bit(int32_t dtype) {
  return real_dtype(dtype) == kTorch.bfloat16 || real_dtype(dtype) == kTorch.float16;
}

[[noreturn]] void refuse_dtype(const Tensor& tensor, const Tensor& param) {
  const std::string wider = is_16_bit(param.dtype) ? " or " + dtype_name(widened_dtype(param)) : "";
  tensor.label.refuse("dtype " + dtype_name(param.dtype) + wider, dtype_name(tensor.dtype));
}

const char* storage_name(StorageId storage) {
  constexpr const char* kNames[] = {
      "float64",         "float32", "float16", "bfloat16", "stochastic bfloat16",
      "master bfloat16", "int8"};
  return kNames[int(storage)];
}

}  // namespace

StorageId storage_of(const Tensor& tensor) {
  const int32_t dtype = real_dtype(tensor.dtype);
  if (dtype == kTorch.float32) return StorageId::kFloat32;
  if (dtype == kTorch.bfloat16) return StorageId::kBFloat16;
  if (dtype == kTorch.float16) return StorageId::kFloat16;
  if (dtype == kTorch.float64) return StorageId::kFloat64;
  tensor.label.refuse("dtype float32, bfloat16, float16, float64 or complex", dtype_name(dtype));
}

StorageId weight_storage(const Tensor& param, uint32_t flags) {
  const StorageId storage = storage_of(param);
  if (storage == StorageId::kFloat16 && (flags & (kMasterWeights | kStochastic))) {
    const std::string option = flags & kMasterWeights ? "master_weights" : "rounding='stochastic'";
    param.label.refuse("dtype bfloat16 or float32 with " + option, dtype_name(param.dtype));
  }
  if (storage != StorageId::kBFloat16) return storage;
  if (flags & kMasterWeights) return StorageId::kMasterBFloat16;
  return flags & kStochastic ? StorageId::kStochasticBFloat16 : storage;
}

StorageId state_storage(const Tensor& state, const Tensor& param, uint32_t flags) {
  if (flags & kInt8States) {
    if (param.is_complex())
      param.label.refuse("a real dtype with int8 states", dtype_name(param.dtype));
    state.expect_dtype(kTorch.int8);
    return StorageId::kInt8Blocks;
  }
  if (state.dtype == kTorch.bfloat16 && !param.is_complex()) {
    const bool stochastic =
        param.dtype == kTorch.bfloat16 && (flags & (kStochastic | kMasterWeights));
    if (stochastic || (flags & kBFloat16States)) return StorageId::kStochasticBFloat16;
  }
  const bool wider = is_16_bit(param.dtype) && state.dtype == widened_dtype(param);
  const bool narrower = (flags & kGivenCorrections) && param.dtype == kTorch.float32 &&
                        is_16_bit(state.dtype) && !state.is_complex();
  if (state.dtype != param.dtype && !wider && !narrower) refuse_dtype(state, param);
  return storage_of(state);
}

bool is_narrow_grad(const Tensor& grad, const Tensor& param, FormatId format) {
  if (grad.dtype == param.dtype) return is_16_bit(grad.dtype);
  if (is_16_bit(param.dtype) && grad.dtype == widened_dtype(param)) return false;
  bool narrow = false;
  if (is_16_bit(grad.dtype) && grad.is_complex() == param.is_complex()) {
    DenseFormats::visit(
        format, [&](auto built) { narrow = decltype(built)::NarrowGrad::kId == storage_of(grad); });
  }
  if (!narrow) refuse_dtype(grad, param);
  return true;
}

void expect_built(FormatId format, bool by_rows, const Tensor& param) {
  if (by_rows ? RowFormats::contains(format) : DenseFormats::contains(format)) return;
  param.label.refuse("a combination of dtype and state_dtype that is built",
                     std::string(storage_name(format.weight)) + " weights with " +
                         storage_name(format.state) + " states");
}

}  // namespace fused_optim::ops
