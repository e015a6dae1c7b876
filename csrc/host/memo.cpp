#include "memo.h"

namespace fused_optim::host {
namespace {

// Enough for the optimizers of one program. Each takes about a kilobyte for a parameter.
constexpr size_t kMostMemos = 32;

constexpr uintptr_t kAlignment = 16;

}  // namespace

// The most recent first. Python's lock guards it.
std::list<Memo::Known>& Memo::pool() {
  static std::list<Known> memos;
  return memos;
}

Memo::Memo(Request& request) : request_(request) {
  const PyObject* first = request.parameters.empty() ? nullptr : request.parameters[0].param.raw();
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
  pool().splice(pool().begin(), taken_);
  if (pool().size() > kMostMemos) pool().pop_back();
}

template <class Sink>
bool Memo::describe(const Parameter& parameter, const KnownParameter& known_parameter,
                    size_t first_key, Sink sink) {
  if (!parameter.grad) return false;
  const Group& group = parameter.group;
  const Tensor& grad = *parameter.grad;
  const int64_t facts[] = {
      request_.rule.index | group.states << 8 | group.averages << 16 |
          group.is_on(kMasterWeights) << 17 | group.is_on(kRounding) << 18 |
          int(group.state_dtype()) << 19 | request_.unscales << 22 |
          request_.allows_narrow_states << 23 | request_.has_counters() << 24 | grad.lazy << 25,
      int64_t(group.seed), int64_t(request_.noise_id()),
      grad.dim | int64_t(grad.dtype) << 16 | int64_t(grad.device.type) << 32, grad.device.index,
      // A gradient that is written takes part in the proof that nothing overlaps.
      int64_t(request_.unscales ? uintptr_t(grad.data) : uintptr_t(grad.data) % kAlignment)};
  if (!sink(facts, std::size(facts)) || !sink(grad.sizes, grad.dim) ||
      !sink(grad.strides, grad.dim)) {
    return false;
  }

  const auto describe_tensor = [&](Object object) {
    if (!is_plain_tensor(object)) return false;
    TensorObject tensor(std::move(object));
    Fingerprint print;
    const bool has_one = tensor.take_fingerprint(print);
    states_.push_back(std::move(tensor).release());
    return has_one && sink(print.data(), print.size());
  };
  if (!describe_tensor(parameter.param)) return false;
  for (size_t key = first_key; key < known_parameter.keys_end; ++key) {
    const int64_t absent = -1;
    Object state = request_.state(*known().keys[key]);
    if (!(state ? describe_tensor(std::move(state)) : sink(&absent, 1))) return false;
  }
  // Its tensor has just been found to lie where it did.
  return sink(known_parameter.block_layout, known_parameter.block_layout_size);
}

bool Memo::compare() {
  Known& memo = known();
  if (!memo.written || memo.parameters.size() != request_.parameters.size()) return false;
  for (const Claim& number : request_.claims.overlaps().claims()) {
    if (memo.written->meet(*number.tensor)) return false;
  }
  states_.reserve(memo.parameters.size() + memo.keys.size());
  size_t key = 0, word = 0;
  for (size_t index = 0; index < memo.parameters.size(); ++index) {
    const Parameter& parameter = request_.parameters[index];
    KnownParameter& earlier = memo.parameters[index];
    const auto is_the_same = [&](const auto* words, size_t count) {
      if (count > earlier.words_end - word) return false;
      word += count;
      return count == 0 || memcmp(&memo.words[word - count], words, count * sizeof(*words)) == 0;
    };
    request_.visit(parameter);
    if (!describe(parameter, earlier, key, is_the_same) || word != earlier.words_end) return false;
    key = earlier.keys_end;

    Job& job = earlier.item.job;
    if (job.arrays[kGrad] != parameter.grad->data && memo.written->meet(*parameter.grad))
      return false;
    job.arrays[kGrad] = parameter.grad->data;
    // A counter is validated by its value, where the host can read that.
    const float count = earlier.item.device.is_cpu() ? *reinterpret_cast<float*>(job.step) : 0;
    if (!(count >= 0 && count < INFINITY)) return false;
  }
  return true;
}

bool Memo::still_holds() {
  if (compare()) return true;
  Known& memo = known();
  memo.parameters.clear();
  memo.keys.clear();
  memo.words.clear();
  memo.written.reset();
  return false;
}

void Memo::add(const Parameter& parameter, const Item& item, const Tensor* block_layout) {
  if (block_layout && (!block_layout->contiguous || block_layout->misaligned)) return;
  Known& memo = known();
  const size_t first_key = memo.keys.size();
  memo.keys.insert(memo.keys.end(), request_.asked_keys().begin(), request_.asked_keys().end());
  KnownParameter added{
      item, memo.keys.size(), 0,
      block_layout ? reinterpret_cast<const int64_t*>(block_layout->data) : nullptr,
      block_layout ? int(block_layout->numel) : 0};
  const auto append = [&](const auto* words, size_t count) {
    memo.words.insert(memo.words.end(), words, words + count);
    return true;
  };
  if (!describe(parameter, added, first_key, append)) return;
  added.words_end = memo.words.size();
  memo.parameters.push_back(added);
}

void Memo::complete(WrittenRanges written) {
  if (known().parameters.size() == request_.parameters.size()) known().written = std::move(written);
}

}  // namespace fused_optim::host
