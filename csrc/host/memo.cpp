#include "memo.h"

#include <algorithm>
#include <mutex>

namespace fused_optim::host {
namespace {

// Enough for the optimizers of one program. Each takes about 700 bytes for a parameter.
constexpr size_t kMostMemos = 32;

constexpr uintptr_t kAlignment = 16;

std::mutex pool_mutex;

}  // namespace

// The most recent first.
std::list<Memo::Known>& Memo::pool() {
  static std::list<Known> memos;
  return memos;
}

Memo::Memo(Request& request) : request_(request) {
  const PyObject* first = request.parameters.empty() ? nullptr : request.parameters[0].param.raw();
  const std::lock_guard lock(pool_mutex);
  const auto own = std::find_if(pool().begin(), pool().end(),
                                [&](const Known& memo) { return memo.first_param == first; });
  if (own != pool().end()) {
    taken_.splice(taken_.begin(), pool(), own);
  } else {
    taken_.emplace_back().first_param = first;
  }
}

Memo::~Memo() {
  if (!known().written) return;
  const std::lock_guard lock(pool_mutex);
  pool().splice(pool().begin(), taken_);
  if (pool().size() > kMostMemos) pool().pop_back();
}

Memo::Circumstances Memo::circumstances_of(const Parameter& parameter) const {
  const Group& group = parameter.group;
  uint64_t options = 0;
  for (const int option : {group.rule->slot, int(group.states), int(group.precision.state_dtype)}) {
    options = options << 16 | option;
  }
  for (const bool option :
       {group.offloads, group.offloads_gradients, bool(group.lr_scale), bool(parameter.rows),
        group.precision.is_stochastic, request_.unscales, request_.allows_narrow_states,
        request_.has_counters(), parameter.grad && parameter.grad->lazy}) {
    options = options << 1 | option;
  }
  if (!parameter.grad) return {options, group.seed, uint64_t(parameter.position), ~0ull, 0};
  const Tensor& grad = *parameter.grad;
  const uint64_t device = uint64_t(grad.device.type) << 16 | uint16_t(grad.device.index);
  // A gradient that is written is a part of the proof that nothing overlaps.
  const uintptr_t address = uintptr_t(grad.data);
  return {options, group.seed, uint64_t(parameter.position),
          device << 32 | grad.dtype << 16 | grad.dim,
          request_.unscales ? address : address % kAlignment};
}

// Also collects the tensors.
bool Memo::finds_the_same_keys() {
  constexpr size_t kParametersAhead = 4, kKeysAhead = 12;
  const Known& memo = known();
  tensors_.reserve(memo.parameters.size() + memo.keys.size());
  for (size_t index = 0, key = 0, count = memo.parameters.size(); index < count; ++index) {
    const Parameter& parameter = request_.parameters[index];
    __builtin_prefetch(memo.parameters[std::min(index + kParametersAhead, count - 1)].entry);
    if (!request_.visit(parameter)) return false;
    tensors_.push_back(parameter.param);
    for (; key < memo.parameters[index].keys_end; ++key) {
      __builtin_prefetch(memo.keys[std::min(key + kKeysAhead, memo.keys.size() - 1)].object);
      Object state = request_.peek(*memo.keys[key].name);
      if (bool(state) != (memo.keys[key].object != nullptr)) return false;
      if (state) tensors_.push_back(std::move(state));
    }
  }
  return true;
}

bool Memo::finds_the_same_tensors() const {
  const uint64_t* next = known().fingerprints.data();
  for (size_t index = 0; index < tensors_.size(); ++index) {
    prefetch_after(tensors_, index);
    if (!has_fingerprint(tensors_[index], next)) return false;
  }
  return true;
}

// The other tensors lie where they did, so their memory can be read.
bool Memo::takes_the_new_gradients() {
  Known& memo = known();
  const int64_t* next = memo.numbers.data();
  const auto are_next = [&](const int64_t* numbers, int64_t count) {
    bool same = true;
    for (int64_t i = 0; i < count; ++i) same &= numbers[i] == *next++;
    return same;
  };
  for (size_t index = 0; index < memo.parameters.size(); ++index) {
    const Parameter& parameter = request_.parameters[index];
    KnownParameter& earlier = memo.parameters[index];
    if (!(circumstances_of(parameter) == earlier.circumstances)) return false;
    if (!parameter.grad) continue;
    const Tensor& grad = *parameter.grad;
    if (!are_next(grad.sizes, grad.dim) || !are_next(grad.strides, grad.dim)) return false;
    if (earlier.block_layout && !are_next(earlier.block_layout, grad.dim + 1)) return false;

    Job& job = earlier.item.job;
    if (job.arrays[kGrad] != grad.data && memo.written->meet(grad)) return false;
    job.arrays[kGrad] = grad.data;
    // A counter is validated by its value, where the host can read that.
    const float count = earlier.item.device.is_cpu() ? *reinterpret_cast<float*>(job.step) : 0;
    if (!(count >= 0 && count < INFINITY)) return false;
  }
  return true;
}

bool Memo::still_holds() {
  Known& memo = known();
  // So far only the tensors that hold numbers have been claimed.
  const std::vector<Claim>& numbers = request_.claims.overlaps().claims();
  const auto is_written = [&](const Claim& number) { return memo.written->meet(*number.tensor); };
  if (memo.written && memo.parameters.size() == request_.parameters.size() &&
      std::none_of(numbers.begin(), numbers.end(), is_written) && finds_the_same_keys() &&
      finds_the_same_tensors() && takes_the_new_gradients()) {
    return true;
  }
  memo = {memo.first_param, {}, {}, {}, {}, {}};
  return false;
}

void Memo::add(const Parameter& parameter, const Item& item, const Tensor* block_layout) {
  Known& memo = known();
  if (block_layout && (!block_layout->contiguous || block_layout->misaligned)) return;
  if (!append_fingerprint(parameter.param, memo.fingerprints)) return;
  for (const Name* name : request_.asked_keys()) {
    const Object state = request_.peek(*name);
    if (state && !append_fingerprint(state, memo.fingerprints)) return;
    memo.keys.push_back({name, state ? state.raw() : nullptr});
  }
  const auto* order = block_layout ? reinterpret_cast<const int64_t*>(block_layout->data) : nullptr;
  if (const Tensor* grad = parameter.grad) {
    memo.numbers.insert(memo.numbers.end(), grad->sizes, grad->sizes + grad->dim);
    memo.numbers.insert(memo.numbers.end(), grad->strides, grad->strides + grad->dim);
    if (order) memo.numbers.insert(memo.numbers.end(), order, order + grad->dim + 1);
  }
  memo.parameters.push_back(
      {item, circumstances_of(parameter), memo.keys.size(), request_.entry(), order});
}

void Memo::complete(WrittenRanges written) {
  if (known().parameters.size() == request_.parameters.size()) known().written = std::move(written);
}

}  // namespace fused_optim::host
