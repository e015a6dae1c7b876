// How the row traversal cuts a parameter into tiles, and which rows it visits.
#pragma once

#include "job.h"

namespace fused_optim {

constexpr int kMaxTileRows = 4096;
constexpr int64_t kRowTileElements = 32768;

// Some candidate rows, or a slice of one that is wider than a tile.
struct RowTile {
  int64_t first_candidate;
  int64_t first_column;
  int rows;
  int columns;
};

FO_INLINE int64_t slices_per_row(const Job& job) { return ceil_div(job.width, kRowTileElements); }

// Sets the job's tile height and returns its number of tiles.
inline int64_t cut_into_row_tiles(Job& job, int64_t tile_elements) {
  if (job.size == 0 || job.candidates == 0) return 0;
  const int64_t rows = smaller<int64_t>(tile_elements / job.width, kMaxTileRows);
  // Multiples of 32 rows start on a cache line.
  job.tile_rows = int32_t(rows >= 32 ? rows / 32 * 32 : larger<int64_t>(rows, 1));
  return ceil_div<int64_t>(job.candidates, job.tile_rows) * slices_per_row(job);
}

FO_INLINE RowTile row_tile(const Job& job, uint32_t index) {
  const uint32_t slices = uint32_t(slices_per_row(job));
  const int64_t first_candidate = int64_t(index / slices) * job.tile_rows;
  const int64_t first_column = int64_t(index % slices) * kRowTileElements;
  return {first_candidate, first_column,
          int(smaller<int64_t>(job.tile_rows, job.candidates - first_candidate)),
          int(smaller(kRowTileElements, job.width - first_column))};
}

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
