// The grad_norm op.
#include <algorithm>

#include "backends.h"
#include "dtypes.h"
#include "loan.h"
#include "ops.h"

namespace fused_optim::ops {
namespace {

struct DeviceInputs {
  Device device;
  std::vector<NormInput> inputs;
};

Handle norm_of(const TensorList& grads, const TensorList& scale) {
  std::optional<Tensor> grad_scale;
  if (!scale.empty()) grad_scale.emplace(scale[0], Label{"grad_scale"});

  Staging staging;
  std::vector<DeviceInputs> devices;
  bool is_double = false;
  for (int64_t index = 0; index < int64_t(grads.size()); ++index) {
    const Tensor grad(grads[index], {"grads", index});
    auto found = std::find_if(devices.begin(), devices.end(), [&](const DeviceInputs& other) {
      return other.device == grad.device;
    });
    if (found == devices.end()) found = devices.insert(found, {grad.device, {}});
    const StorageId storage = storage_of(grad);
    const void* data = grad.is_dense() && !grad.misaligned
                           ? grad.data
                           : staging.data(grad, nullptr, grad.dtype, grad.device, false);
    found->inputs.push_back({data, grad.numel * (grad.is_complex() ? 2 : 1), 0, storage});
    is_double |= storage == StorageId::kFloat64;
  }
  if (devices.empty()) devices.push_back({Device::cpu(), {}});

  // The sum passes from device to device, and ends on the first.
  Handle sum;
  for (size_t remaining = devices.size(); remaining > 0; --remaining) {
    const auto& [device, inputs] = devices[remaining - 1];
    require_backend(device);
    const NumberReader reader(device, staging);
    NormOutput output{nullptr, is_double || remaining > 1, remaining == 1, Number::of(0),
                      Number::of(1)};
    if (sum) {
      const Tensor earlier(sum.get(), {"grads"});
      output.earlier = reader.read(0, &earlier, earlier.label, kAnyNumber);
    }
    if (output.is_final && grad_scale) {
      output.grad_scale = reader.read(1, &*grad_scale, grad_scale->label, kAnyNumber);
    }
    Handle next =
        allocate(nullptr, nullptr, 0, output.is_double ? kTorch.float64 : kTorch.float32, device);
    output.data = data_of(next);
    run_norm(device, inputs, output);
    sum = std::move(next);
  }
  return sum;
}

}  // namespace

void grad_norm(StableIValue* stack, uint64_t, uint64_t) {
  Arguments arguments(stack);
  const TensorList grads = arguments.tensors(), scale = arguments.optional_tensor();
  stack[0] = torch::stable::detail::from(norm_of(grads, scale).release());
}

void grad_norm_lent(StableIValue* stack, uint64_t, uint64_t) {
  Loan loan(stack);
  const TensorList grads = loan.tensors(), scale = loan.optional_tensor();
  std::optional<AtenTensorHandle> norm;
  if (loan.close()) norm = norm_of(grads, scale).release();
  stack[0] = torch::stable::detail::from(norm);
}

}  // namespace fused_optim::ops
