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
  constexpr const char* kNames[] = {"float64",
                                    "float32",
                                    "float16",
                                    "bfloat16",
                                    "stochastic float16",
                                    "stochastic bfloat16",
                                    "master bfloat16",
                                    "int8"};
  return kNames[int(storage)];
}

StorageId as_rounded(StorageId storage, Precision precision) {
  if (!precision.is_stochastic) return storage;
  return storage == StorageId::kBFloat16  ? StorageId::kStochasticBFloat16
         : storage == StorageId::kFloat16 ? StorageId::kStochasticFloat16
                                          : storage;
}

bool has_master(const Tensor& param, Precision precision) {
  return precision.master_weights && param.dtype == kTorch.bfloat16;
}

int32_t moment_dtype(const Tensor& param, Precision precision) {
  const StateDtype asked = precision.state_dtype;
  if (asked == StateDtype::kAsTheyCome) {
    // float16 has too little range for a second moment.
    const bool lacks_range = precision.is_stochastic && real_dtype(param.dtype) == kTorch.float16;
    return has_master(param, precision) || lacks_range ? widened_dtype(param) : param.dtype;
  }
  const bool is_small = asked != StateDtype::kFloat32;
  const int32_t dtype = !is_small                    ? widened_dtype(param)
                        : asked == StateDtype::kInt8 ? kTorch.int8
                                                     : kTorch.bfloat16;
  if (is_small ? param.dtype == kTorch.float32 || param.dtype == kTorch.bfloat16
               : real_dtype(param.dtype) != kTorch.float64) {
    return dtype;
  }
  throw Error{"state_dtype=torch." + dtype_name(real_dtype(dtype)) +
                  " is not built for parameters of dtype " + dtype_name(param.dtype),
              PyExc_ValueError};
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

StorageId weight_storage(const Tensor& param, Precision precision) {
  const StorageId storage = storage_of(param);
  if (precision.master_weights && storage == StorageId::kFloat16) {
    param.label.refuse("dtype bfloat16 or float32 with master_weights", dtype_name(param.dtype));
  }
  return has_master(param, precision) ? StorageId::kMasterBFloat16 : as_rounded(storage, precision);
}

int32_t dtype_for(const State& state, const Tensor& param, Precision precision) {
  switch (state.kind) {
    case State::kWeightLike:
      return has_master(param, precision) ? kTorch.float32 : param.dtype;
    case State::kScalar:
      return kTorch.float64;
    case State::kCount:
      return kTorch.float32;
    case State::kLowBits:
      return kTorch.uint8;  // in pairs, because collectives have no int16
    case State::kAveraged:
      return widened_dtype(param);
    default:
      return state.is_moment() ? moment_dtype(param, precision) : arithmetic_dtype(param);
  }
}

StorageId moment_storage(const State& state, const Tensor& moment, const Tensor& param,
                         Precision precision, const Request& request) {
  const int32_t wanted = dtype_for(state, param, precision);
  if (precision.state_dtype != StateDtype::kAsTheyCome) {
    moment.expect_dtype(wanted);
    if (wanted == kTorch.int8) return StorageId::kInt8Blocks;
    return wanted == kTorch.bfloat16 ? StorageId::kStochasticBFloat16 : storage_of(moment);
  }
  const bool is_wider = is_16_bit(param.dtype) && moment.dtype == widened_dtype(param);
  // The caller of a function chooses its states itself.
  const bool is_callers = !request.has_entries() && moment.dtype == param.dtype;
  const bool is_narrower = request.allows_narrow_states && param.dtype == kTorch.float32 &&
                           is_16_bit(moment.dtype) && !moment.is_complex();
  if (moment.dtype != wanted && !is_wider && !is_callers && !is_narrower) {
    request.has_entries() ? moment.expect_dtype(wanted) : refuse_dtype(moment, param);
  }
  return as_rounded(storage_of(moment), precision);
}

StorageId expect_built(KernelId kernel, const Tensor& param) {
  StorageId narrow_grad;
  if (listed_rules[kernel.rule]->has_format(kernel.format, narrow_grad)) return narrow_grad;
  param.label.refuse("a combination of dtype and state_dtype that is built",
                     std::string(storage_name(kernel.format.weight)) + " weights with " +
                         storage_name(kernel.format.state) + " states");
}

StorageId grad_storage(const Tensor& grad, const Tensor& param, KernelId kernel) {
  const bool is_wider = is_16_bit(param.dtype) && grad.dtype == widened_dtype(param);
  const bool is_narrower = is_16_bit(grad.dtype) && grad.is_complex() == param.is_complex();
  if (grad.dtype != param.dtype && !is_wider &&
      !(is_narrower && storage_of(grad) == expect_built(kernel, param))) {
    refuse_dtype(grad, param);
  }
  return storage_of(grad);
}

}  // namespace fused_optim::host
