#include "step.h"

#include <algorithm>

#include "backends.h"
#include "core/plan.h"
#include "core/rules.h"
#include "dtypes.h"

namespace fused_optim::ops {
namespace {

// A parameter, its mask, and its gradient, which counts twice if it is sparse.
size_t tensor_count(const Request& request) {
  return 4 * request.params.size() + request.states.size() + request.steps.size();
}

bool is_noisy(FormatId format) {
  return format.weight == StorageId::kStochasticBFloat16 ||
         format.state == StorageId::kStochasticBFloat16 || format.state == StorageId::kInt8Blocks;
}

// The strides of the order to visit elements in, or null for row-major order.
const int64_t* visiting_order(const Tensor& param, const Tensor& state, bool blockwise,
                              bool by_rows) {
  // Blocks of 8-bit states follow the memory order of their codes, whatever the parameter's.
  const Tensor& model = blockwise || !param.is_dense() ? state : param;
  if (model.contiguous || !model.is_dense()) return nullptr;
  const bool rows_outermost = model.strides[0] * model.sizes[0] == model.numel;
  return !by_rows || rows_outermost ? model.strides : nullptr;
}

}  // namespace

Step::Step(const Request& request, RuleId rule, bool by_rows)
    : request_(request), rule_(rule), by_rows_(by_rows), overlaps_(tensor_count(request)) {
  // Reserved in full, because jobs and the overlap check point into it.
  tensors_.reserve(tensor_count(request));
  for (const Tensor& number : request.numbers()) overlaps_.add(number, false);
  if (!by_rows) expect_length("masks", request.masks.size(), 0);
  int64_t index = 0;
  for (size_t group = 0; group < request.group_sizes.size(); ++group) {
    for (int64_t i = 0; i < request.group_sizes[group]; ++i) add_parameter(index++, group);
  }
  expect_length("states", request.states.size(), states_taken_);
  expect_length("state_steps", request.steps.size(), steps_taken_);
  overlaps_.finish();
  for (DeviceWork& work : work_) work.workspace = step_workspace(work.device, work.batches);
}

void Step::run() {
  // Counters on the host must know whether the step is skipped, even if that means waiting.
  const Controls host_controls = host_counters_.empty()
                                     ? Controls{}
                                     : request_.controls_for(NumberReader(Device::cpu(), staging_));
  // GPUs first, so that they work while the CPU does.
  for (const bool on_cpu : {false, true}) {
    for (DeviceWork& work : work_) {
      if (work.device.is_cpu() != on_cpu) continue;
      run_step(work.device, work.batches, work.settings, work.controls, work.workspace);
    }
  }
  for (const HostCounter& counter : host_counters_) {
    if (!is_skipped(counter.settings, host_controls)) *counter.value = next_step(*counter.value);
  }
  staging_.finish();
}

void Step::add_parameter(int64_t index, size_t group) {
  const Tensor& param = claim(request_.params[index], {"params", index}, true);
  // An inference tensor is never lent.
  if (!request_.params.is_lent()) param.expect_updatable();
  const size_t row = request_.group_settings[group];
  Parameter p{index, param, work_on(param.device), uint32_t(request_.flags[row]), nullptr, {}};
  const RuleId rule = p.flags & kAmsgrad ? RuleId::kAmsgrad : rule_;
  p.job.size = param.numel * (param.is_complex() ? 2 : 1);
  p.job.aligned = true;

  add_numbers(p, group);
  const FormatId format = add_weights_and_states(p, rule);
  Batch& batch = batch_for(p, rule, format);
  if (by_rows_) add_rows(p);
  if (by_rows_ && is_sparse(request_.grads[index])) {
    add_sparse_grad(p, format);
  } else {
    add_dense_grad(p, format);
  }
  if (!(p.flags & kGivenStep)) add_counter(p);
  if (is_noisy(format)) {
    const int64_t id = request_.noise_ids.empty() ? index : request_.noise_ids[index];
    p.job.noise_stream = mix64(mix64(request_.seeds[row]) + id);
  }
  batch.jobs.push_back(p.job);
}

void Step::add_numbers(Parameter& p, size_t group) {
  DeviceWork& work = p.work;
  int& settings = work.settings_of_row[request_.group_settings[group]];
  if (settings < 0) {
    work.settings.push_back(request_.settings_for(work.reader, group));
    if (by_rows_) work.settings.back().flags |= kSelective;
    settings = int(work.settings.size()) - 1;
  }
  if (work.lr_group != group) {
    work.lr = request_.lr_for(work.reader, group);
    work.lr_group = group;
  }
  p.job.settings = uint16_t(settings);
  p.job.lr = work.lr.word;
  p.job.lr_source = work.lr.source;
}

FormatId Step::add_weights_and_states(Parameter& p, RuleId rule) {
  int count = 0;
  const char* const* names = nullptr;
  visit_rule(rule, [&](auto tag) {
    count = tag.kStates;
    names = tag.kStateNames;
  });

  FormatId format{weight_storage(p.param, p.flags), {}};
  const Tensor* states[kMaxStates] = {};
  bool mixed = false;
  for (int k = 0; k < count; ++k) {
    states[k] = &next_state(p, names[k]);
    states[k]->expect_shape_of(p.param);
    if (k > 0 && states[k]->dtype == states[0]->dtype) continue;
    format.state = state_storage(*states[k], p.param, p.flags);
    mixed = k > 0;
  }
  // A kernel has one state format, so 16-bit states beside float32 ones are widened for the step.
  if (mixed) format.state = StorageId::kFloat32;

  const bool blockwise = format.state == StorageId::kInt8Blocks;
  p.strides = visiting_order(p.param, *states[0], blockwise, by_rows_);
  // The rows of a sparse gradient are contiguous.
  if (by_rows_ && is_sparse(request_.grads[p.index])) p.strides = nullptr;
  place(p, kWeight, p.param, p.param.dtype);
  for (int k = 0; k < count; ++k) {
    place(p, kState + k, *states[k], mixed ? widened_dtype(p.param) : states[k]->dtype);
  }

  for (int k = 0; blockwise && k < count; ++k) {
    const Tensor& scales = next_state(p, "scales");
    scales.expect_dtype(kTorch.float32);
    // Uneven shards all have the scales of the largest.
    const int64_t blocks = ceil_div<int64_t>(p.job.size, kBlockSize);
    if (scales.numel < blocks) {
      scales.label.refuse(std::to_string(blocks) + " elements", "shape " + scales.shape());
    }
    p.job.arrays[kScale + k] = staging_.data(scales, nullptr, scales.dtype, scales.device, true);
  }
  if (format.weight == StorageId::kMasterBFloat16) {
    const Tensor& residual = next_state(p, "residuals");
    residual.expect_dtype(kTorch.int16);
    residual.expect_shape_of(p.param);
    place(p, kResidual, residual, residual.dtype);
  }
  return format;
}

void Step::add_dense_grad(Parameter& p, FormatId format) {
  const bool written = p.work.controls.unscales;
  const Tensor& grad = claim(request_.grads[p.index], {"grads", p.index}, written);
  grad.expect_device(p.param.device);
  grad.expect_shape_of(p.param);
  p.job.narrow_grad = is_narrow_grad(grad, p.param, format);
  place(p, kGrad, grad, grad.dtype, written);
  if (by_rows_ && request_.masks.empty() && p.job.size > 0) {
    p.job.derives_mask = true;
    p.job.grad_bytes = uint8_t(grad.item_bytes / (grad.is_complex() ? 2 : 1));
    p.job.arrays[kMask] = staging_.zeroed_bytes(p.job.candidates, p.param.device);
  }
}

void Step::add_counter(Parameter& p) {
  const Label label{"state_steps", p.index};
  if (steps_taken_ == request_.steps.size()) label.refuse("a tensor", "the end of the list");
  const Tensor& counter = claim(request_.steps[steps_taken_++], label, true);
  counter.expect_dtype(kTorch.float32);
  counter.expect_one_element();
  counter.expect_aligned();
  p.job.step = uintptr_t(counter.data);
  if (!counter.device.is_cpu()) return counter.expect_device(p.param.device);

  float* value = reinterpret_cast<float*>(counter.data);
  p.work.reader.read(*value, nullptr, label, kNonNegative);
  if (p.param.device.is_cpu()) return;
  if (host_counters_.empty()) p.work.reader.refuse_if_capturing(counter);
  p.job.step = bit_cast<uint64_t>(double(next_step(*value)));
  p.job.step_is_value = true;
  host_counters_.push_back({value, p.work.settings[p.job.settings]});
}

Step::DeviceWork& Step::work_on(Device device) {
  for (DeviceWork& work : work_) {
    if (work.device == device) return work;
  }
  require_backend(device);
  DeviceWork& work = work_.emplace_back(DeviceWork{device, NumberReader(device, staging_)});
  work.controls = request_.controls_for(work.reader);
  work.settings_of_row.assign(request_.flags.size(), -1);
  return work;
}

Batch& Step::batch_for(const Parameter& p, RuleId rule, FormatId format) {
  for (Batch& batch : p.work.batches) {
    if (batch.rule == rule && batch.format == format) return batch;
  }
  expect_built(format, by_rows_, p.param);
  Batch& batch = p.work.batches.emplace_back(Batch{rule, format, by_rows_, {}});
  batch.jobs.reserve(request_.params.size() - p.index);
  return batch;
}

const Tensor& Step::claim(AtenTensorHandle handle, Label label, bool written) {
  const Tensor& tensor = tensors_.emplace_back(handle, label);
  overlaps_.add(tensor, written);
  return tensor;
}

const Tensor& Step::next_state(const Parameter& p, const char* name) {
  const Label label{name, p.index};
  if (states_taken_ == request_.states.size()) label.refuse("a tensor", "the end of the list");
  const Tensor& state = claim(request_.states[states_taken_++], label, true);
  state.expect_device(p.param.device);
  return state;
}

void Step::place(Parameter& p, int array, const Tensor& tensor, int32_t dtype, bool written) {
  // Weights alone are stepped where they lie even if misaligned.
  const bool in_place = array == kWeight && tensor.has_strides(p.strides);
  void* data =
      in_place ? tensor.data : staging_.data(tensor, p.strides, dtype, tensor.device, written);
  p.job.arrays[array] = data;
  if (uintptr_t(data) % 16 != 0) p.job.aligned = false;
}

}  // namespace fused_optim::ops
