#include "dtypes.h"

namespace fused_optim::host {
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
      "float64",         "float32", "float16", "bfloat16", "stochastic float16", "stochastic bfloat16",
      "master bfloat16", "int8"};
  return kNames[int(storage)];
}

StorageId as_rounded(StorageId storage, const Group& group) {
  if (!group.is_stochastic()) return storage;
  return storage == StorageId::kBFloat16  ? StorageId::kStochasticBFloat16
         : storage == StorageId::kFloat16 ? StorageId::kStochasticFloat16
                                          : storage;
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

StorageId weight_storage(const Tensor& param, const Group& group) {
  const StorageId storage = storage_of(param);
  const bool master = group.is_on(kMasterWeights);
  if (master && storage == StorageId::kFloat16) {
    param.label.refuse("dtype bfloat16 or float32 with master_weights", dtype_name(param.dtype));
  }
  return master && storage == StorageId::kBFloat16 ? StorageId::kMasterBFloat16
                                                   : as_rounded(storage, group);
}

StorageId moment_storage(const Tensor& moment, const Tensor& param, const Group& group,
                         const Request& request) {
  const StateDtype asked = group.state_dtype();
  if (asked == StateDtype::kInt8 || asked == StateDtype::kBFloat16) {
    if (param.is_complex())
      param.label.refuse("a real dtype with small states", dtype_name(param.dtype));
    moment.expect_dtype(asked == StateDtype::kInt8 ? kTorch.int8 : kTorch.bfloat16);
    return asked == StateDtype::kInt8 ? StorageId::kInt8Blocks : StorageId::kStochasticBFloat16;
  }
  const StorageId weights = weight_storage(param, group);
  // float16 has too little range for moments, so only a function's caller may bring such ones.
  if (asked == StateDtype::kFloat32 || weights == StorageId::kMasterBFloat16 ||
      (weights == StorageId::kStochasticFloat16 && request.has_entries())) {
    moment.expect_dtype(widened_dtype(param));
  } else if (moment.dtype != param.dtype) {
    const bool wider = is_16_bit(param.dtype) && moment.dtype == widened_dtype(param);
    const bool narrower = request.allows_narrow_states && param.dtype == kTorch.float32 &&
                          is_16_bit(moment.dtype) && !moment.is_complex();
    if (!wider && !narrower) refuse_dtype(moment, param);
  }
  return as_rounded(storage_of(moment), group);
}

bool is_narrow_grad(const Tensor& grad, const Tensor& param, KernelId kernel) {
  if (grad.dtype == param.dtype) return is_16_bit(grad.dtype);
  if (is_16_bit(param.dtype) && grad.dtype == widened_dtype(param)) return false;
  bool narrow = false;
  if (is_16_bit(grad.dtype) && grad.is_complex() == param.is_complex()) {
    Rules::visit_kernel(
        kernel, [&](auto built) { narrow = decltype(built)::NarrowGrad::kId == storage_of(grad); });
  }
  if (!narrow) refuse_dtype(grad, param);
  return true;
}

void expect_built(KernelId kernel, const Tensor& param) {
  if (Rules::visit_kernel(kernel, [](auto) {})) return;
  param.label.refuse("a combination of dtype and state_dtype that is built",
                     std::string(storage_name(kernel.format.weight)) + " weights with " +
                         storage_name(kernel.format.state) + " states");
}

bool is_noisy(FormatId format) {
  const auto draws = [](StorageId storage) {
    return storage == StorageId::kStochasticBFloat16 || storage == StorageId::kStochasticFloat16 ||
           storage == StorageId::kInt8Blocks;
  };
  return draws(format.weight) || draws(format.state);
}

}  // namespace fused_optim::host
