#include "blocks.h"

#include "claims.h"
#include "cpu/backend.h"
#include "numbers.h"

namespace fused_optim::host {

void convert_blocks(const Declaration& rule, uint32_t moments, const Object& values,
                    const Object& codes, const Object& scales, int64_t block_size, int64_t width,
                    bool packs) {
  expect_in_range(block_size, {"block_size"}, {1, kBlockSize + 1, "at most a block"});
  const MomentKinds kinds = moment_kinds(rule.info.states, moments);
  Claims claims(true);
  const Tensor& first = claims.hold(claims.expect(values[0], {"values"}), {"values"});

  const auto flat = [&](const Object& object, const char* name, int32_t dtype, int64_t length) {
    const Tensor& tensor = claims.claim(object, {name}, false);
    tensor.expect_device(Device::cpu());
    tensor.expect_dtype(dtype);
    tensor.expect_aligned();
    if (!tensor.contiguous || tensor.numel != length) {
      tensor.label.refuse(std::to_string(length) + " contiguous elements", tensor.shape());
    }
    return static_cast<void*>(tensor.data);
  };
  if (first.numel == 0) return;
  if (width < 1 || first.numel % width != 0) first.label.refuse("whole rows", first.shape());
  cpu::BlockArrays arrays{first.numel, block_size, width, {}, {}, {}};
  const int64_t blocks = arrays.size / width * ceil_div(width, block_size);
  for (int k = 0; k < kinds.count; ++k) {
    arrays.values[k] = static_cast<float*>(flat(values[k], "values", kTorch.float32, arrays.size));
    arrays.codes[k] = static_cast<uint8_t*>(flat(codes[k], "codes", kTorch.int8, arrays.size));
    arrays.scales[k] = static_cast<float*>(flat(scales[k], "scales", kTorch.float32, blocks));
  }
  const WithoutLock unlocked;
  cpu::convert_blocks(kinds, arrays, packs);
}

}  // namespace fused_optim::host
