// The stages that sum along rows and columns. Unless its tile is a strip, a block works out some
// rows' terms in shared memory, and adds them up both ways from there.
#pragma once

#include "strips.cuh"

namespace fused_optim::cuda {

constexpr int kLineThreads = Tiling::kGpuColumns;

// Of `count` elements, in rows of `columns` that start at `first`. N divides both.
template <class K, int N>
__device__ __forceinline__ void fill_terms(const Job& job, const PlanFor<K>& plan, int64_t first,
                                           int columns, int count, typename K::Real* terms) {
  using Access = std::conditional_t<N == 1, Interleaved<1, 1>, Whole<N>>;
  const Arrays<K> arrays(job);
  const int64_t pitch = job.factored.own.columns;
#pragma unroll 2
  for (int at = threadIdx.x * N; at < count; at += kLineThreads * N) {
    Access access{first + unsigned(at) / columns * pitch + unsigned(at) % columns};
    if constexpr (N == 1) {
      const int64_t in_a_matrix = job.factored.own.rows * pitch;
      if (job.channels > 1) access.first = transposed(access.first, job.channels, in_a_matrix);
      access.remaining = 1;
    }
    const Pack<typename K::Real, N> own = load_pack(arrays, access, true).terms(plan);
    Whole<N>{at}.store(terms, own);
  }
}

// `tile_row` is the first one's number in the tile.
template <class Real>
__device__ __forceinline__ void sum_rows(const LineTile<Real>& tile, const Real* terms,
                                         int tile_row, int rows) {
  const int columns = int(tile.size.columns), height = int(tile.size.rows);
  const auto write = [&](unsigned row, Real sum) {
    tile.row_sums((tile_row + row) / height)[(tile_row + row) % height] = sum;
  };
  if (columns >= kWarp) {
    for (int row = threadIdx.x / kWarp; row < rows; row += kLineThreads / kWarp) {
      Real sum = 0;
      for (int i = threadIdx.x % kWarp; i < columns; i += kWarp) sum += terms[row * columns + i];
      sum = sum_over_warp(sum);
      if (threadIdx.x % kWarp == 0) write(row, sum);
    }
    return;
  }
  for (int row = threadIdx.x; row < rows; row += kLineThreads) {
    Real sum = 0;
    // Neighbours start at different columns, or they would wait for the same bank.
    for (int i = 0, column = row % columns; i < columns; ++i) {
      sum += terms[row * columns + column];
      column = column + 1 == columns ? 0 : column + 1;
    }
    write(row, sum);
  }
}

// `shared` has room for each warp's sums of the columns.
template <class K>
__device__ __forceinline__ void sum_strip(const Job& job, const PlanFor<K>& plan,
                                          const LineTile<float>& tile, float* shared) {
  constexpr int N = kStripPack, kWarps = kLineThreads / kWarp;
  float* row_sums = tile.row_sums(0);
  Pack<float, N> columns{};
  visit_strip<K, kWarps, kStripBytes<K>>(job, tile, [&](auto& fragment, int row, InTile place) {
    const Pack<float, N> terms = fragment.terms(plan);
    float sum = 0;
    FO_UNROLL
    for (int i = 0; i < N; ++i) {
      const float term = place.is_inside ? terms.at[i] : 0;
      columns.at[i] += term;
      sum += term;
    }
    sum = sum_over_warp(sum);
    if (threadIdx.x % kWarp == 0 && place.is_inside) row_sums[row] = sum;
  });
  Whole<N>{threadIdx.x * N}.store(shared, columns);
  __syncthreads();
  float sum = 0;
  FO_UNROLL
  for (int warp = 0; warp < kWarps; ++warp) sum += shared[warp * Tiling::kGpuColumns + threadIdx.x];
  if (threadIdx.x < tile.size.columns) tile.column_sums(0)[threadIdx.x] = sum;
}

template <class K>
__global__ void __launch_bounds__(kLineThreads, 1024 / kLineThreads) sum_lines(const Table table) {
  using Real = typename K::Real;
  constexpr int kPack = WarpShape<K>::kPack;
  __shared__ alignas(16) Real terms[Tiling::kGpuElements];
  const Task& task = table.find(blockIdx.x);
  const Job& job = task.job;
  const auto plan = task.plan.as<PlanFor<K>>();
  if (plan.skipped) return;
  const LineTile<Real> tile(job, blockIdx.x - job.first_tile, true);
  if constexpr (std::is_same_v<Real, float>) {
    if (has_strips(job)) return sum_strip<K>(job, plan, tile, terms);
  }
  const int matrices = int(tile.size.matrices), columns = int(tile.size.columns);
  const int all_rows = matrices * int(tile.size.rows), at_once = Tiling::kGpuElements / columns;
  const int64_t pitch = job.factored.own.columns;
  const bool has_packs = job.aligned && pitch % kPack == 0 && job.channels == 1;

  // A tile of several matrices takes one turn. In any other, a thread keeps to one column.
  Real earlier = 0;
  for (int done = 0; done < all_rows; done += at_once) {
    const int rows = smaller(at_once, all_rows - done);
    const int64_t first = tile.first_element() + done * pitch;
    if (has_packs) {
      fill_terms<K, kPack>(job, plan, first, columns, rows * columns, terms);
    } else {
      fill_terms<K, 1>(job, plan, first, columns, rows * columns, terms);
    }
    __syncthreads();
    sum_rows(tile, terms, done, rows);
    const int height = rows / matrices;
    for (unsigned at = threadIdx.x; at < matrices * columns; at += kLineThreads) {
      const int matrix = matrices > 1 ? at / columns : 0, column = at - matrix * columns;
      const Real* own = terms + matrix * height * columns + column;
      Real sum = earlier;
#pragma unroll 8
      for (int row = 0; row < height; ++row) sum += own[row * columns];
      if (done + rows < all_rows) {
        earlier = sum;
      } else {
        tile.column_sums(matrix)[column] = sum;
      }
    }
    __syncthreads();
  }
}

inline int64_t count_line_blocks(const Job& job) { return Tiling(job, true).tiles; }

// In sums.cu.
cudaError_t join_lines(const Table& table, uint32_t blocks, void* stream);
cudaError_t advance_lines(const Batch&, const Table& table, uint32_t blocks, void* stream);

template <class K>
cudaError_t launch_lines(const Batch&, const Table& table, uint32_t blocks, void* stream) {
  const cudaError_t error = launch(sum_lines<K>, blocks, kLineThreads, stream, table);
  return error == cudaSuccess ? join_lines(table, blocks, stream) : error;
}

}  // namespace fused_optim::cuda
