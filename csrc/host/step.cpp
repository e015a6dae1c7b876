#include "step.h"

#include <algorithm>

#include "backends.h"
#include "core/plan.h"
#include "dtypes.h"

namespace fused_optim::host {
namespace {

// The kernel reaches shorter offloaded arrays where they lie, since a copy has a fixed cost.
constexpr int64_t kShortestTraveller = 1 << 17;

// The order of the weights if they are dense, or else that of their first moment.
const int64_t* visiting_order(const Tensor& param, const Tensor* moment, bool by_rows) {
  const Tensor& model = moment && !param.is_dense() ? *moment : param;
  if (model.contiguous || !model.is_dense()) return nullptr;
  const bool rows_outermost = model.strides[0] * model.sizes[0] == model.numel;
  return !by_rows || rows_outermost ? model.strides : nullptr;
}

bool is_channels_last(const Tensor& param, const int64_t* strides) {
  if (param.dim != 4 || param.is_complex() || param.sizes[1] > INT32_MAX) return false;
  int64_t stride = 1;
  for (const int d : {1, 3, 2, 0}) {
    if (param.sizes[d] != 1 && strides[d] != stride) return false;
    stride *= param.sizes[d];
  }
  return true;
}

}  // namespace

Step::Step(Request& request) : request_(request), rule_(request.rule), memo_(request) {
  const bool is_known = !request.rehearses && memo_.still_holds();
  is_known ? recall_jobs() : validate_jobs();
  stages_.prepare();
  if (request.rehearses) return;
  for (DeviceWork& work : work_) work.launcher.allocate();
  // Counters on the host must know whether the step is skipped, even if that means waiting.
  if (!host_counters_.empty()) host_controls_ = controls_on(Device::cpu());
}

void Step::validate_jobs() {
  request_.check_in_python();
  size_t more = request_.parameters.size();
  for (const Parameter& parameter : request_.parameters) add_parameter(parameter, --more);
  std::optional<WrittenRanges> written = request_.claims.overlaps().finish();
  if (written && !request_.rehearses) memo_.complete(std::move(*written));
}

void Step::recall_jobs() {
  std::vector<ArrayCopy> no_copies;
  for (size_t index = 0, count = request_.parameters.size(); index < count; ++index) {
    const Memo::Item& item = memo_.item(index);
    const Parameter& parameter = request_.parameters[index];
    DeviceWork& work = work_for(item.device, parameter.group);
    const size_t more = count - 1 - index;
    // Copying a job once more would take a tenth of such a step's time on the host.
    if (parameter.first_stage() == Stage::kApply) {
      work.launcher.add(item.kernel, item.job, work.settings, no_copies, more);
    } else {
      stages_.add(parameter, {work.launcher, item.kernel, item.job, work.settings}, more);
    }
  }
}

void Step::run() {
  // GPUs first, so that they work while the CPU does.
  for (const bool on_cpu : {false, true}) {
    const WithoutLock unlocked;
    for (DeviceWork& work : work_) {
      if (work.launcher.device.is_cpu() == on_cpu) work.launcher.run();
    }
  }
  stages_.run();
  for (const HostCounter& counter : host_counters_) {
    if (!is_skipped(*counter.settings, host_controls_)) *counter.value = next_step(*counter.value);
  }
}

void Step::add_parameter(const Parameter& parameter, size_t more) {
  const Tensor& param =
      request_.claims.claim(parameter.param, request_.label("param", parameter.position), true);
  param.expect_updatable();
  Draft draft{parameter, param, work_for(param.device, parameter.group), {}, nullptr, nullptr,
              {},        {}};
  draft.job.size = param.numel * (param.is_complex() ? 2 : 1);
  draft.job.aligned = true;
  draft.job.state_on_host = parameter.group.offloads && !param.device.is_cpu();
  draft.job.grad_on_host = parameter.group.offloads_gradients && !param.device.is_cpu();
  // The row traversal reaches only the visible rows, where they lie.
  draft.job.travels = (draft.job.state_on_host || draft.job.grad_on_host) && !parameter.rows &&
                      draft.job.size >= kShortestTraveller;
  draft.job.is_idle = !parameter.grad;
  draft.job.stage = Stage::kApply;
  draft.job.ends_step = !draft.job.is_idle;

  try {
    add_states(draft);
  } catch (const NotPlain&) {
    throw;
  } catch (const Error& error) {
    throw Unfit{error};
  }
  if (request_.rehearses) return;
  if (parameter.grad) add_grad(draft);
  if (parameter.rows && !draft.copies.empty()) leave_views_in_place(draft);
  if (draft.kernel.format.draws_noise()) {
    draft.job.noise_stream = mix64(mix64(parameter.group.seed) + request_.noise_id());
  }
  const bool is_external = parameter.first_stage() == Stage::kExternal;
  const bool needs_copies = !draft.copies.empty() || (is_external && draft.strides);
  const bool has_own_counter = draft.job.counts_steps || draft.job.step_source != Source::kValue;
  // Copies, masks and rates are made anew at every step, and a step that is given may differ.
  if (!needs_copies && !parameter.rows && !parameter.group.lr_scale && request_.has_counters() &&
      has_own_counter) {
    memo_.add(parameter, {param.device, draft.kernel, draft.job}, draft.block_layout);
  }
  stages_.add(parameter,
              {draft.work.launcher, draft.kernel, draft.job, draft.work.settings,
               std::move(draft.copies), &param, draft.strides},
              more);
}

void Step::add_states(Draft& draft) {
  const Group& group = draft.parameter.group;
  if (!request_.visit(draft.parameter)) {
    request_.label("state", draft.parameter.position).refuse("a dict", "something else");
  }
  draft.job.is_idle ? add_idle_weights(draft) : add_weights_and_moments(draft);
  draft.job.format = draft.kernel.format;
  if (!draft.work.launcher.has_batch_for(draft.kernel)) expect_built(draft.kernel, draft.param);
  if (draft.parameter.rows) add_rows(draft);
  if (group.lr_scale && !draft.job.is_idle) add_lr_scale(draft, group.lr_scale);
  if (draft.kernel.format.state == StorageId::kInt8Blocks) add_scales(draft);
  if (rule_.is_factored() && !draft.job.is_idle) add_factored_moments(draft);

  const std::vector<DeclaredState>& states = group.rule->states;
  const size_t first = draft.job.is_idle ? states.size() - kSharedStates.size() : 0;
  for (size_t k = first; k < states.size(); ++k) {
    const bool is_residual = states[k].kind == State::kLowBits;
    if (states[k].is_moment() || states[k].extent >= kForAll) continue;
    if (is_residual && draft.param.dtype != kTorch.bfloat16) continue;
    if (group.states >> k & 1) {
      add_state(draft, states[k]);
    } else if (is_residual) {
      // It would go stale, and corrupt the weight if master weights were turned on again.
      expect_no_state(draft, states[k].values, "none without master_weights");
    }
  }
  request_.has_counters() ? add_counter(draft) : add_given_step(draft);
}

void Step::add_weights_and_moments(Draft& draft) {
  const Tensor& param = draft.param;
  const Group& group = draft.parameter.group;
  const bool packed = group.precision.state_dtype == StateDtype::kInt8;
  KernelId& kernel = draft.kernel =
      without_moments(group.rule->slot, weight_storage(param, group.precision));
  kernel.by_rows = draft.parameter.rows;

  const Tensor* moments[kMostMoments] = {};
  bool mixed = false;
  for (size_t index = 0; index < group.rule->states.size(); ++index) {
    const DeclaredState& state = group.rule->states[index];
    const Name& key = packed ? state.codes : state.values;
    const bool is_used =
        group.states >> index & 1 || (state.when.or_present && request_.state(key));
    if (!state.is_moment() || !is_used) continue;
    const int k = kernel.moment_count();
    kernel.moments |= 1u << (state.array - kMoment);
    moments[k] = &claim_state(draft, key);
    moments[k]->expect_shape_of(param);
    // Whoever put it there believes that it is stepped.
    if (packed) expect_no_state(draft, state.values, "none beside 8-bit states");
    if (k > 0 && moments[k]->dtype == moments[0]->dtype) continue;
    kernel.format.state = moment_storage(state, *moments[k], param, group.precision, request_);
    mixed = k > 0;
  }
  // A kernel has one state format, so 16-bit moments beside float32 ones are widened for the step.
  if (mixed) kernel.format.state = StorageId::kFloat32;

  choose_order(draft, moments[0]);
  place(draft, kWeight, param, draft.strides, param.dtype);
  for (int k = 0; k < kernel.moment_count(); ++k) {
    const int32_t dtype = mixed ? widened_dtype(param) : moments[k]->dtype;
    place(draft, kMoment + k, *moments[k], draft.strides, dtype);
  }
}

void Step::choose_order(Draft& draft, const Tensor* moment) {
  const Rows* rows = draft.parameter.rows;
  // In these cases an element's place must tell its row and column.
  const bool is_row_major = draft.parameter.group.lr_scale || (rows && rows->is_sparse);
  const bool is_packed = draft.kernel.format.state == StorageId::kInt8Blocks;
  const int64_t* own = !is_packed ? visiting_order(draft.param, moment, rows)
                       : rows     ? nullptr
                                  : block_order(draft);
  if (!own) return;
  if (!is_row_major && (!rule_.is_factored() || is_channels_last(draft.param, own))) {
    draft.strides = own;
  } else if (is_packed) {
    draft.block_layout->label.refuse("blocks that run along the rows", "another order");
  }
}

// Its plan leaves the update out, so any kernel without moments will do.
void Step::add_idle_weights(Draft& draft) {
  const Tensor& param = draft.param;
  static const int kPlainest = find_rule("sgd")->slot;
  draft.kernel = without_moments(kPlainest, weight_storage(param, draft.parameter.group.precision));
  draft.strides = visiting_order(param, nullptr, false);
  place(draft, kWeight, param, draft.strides, param.dtype, false);
}

// Blocks run through the dimensions in the order that the state records, wherever the codes lie.
const int64_t* Step::block_order(Draft& draft) {
  const Tensor& param = draft.param;
  const Name& key = shared_keys().block_layout;
  const Label label = request_.label(key.text.c_str(), draft.parameter.position);
  const Tensor& layout = request_.claims.claim(request_.state(key), label, false);
  layout.expect_device(Device::cpu());
  layout.expect_dtype(kTorch.int64);
  const auto* order =
      static_cast<const int64_t*>(staging_.read(layout, layout.dtype, layout.device));

  draft.block_layout = &layout;

  bool fits = layout.numel == param.dim + 1 && order[param.dim] == param.numel, row_major = true;
  for (int64_t i = 0; fits && i < param.dim; ++i) {
    fits = uint64_t(order[i]) < uint64_t(param.dim) && std::count(order, order + i, order[i]) == 0;
    row_major &= order[i] == i;
  }
  if (!fits) {
    label.refuse(
        "the blocks of a tensor of shape " + param.shape(),
        "those of another; 8-bit states cannot be resized by hand, so use replace_parameter");
  }
  if (row_major) return nullptr;
  std::vector<int64_t> strides(param.dim);
  for (int64_t i = param.dim - 1, stride = 1; i >= 0; stride *= param.sizes[order[i--]]) {
    strides[order[i]] = stride;
  }
  return keep(std::move(strides));
}

void Step::add_scales(Draft& draft) {
  const Job& job = draft.job;
  std::vector<int64_t> shape{ceil_div<int64_t>(job.size, kBlockSize)};
  if (draft.parameter.rows) {
    expect_whole_rows(draft, request_.label("state_dtype=torch.int8", draft.parameter.position));
    shape = {job.rows, job.blocks_in_a_row()};
  }
  int array = kScale;
  for (const DeclaredState& state : draft.parameter.group.rule->states) {
    if (!state.is_moment() || !(draft.kernel.moments >> (state.array - kMoment) & 1)) continue;
    const Tensor& scales = claim_state(draft, state.scales);
    scales.expect_dtype(kTorch.float32);
    const bool fits = std::ranges::equal(shape, std::span(scales.sizes, scales.dim));
    if (!fits && (job.size > 0 || scales.numel > 0)) {
      scales.label.refuse("shape " + shape_text(shape.data(), shape.size()), scales.shape());
    }
    place(draft, array++, scales, nullptr, scales.dtype);
  }
}

// Any but a moment.
void Step::add_state(Draft& draft, const DeclaredState& state) {
  const Tensor& param = draft.param;
  const Tensor& tensor = claim_state(draft, state.values, state.extent == kPerElement);
  tensor.expect_dtype(dtype_for(state, param, draft.parameter.group.precision));
  if (state.extent == kPerLongSide) return;
  if (state.kind == State::kLowBits) return add_residual(draft, tensor);
  if (state.extent == kPerElement) tensor.expect_shape_of(param);
  if (state.extent == kPerTensor) {
    tensor.expect_one_element();
    tensor.expect_aligned();
  }
  if (state.extent == kPerRow) expect_whole_rows(draft, tensor.label);
  if (state.extent == kPerRow && (param.dim > 0 || tensor.dim > 0)) {
    expect_one_per_row(tensor, draft.job.rows, param.label,
                       "; replace_parameter carries it when rows change");
  }
  place(draft, state.array, tensor, state.extent == kPerElement ? draft.strides : nullptr,
        tensor.dtype);
}

void Step::add_residual(Draft& draft, const Tensor& bytes) {
  const Tensor& param = draft.param;
  if (bytes.dim != param.dim + 1 || bytes.sizes[param.dim] != 2 ||
      !std::equal(param.sizes, param.sizes + param.dim, bytes.sizes)) {
    bytes.label.refuse("a pair of bytes for each element of " + param.shape(), bytes.shape());
  }
  std::vector<int64_t> strides(draft.strides ? bytes.dim : 0, 1);
  for (int64_t d = 0; draft.strides && d < param.dim; ++d) strides[d] = 2 * draft.strides[d];
  place(draft, kResidual, bytes, draft.strides ? keep(std::move(strides)) : nullptr, bytes.dtype);
}

void Step::add_grad(Draft& draft) {
  const Tensor& grad = request_.claims.claim(*draft.parameter.grad, request_.unscales);
  grad.expect_device(draft.param.device);
  if (!draft.parameter.rows) grad.expect_shape_of(draft.param);
  draft.job.grad_storage = grad_storage(grad, draft.param, draft.kernel);
  place(draft, kGrad, grad, draft.strides, grad.dtype, request_.unscales);
}

void Step::add_given_step(Draft& draft) {
  draft.job.step = draft.work.given_step.word;
  draft.job.step_source = draft.work.given_step.source;
  if (const Name& key = shared_keys().repeats; request_.state(key)) {
    const Tensor& repeats = claim_state(draft, key);
    repeats.expect_room(kTorch.float64, draft.param.device, 2);
    draft.job.arrays[kRepeats] = repeats.data;
  }
}

void Step::add_counter(Draft& draft) {
  Job& job = draft.job;
  const Name& key = shared_keys().step;
  const Label label = request_.label(key.text.c_str(), draft.parameter.position);
  const Tensor& counter = request_.claims.claim(request_.state(key), label, true);
  counter.expect_dtype(kTorch.float32);
  counter.expect_one_element();
  counter.expect_aligned();
  job.step = uintptr_t(counter.data);
  const bool is_beside = counter.device == draft.param.device;
  job.counts_steps = is_beside && !job.is_idle;
  if (is_beside && job.is_idle) job.step_source = Source::kFloatPointer;
  if (!counter.device.is_cpu()) return counter.expect_device(draft.param.device);

  float* value = reinterpret_cast<float*>(counter.data);
  expect_in_range(*value, label, kNonNegative);
  if (is_beside) return;
  if (host_counters_.empty()) refuse_if_capturing(draft.param.device, counter);
  job.step = Number::of(job.is_idle ? *value : next_step(*value)).word;
  if (!job.is_idle) host_counters_.push_back({value, draft.work.settings});
}

Step::DeviceWork& Step::work_for(Device device, const Group& group) {
  auto work = std::find_if(work_.begin(), work_.end(), [&](const DeviceWork& other) {
    return other.launcher.device == device;
  });
  if (work == work_.end()) {
    require_backend(device);
    work_.push_back({Launcher(device, controls_on(device))});
    work = work_.end() - 1;
  }
  if (work->group != &group) {
    work->group = &group;
    work->settings = work->launcher.keep(group.settings_on(device, staging_));
    work->given_step = number_on(device, group.step, staging_);
  }
  return *work;
}

Controls Step::controls_on(Device device) {
  return {number_on(device, request_.grad_scale, staging_),
          number_on(device, request_.found_inf, staging_),
          number_on(device, request_.grad_norm, staging_), request_.unscales};
}

const Tensor& Step::claim_state(const Draft& draft, const Name& key, bool may_travel) {
  const Label label = request_.label(key.text.c_str(), draft.parameter.position);
  const Tensor& state = request_.claims.claim(request_.state(key), label, true);
  const Device device = draft.param.device;
  // An empty state has no memory to be in.
  if (state.numel == 0 && (state.device.is_cpu() || state.device == device)) return state;
  const bool is_offloaded = may_travel && draft.parameter.group.offloads && !device.is_cpu();
  state.expect_device(is_offloaded ? Device::cpu() : device);
  if (is_offloaded) {
    state.expect_aligned();
    if (!is_pinned(device, state)) label.refuse("pinned memory with offload=True", "other memory");
  }
  return state;
}

void Step::expect_no_state(const Draft& draft, const Name& key, const char* expected) {
  if (!request_.state(key)) return;
  request_.label(key.text.c_str(), draft.parameter.position).refuse(expected, "a tensor");
}

const int64_t* Step::keep(std::vector<int64_t> strides) {
  return kept_strides_.emplace_back(std::move(strides)).data();
}

// Points the job at the tensor if it has these strides and this dtype, and otherwise at a copy.
void Step::place(Draft& draft, int array, const Tensor& tensor, const int64_t* strides,
                 int32_t dtype, bool written) {
  const uintptr_t address = uintptr_t(tensor.data);
  // Weights alone are stepped where they lie even if misaligned.
  const bool misaligned = array == kResidual ? address % 2 : array != kWeight && tensor.misaligned;
  if (tensor.numel > 0 && (misaligned || tensor.dtype != dtype || !tensor.has_strides(strides))) {
    draft.copies.push_back({array, tensor, strides, dtype, written});
    return;
  }
  draft.job.arrays[array] = tensor.data;
  if (draft.job.element_bytes(array) > 0 && address % 16 != 0) draft.job.aligned = false;
}

}  // namespace fused_optim::host
