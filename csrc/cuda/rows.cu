// The passes of the row traversal: finding the rows, advancing their own states, and the update.
#include "core/row_states.h"
#include "pack.cuh"
#include "rows.cuh"

namespace fused_optim::cuda {
namespace {

constexpr int kThreads = kRowThreads;

__global__ void __launch_bounds__(kThreads) derive_masks(const Table table) {
  const Job& job = table.find(blockIdx.x).job;
  if (!job.derives_mask) return;
  const RowTile tile(job);
  uint8_t* mask = job.array<uint8_t>(kMask) + tile.first_candidate;
  visit_grad_bits(job, [&](auto zero) {
    if (job.is_strided) {
      for (int element = threadIdx.x; element < tile.elements; element += kThreads) {
        const int64_t row = tile.first_candidate + tile.row_of(element);
        const int64_t place = job.grad_strides.at(row, tile.start + element - row * job.width);
        if (is_nonzero(job.array<decltype(zero)>(kGrad)[place])) mask[tile.row_of(element)] = 1;
      }
      return;
    }
    constexpr int kLoads = 8;
    for (int base = threadIdx.x; base < tile.elements; base += kThreads * kLoads) {
      const Interleaved<kLoads, kThreads> access{tile.start + base, tile.elements - base};
      const auto grads = access.load(job.array<decltype(zero)>(kGrad));
      FO_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        if (is_nonzero(decltype(zero)(grads.at[i]))) mask[tile.row_of(base + i * kThreads)] = 1;
      }
    }
  });
}

// The tile in which a row starts advances it.
template <class K>
__global__ void __launch_bounds__(kThreads) advance_rows(const Table table) {
  const Task& task = table.find(blockIdx.x);
  const Job& job = task.job;
  const auto plan = task.plan<PlanFor<K>>();
  if (plan.skipped || !(K::kHasRowSquares || job.arrays[kRowStep])) return;
  const RowTile tile(job);
  const RowSelection selection = RowSelection::of(job);
  // Threads share a row if they must sum a wide one.
  const int lanes = !K::kHasRowSquares || job.width < 16 ? 1 : job.width < 128 ? 8 : kWarp;
  const int member = threadIdx.x % lanes;
  const uint32_t team = (kAllLanes >> (kWarp - lanes)) << (threadIdx.x % kWarp - member);
  for (int own = threadIdx.x / lanes + !tile.starts_a_row; own < tile.rows();
       own += kThreads / lanes) {
    const int64_t candidate = tile.first_candidate + own;
    if (!selection.is_visible(candidate)) continue;
    const int64_t row = selection.row(candidate);
    double squares = 0;
    if constexpr (K::kHasRowSquares) {
      squares = sum_row_squares<K>(job, plan, candidate, row, member, lanes);
      for (int distance = lanes / 2; distance > 0; distance /= 2) {
        squares += __shfl_xor_sync(team, squares, distance);
      }
    }
    if (member == 0) advance_row<K>(job, plan, row, squares);
  }
}

int64_t count_row_tiles(const Job& job) {
  return ceil_div<int64_t>(job.candidates * job.width, kRowTileElements);
}

cudaError_t launch_rows(const Batch& batch, const Table& table, uint32_t tiles, void* stream) {
  bool derives = false, counts = false, is_plain = true;
  for (const Job& job : batch.jobs) {
    derives |= job.derives_mask;
    counts |= job.arrays[kRowStep] != nullptr;
    is_plain &= (job.arrays[kMask] || job.size == 0) && !job.is_strided && !job.arrays[kRowIndex] &&
                !job.arrays[kLrScale];
  }
  cudaError_t error = cudaSuccess;
  const auto run = [&](void (*kernel)(Table)) {
    if (error == cudaSuccess) error = launch(kernel, tiles, kThreads, stream, table);
  };
  Rules::visit_kernel(batch.kernel, [&](auto kernel) {
    using K = decltype(kernel);
    if constexpr (K::Rule::kByRows) {
      if (derives) run(derive_masks);
      if (counts || K::kHasRowSquares) run(advance_rows<K>);
      run(masked_kernel(batch.kernel, is_plain && !counts));
    }
  });
  return error;
}

}  // namespace

Traversal row_traversal() { return {count_row_tiles, launch_rows}; }

}  // namespace fused_optim::cuda
