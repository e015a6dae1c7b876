// Converts whole moments to and from 8 bits, for checkpoints and changes of `state_dtype`.
#include <algorithm>

#include "backend.h"

namespace fused_optim::cpu {
namespace {

template <int Moments, uint32_t Squared, uint32_t Normalized>
void convert(Int8Codec<Moments, Squared, Normalized> codec, const BlockArrays& arrays, bool packs) {
  for (int64_t block = 0, first = 0; first < arrays.size; ++block, first += arrays.block_size) {
    const LoopIndex count = smaller(arrays.block_size, arrays.size - first);
    float values[Moments][kBlockSize], scales[Moments];
    uint8_t* codes[Moments];
    for (int k = 0; k < Moments; ++k) codes[k] = arrays.codes[k] + first;
    if (packs) {
      for (int k = 0; k < Moments; ++k) std::copy_n(arrays.values[k] + first, count, values[k]);
      const auto half_way = [](int, LoopIndex) { return 0x8000u; };
      codec.template store<WholeBlock>(values, count, half_way, codes, scales);
      for (int k = 0; k < Moments; ++k) arrays.scales[k][block] = scales[k];
    } else {
      for (int k = 0; k < Moments; ++k) scales[k] = arrays.scales[k][block];
      codec.load(codes, scales, count, values);
      for (int k = 0; k < Moments; ++k) std::copy_n(values[k], count, arrays.values[k] + first);
    }
  }
}

}  // namespace

void convert_blocks(KernelId id, const BlockArrays& arrays, bool packs) {
  Rules::visit_kernel(id, [&](auto kernel) {
    using K = decltype(kernel);
    if constexpr (K::kBlockwise) convert(typename K::Codec{}, arrays, packs);
  });
}

}  // namespace fused_optim::cpu
