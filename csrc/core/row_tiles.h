// How the row traversal cuts a parameter into tiles, and which rows it visits.
#pragma once

#include "job.h"

namespace fused_optim {

constexpr int kMaxTileRows = 4096;

// Some candidate rows, or a slice of one that is wider than a tile.
struct RowTile {
  int64_t first_candidate;
  int64_t first_column;
  int rows;
  int columns;
};

// Tiles of at most `Elements`.
template <int64_t Elements>
struct RowTiles {
  static FO_INLINE int64_t slices_per_row(const Job& job) { return ceil_div(job.width, Elements); }

  // Sets the job's tile height and returns its number of tiles.
  static int64_t cut(Job& job) {
    if (job.size == 0 || job.candidates == 0) return 0;
    const int64_t rows = smaller<int64_t>(Elements / job.width, kMaxTileRows);
    // Multiples of 32 rows start on a cache line, and multiples of 8 on a pack.
    const int64_t multiple = rows >= 32 ? 32 : rows >= 8 ? 8 : 1;
    job.tile_rows = int32_t(larger<int64_t>(rows / multiple * multiple, 1));
    return ceil_div<int64_t>(job.candidates, job.tile_rows) * slices_per_row(job);
  }

  static FO_INLINE RowTile at(const Job& job, uint32_t index) {
    const uint32_t slices = uint32_t(slices_per_row(job));
    const int64_t first_candidate = int64_t(index / slices) * job.tile_rows;
    const int64_t first_column = int64_t(index % slices) * Elements;
    return {first_candidate, first_column,
            int(smaller<int64_t>(job.tile_rows, job.candidates - first_candidate)),
            int(smaller(Elements, job.width - first_column))};
  }
};

// Candidates index the gradient's rows. Unless that is sparse, they are the parameter's rows too.
struct RowSelection {
  const uint8_t* mask;
  const int64_t* row_indices;
  int64_t size, width;

  explicit FO_INLINE RowSelection(const Job& job)
      : mask(static_cast<const uint8_t*>(job.arrays[kMask])),
        row_indices(static_cast<const int64_t*>(job.arrays[kRowIndex])),
        size(job.size),
        width(job.width) {}

  FO_INLINE int64_t row(int64_t candidate) const {
    return row_indices ? row_indices[candidate] : candidate;
  }

  FO_INLINE bool is_visible(int64_t candidate) const {
    if (!row_indices) return mask[candidate];
    // The host cannot check indices on a GPU without waiting for it.
    const uint64_t index = uint64_t(row_indices[candidate]);
    const bool inside = index < uint64_t(size) && index * uint64_t(width) < uint64_t(size);
    return inside && (!mask || mask[index]);
  }
};

// Calls `visitor` with an unsigned integer as wide as the job's gradient elements.
template <class Visitor>
FO_INLINE void visit_grad_bits(const Job& job, Visitor visitor) {
  if (job.grad_bytes == 2) return visitor(uint16_t{});
  if (job.grad_bytes == 4) return visitor(uint32_t{});
  return visitor(uint64_t{});
}

// True unless the float with these bits is 0 or -0.
template <class Bits>
FO_INLINE bool is_nonzero(Bits bits) {
  return Bits(bits << 1) != 0;
}

}  // namespace fused_optim
