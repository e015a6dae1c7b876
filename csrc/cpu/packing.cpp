// Converts whole states to and from 8 bits, for checkpoints.
#include <algorithm>

#include "backend.h"
#include "core/rules.h"

namespace fused_optim::cpu {
namespace {

template <class Rule>
void convert(const BlockArrays& arrays, bool packs) {
  for (int64_t first = 0; first < arrays.size; first += kBlockSize) {
    const int count = int(smaller<int64_t>(kBlockSize, arrays.size - first));
    float values[Rule::kStates][kBlockSize], scales[Rule::kStates];
    uint8_t* codes[Rule::kStates];
    for (int k = 0; k < Rule::kStates; ++k) {
      codes[k] = arrays.codes[k] + first;
      if (packs) {
        std::copy_n(arrays.values[k] + first, count, values[k]);
      } else {
        scales[k] = arrays.scales[k][first / kBlockSize];
      }
    }
    if (packs) {
      const auto half_way = [](int, int) { return 0x8000u; };
      Int8Blocks::store<Rule, WholeBlock>(values, count, half_way, codes, scales);
      for (int k = 0; k < Rule::kStates; ++k) arrays.scales[k][first / kBlockSize] = scales[k];
    } else {
      Int8Blocks::load<Rule>(codes, scales, count, values);
      for (int k = 0; k < Rule::kStates; ++k)
        std::copy_n(values[k], count, arrays.values[k] + first);
    }
  }
}

}  // namespace

void pack_blocks(RuleId rule, const BlockArrays& arrays) {
  visit_rule(rule, [&](auto tag) { convert<decltype(tag)>(arrays, true); });
}

void unpack_blocks(RuleId rule, const BlockArrays& arrays) {
  visit_rule(rule, [&](auto tag) { convert<decltype(tag)>(arrays, false); });
}

}  // namespace fused_optim::cpu
