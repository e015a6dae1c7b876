#include "norm.h"

#include <algorithm>
#include <optional>

#include "backends.h"
#include "dtypes.h"
#include "row_gradients.h"

namespace fused_optim::host {
namespace {

// Gradients that are summed in one go: the dense ones of a device, or one that must be copied.
struct Part {
  Device device;
  std::vector<MaskedNormInput> inputs;
  const Tensor* to_copy;
};

std::vector<Part> divide(const std::vector<const Tensor*>& grads, const Masks& masks,
                         bool& is_double) {
  std::vector<Part> parts{{grads.empty() ? Device::cpu() : grads[0]->device, {}, nullptr}}, copied;
  for (size_t index = 0; index < grads.size(); ++index) {
    const Tensor* grad = grads[index];
    const int64_t size = grad->numel * (grad->is_complex() ? 2 : 1);
    MaskedNormInput input{{grad->data, size, 0, storage_of(*grad)}, nullptr, 0, {}};
    bool is_in_place = grad->is_dense();
    if (!masks.empty() && masks[index] && size > 0) {
      const auto strides = grad->misaligned ? std::nullopt : row_strides_of(*grad, 1, grad->dim);
      input.mask = masks[index];
      input.width = size / grad->sizes[0];
      input.strides = strides.value_or(RowStrides{input.width, 1});
      is_in_place = strides.has_value();
    }
    is_double |= input.storage == StorageId::kFloat64;
    // A lazy sign changes no norm, and lazy zeros have no data.
    if (!grad->data && grad->lazy) continue;
    if (!is_in_place || grad->misaligned) {
      copied.push_back({grad->device, {input}, grad});
      continue;
    }
    auto part = std::find_if(parts.begin(), parts.end(),
                             [&](const Part& other) { return other.device == grad->device; });
    if (part == parts.end()) part = parts.insert(part, {grad->device, {}, nullptr});
    part->inputs.push_back(input);
  }
  parts.insert(parts.end(), copied.begin(), copied.end());
  return parts;
}

}  // namespace

Object measure_norm(const std::vector<const Tensor*>& grads, const Given& grad_scale,
                    const Masks& masks) {
  bool is_double = false;
  std::vector<Part> parts = divide(grads, masks, is_double);

  // The sum passes from part to part, and ends in the first.
  std::optional<Tensor> sum;
  for (size_t remaining = parts.size(); remaining > 0; --remaining) {
    auto& [device, inputs, to_copy] = parts[remaining - 1];
    require_backend(device);
    const bool is_final = remaining == 1;
    Staging staging;
    if (to_copy) inputs[0].data = staging.read(*to_copy, to_copy->dtype, device);

    const auto beside = std::find_if(grads.begin(), grads.end(), [device = device](auto* grad) {
      return grad->device == device;
    });
    const Object like = beside == grads.end() ? Object() : (*beside)->source.object();
    Tensor next(TensorObject(new_scalar(like, is_double || !is_final)), {"grad_norm"});
    const NormOutput output{next.data, is_double || !is_final, is_final,
                            number_on(device, {0, sum ? &*sum : nullptr}, staging),
                            number_on(device, is_final ? grad_scale : Given{1}, staging)};
    {
      const WithoutLock unlocked;
      run_norm(device, inputs, output);
    }
    sum = std::move(next);
  }
  return sum->source.object();
}

}  // namespace fused_optim::host
