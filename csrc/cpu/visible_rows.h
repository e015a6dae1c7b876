// Which rows of a tile are stepped.
#pragma once

#include "memory.h"
#include "tiles.h"

namespace fused_optim::cpu {

// A bit for each of eight bytes, set where that is not zero.
FO_INLINE uint64_t nonzero_bytes(const uint8_t* bytes) {
  constexpr uint64_t kLow7 = 0x7f7f7f7f7f7f7f7full;
  const uint64_t word = *reinterpret_cast<const Unaligned<uint64_t>*>(bytes);
  return ((((word & kLow7) + kLow7) | word) & ~kLow7) * 0x0002040810204081ull >> 56;
}

FO_INLINE int list_visible_rows(const RowSelection& selection, const RowTile& tile,
                                uint16_t* visible) {
  int count = 0, row = 0;
  for (; selection.mask && !selection.row_indices && row + 64 <= tile.rows; row += 64) {
    uint64_t bits = 0;
    FO_UNROLL
    for (int i = 0; i < 64; i += 8)
      bits |= nonzero_bytes(selection.mask + tile.first_candidate + row + i) << i;
    for (; bits; bits &= bits - 1) visible[count++] = uint16_t(row + __builtin_ctzll(bits));
  }
  for (; row < tile.rows; ++row) {
    visible[count] = uint16_t(row);
    count += selection.is_visible(tile.first_candidate + row);
  }
  return count;
}

// Whether the elements of a row are neighbours in every array.
FO_INLINE bool has_dense_rows(const Job& job) {
  return job.weight_strides.column == 1 && job.state_strides.column == 1 &&
         job.grad_strides.column == 1;
}

}  // namespace fused_optim::cpu
