#include "request.h"

namespace fused_optim::ops {
namespace {

constexpr Range kBeta{0, 1, "a number in [0, 1)"};
constexpr Range kPositive{0x1p-1022, INFINITY, "a finite number > 0"};
constexpr Range kFromOne{1, INFINITY, "a step count >= 1"};

constexpr struct {
  const char* name;
  const Range& range;
} kSettingRules[kSettingCount] = {
    {"beta1", kBeta},
    {"beta2", kBeta},
    {"beta3", kBeta},
    {"eps", kNonNegative},
    {"weight_decay", kNonNegative},
    {"max_grad_norm", kNonNegative},
    {"step", kFromOne},
    {"bias_correction1", kPositive},
    {"bias_correction2", kPositive},
    {"bias_correction3_sqrt", kPositive},
};

}  // namespace

void expect_length(const char* name, size_t length, size_t wanted) {
  if (length != wanted)
    Label{name}.refuse("length " + std::to_string(wanted), std::to_string(length));
}

void Request::validate(uint32_t allowed_flags) {
  expect_length("grads", grads.size(), params.size());
  expect_length("group_settings", group_settings.size(), group_sizes.size());
  expect_length("lrs", lrs.size(), group_sizes.size());
  expect_length("settings", settings.size(), flags.size() * kSettingCount);
  expect_length("seeds", seeds.size(), flags.size());
  expect_length("number_places", number_places.size(), number_tensors.size());
  if (!noise_ids.empty()) expect_length("noise_ids", noise_ids.size(), params.size());
  if (masks.size() > 1) expect_length("masks", masks.size(), params.size());

  const auto expect_below = [](Label label, int64_t value, size_t limit) {
    if (uint64_t(value) < limit) return;
    label.refuse("a number in [0, " + std::to_string(limit) + ")", std::to_string(value));
  };
  expect_below({"the number of different groups"}, flags.size(), 1 << 16);
  size_t grouped = 0;
  for (int64_t group = 0; group < int64_t(group_sizes.size()); ++group) {
    expect_below({"group_sizes", group}, group_sizes[group], params.size() + 1);
    expect_below({"group_settings", group}, group_settings[group], flags.size());
    grouped += group_sizes[group];
  }
  expect_length("params", params.size(), grouped);
  for (int64_t row = 0; row < int64_t(flags.size()); ++row) {
    if (flags[row] & ~int64_t(allowed_flags)) {
      Label{"flags", row}.refuse("options that this optimizer has", std::to_string(flags[row]));
    }
    // Requantising a block would move the elements that are to stay.
    if ((flags[row] & kSkipZeroGrads) && (flags[row] & kInt8States)) {
      fail("skip_zero_grads is not built for state_dtype=torch.int8");
    }
  }

  numbers_.reserve(number_tensors.size() + 3);
  tensor_at_.resize(lrs.size() + settings.size());
  for (int64_t i = 0; i < int64_t(number_tensors.size()); ++i) {
    expect_below({"number_places", i}, number_places[i], tensor_at_.size());
    tensor_at_[number_places[i]] = add_number(number_tensors, i, number_label(number_places[i]));
  }
  grad_scale_ = add_number(grad_scale, 0, {"grad_scale"});
  found_inf_ = add_number(found_inf, 0, {"found_inf"});
  grad_norm_ = add_number(grad_norm, 0, {"grad_norm"});
}

const Tensor* Request::add_number(const TensorList& list, size_t index, Label label) {
  return index < list.size() ? &numbers_.emplace_back(list[index], label) : nullptr;
}

Label Request::number_label(size_t place) const {
  if (place < lrs.size()) return {"lr", lrs.size() > 1 ? int64_t(place) : -1};
  return {kSettingRules[(place - lrs.size()) % kSettingCount].name};
}

Number Request::lr_for(const NumberReader& reader, size_t group) const {
  return reader.read(lrs[group], tensor_at_[group], number_label(group), kNonNegative);
}

Settings Request::settings_for(const NumberReader& reader, size_t group) const {
  const size_t row = group_settings[group];
  Settings result{};
  result.flags = uint32_t(flags[row]);
  for (int setting = 0; setting < kSettingCount; ++setting) {
    const size_t index = row * kSettingCount + setting;
    const Label label{kSettingRules[setting].name, lrs.size() > 1 ? int64_t(group) : -1};
    const bool unused = setting == kStep && result.has(kNoBiasCorrection);
    const Number number = reader.read(settings[index], tensor_at_[lrs.size() + index], label,
                                      unused ? kNonNegative : kSettingRules[setting].range);
    result.words[setting] = number.word;
    result.sources[setting] = number.source;
  }
  const bool clips = result.sources[kMaxGradNorm] != Source::kValue || result[kMaxGradNorm] != 0;
  if ((clips || result.has(kSkipNonfinite)) && grad_norm.empty()) {
    Label{"grad_norm"}.refuse("a tensor, for max_grad_norm or skip_nonfinite", "None");
  }
  return result;
}

Controls Request::controls_for(const NumberReader& reader) const {
  return {reader.read(1, grad_scale_, {"grad_scale"}, kAnyNumber),
          reader.read(0, found_inf_, {"found_inf"}, kAnyNumber),
          reader.read(0, grad_norm_, {"grad_norm"}, kAnyNumber), grad_scale_ != nullptr};
}

}  // namespace fused_optim::ops
