// Converts whole moments to and from 8 bits, for checkpoints and changes of `state_dtype`.
#include <algorithm>

#include "backend.h"

namespace fused_optim::cpu {

void convert_blocks(MomentKinds kinds, const BlockArrays& arrays, bool packs) {
  const Int8Codec<MomentKinds> codec{kinds};
  for (int64_t block = 0, first = 0, count; first < arrays.size; ++block, first += count) {
    count = smaller(arrays.block_size, arrays.width - first % arrays.width);
    float values[kMostMoments][kBlockSize], scales[kMostMoments] = {};
    uint8_t* codes[kMostMoments] = {};
    for (int k = 0; k < kinds.count; ++k) codes[k] = arrays.codes[k] + first;
    if (packs) {
      for (int k = 0; k < kinds.count; ++k) std::copy_n(arrays.values[k] + first, count, values[k]);
      const auto half_way = [](int, LoopIndex) { return 0x8000u; };
      codec.store<kBlockSize>(WholeBlock{}, values, count, half_way, codes, scales);
      for (int k = 0; k < kinds.count; ++k) arrays.scales[k][block] = scales[k];
    } else {
      for (int k = 0; k < kinds.count; ++k) scales[k] = arrays.scales[k][block];
      codec.load(codes, scales, count, values);
      for (int k = 0; k < kinds.count; ++k) std::copy_n(values[k], count, arrays.values[k] + first);
    }
  }
}

}  // namespace fused_optim::cpu
