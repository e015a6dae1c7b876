// The ops that exist on the CPU alone.
#include "backends.h"
#include "core/rules.h"
#include "cpu/backend.h"
#include "ops.h"
#include "overlap.h"

namespace fused_optim::ops {

void convert_blocks(StableIValue* stack, uint64_t, uint64_t) {
  Arguments arguments(stack);
  const TensorList values = arguments.tensors();
  const TensorList codes = arguments.tensors();
  const TensorList scales = arguments.tensors();
  const std::vector<int64_t> squares = arguments.integers();
  const bool packs = arguments.value<bool>();

  // The format depends only on which states are second moments, so any rule that agrees will do.
  std::optional<RuleId> found;
  for (const RuleId rule : kRules) {
    visit_rule(rule, [&](auto tag) {
      std::vector<int64_t> pattern;
      for (int k = 0; k < tag.kStates; ++k) pattern.push_back(tag.is_square(k));
      if (pattern == squares) found = rule;
    });
  }
  if (!found)
    Label{"squares"}.refuse("the states of a rule", shape_text(squares.data(), squares.size()));
  expect_length("values", values.size(), squares.size());
  expect_length("codes", codes.size(), squares.size());
  expect_length("scales", scales.size(), squares.size());

  std::vector<Tensor> tensors;
  tensors.reserve(3 * squares.size());
  OverlapCheck overlaps(tensors.capacity());
  const auto flat = [&](AtenTensorHandle handle, Label label, int32_t dtype, int64_t length) {
    const Tensor& tensor = tensors.emplace_back(handle, label);
    tensor.expect_device(Device::cpu());
    tensor.expect_dtype(dtype);
    tensor.expect_aligned();
    if (!tensor.contiguous) label.refuse("a contiguous tensor", "a strided one");
    expect_length(label.name, tensor.numel, length);
    overlaps.add(tensor, true);
    return static_cast<void*>(tensor.data);
  };
  cpu::BlockArrays arrays{};
  arrays.size = Tensor(values[0], {"values", 0}).numel;
  for (int64_t k = 0; k < int64_t(squares.size()); ++k) {
    arrays.values[k] =
        static_cast<float*>(flat(values[k], {"values", k}, kTorch.float32, arrays.size));
    arrays.codes[k] = static_cast<uint8_t*>(flat(codes[k], {"codes", k}, kTorch.int8, arrays.size));
    arrays.scales[k] = static_cast<float*>(
        flat(scales[k], {"scales", k}, kTorch.float32, ceil_div<int64_t>(arrays.size, kBlockSize)));
  }
  overlaps.finish();
  (packs ? cpu::pack_blocks : cpu::unpack_blocks)(*found, arrays);
}

void cpu_instruction_set(StableIValue* stack, uint64_t, uint64_t) {
  require_backend(Device::cpu());
  stack[0] = torch::stable::detail::from(std::string(cpu::instruction_set()));
}

}  // namespace fused_optim::ops
