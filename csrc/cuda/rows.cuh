// What the kernels of the row traversal share.
#pragma once

#include "core/row_selection.h"
#include "table.cuh"

namespace fused_optim::cuda {

constexpr int kRowThreads = 128;
constexpr int kRowTileElements = kRowThreads * 32;

// A run of the gradient's elements. It begins and ends anywhere in a row, because tiles of whole
// rows would start off a 128-byte line, which costs a sixth of the bandwidth.
class RowTile {
 public:
  int64_t start;
  int64_t first_candidate;
  int elements;
  // A row that is wider than a tile counts as one of a tile's width that ends in the same place.
  int columns;
  int columns_before;  // of the first row, before the tile
  bool starts_a_row;

  __device__ explicit RowTile(const Job& job) {
    start = int64_t(blockIdx.x - job.first_tile) * kRowTileElements;
    first_candidate = uint64_t(start) / uint64_t(job.width);
    elements = int(smaller<int64_t>(job.candidates * job.width - start, kRowTileElements));
    columns = int(smaller<int64_t>(job.width, kRowTileElements));
    const int64_t left_in_row = (first_candidate + 1) * job.width - start;
    columns_before = columns - int(smaller<int64_t>(left_in_row, columns));
    starts_a_row = left_in_row == job.width;
    inverse_ = 0x7fffffffu / columns + 1;
  }

  // `count / columns`, as a multiplication.
  __device__ int whole_rows_in(int count) const { return __umulhi(2 * count, inverse_); }
  __device__ int row_of(int element) const { return whole_rows_in(columns_before + element); }
  __device__ int rows() const { return row_of(elements - 1) + 1; }
  __device__ int first_element_of(int row) const { return row * columns - columns_before; }
  __device__ int column_of(int element) const {
    return element - first_element_of(row_of(element));
  }

 private:
  static_assert(kRowTileElements <= 1 << 14, "exact while count * columns < 2^31");
  uint32_t inverse_;
};

using RowKernel = void (*)(Table);

// Each form serves all that the ones before it do, and takes longer.
enum class RowForm {
  kPlain,        // a mask, dense arrays, and one plan for all elements
  kWithOptions,  // those of row_options.cuh
  kScattered,
};

// The first that serves all of the batch.
RowForm form_of(const Batch& batch);

int64_t count_row_tiles(const Job& job);

// Finds the rows, advances their own states, and steps them. `measure` may be null.
cudaError_t run_rows(const Batch& batch, const Table& table, uint32_t tiles, void* stream,
                     RowKernel measure, RowKernel step);

}  // namespace fused_optim::cuda
