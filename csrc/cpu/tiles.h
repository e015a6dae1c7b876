// The pieces of work that threads share out.
#pragma once

#include "core/row_selection.h"

namespace fused_optim::cpu {

constexpr int64_t kTileElements = 32768;
constexpr int kMaxTileRows = 4096;

// Some candidate rows, or a slice of one that is wider than a tile.
struct RowTile {
  int64_t first_candidate;
  int64_t first_column;
  int rows;
  int columns;

  // Sets the job's tile height and returns its number of tiles.
  static int64_t cut(Job& job) {
    if (job.size == 0 || job.candidates == 0) return 0;
    const int64_t rows = smaller<int64_t>(kTileElements / job.width, kMaxTileRows);
    // Multiples of 32 rows start on a cache line.
    job.tile_rows = int32_t(rows >= 32 ? rows / 32 * 32 : larger<int64_t>(rows, 1));
    return ceil_div<int64_t>(job.candidates, job.tile_rows) * ceil_div(job.width, kTileElements);
  }

  static FO_INLINE RowTile at(const Job& job, uint32_t index) {
    const uint32_t slices = uint32_t(ceil_div(job.width, kTileElements));
    const int64_t first_candidate = int64_t(index / slices) * job.tile_rows;
    const int64_t first_column = int64_t(index % slices) * kTileElements;
    return {first_candidate, first_column,
            int(smaller<int64_t>(job.tile_rows, job.candidates - first_candidate)),
            int(smaller(kTileElements, job.width - first_column))};
  }
};

}  // namespace fused_optim::cpu
