// The row traversal in general: a block lists the visible rows of its tile, then spreads their
// elements over its threads. It serves sparse gradients and rows that count their own steps.
#include "fragment.cuh"
#include "rows.cuh"

namespace fused_optim::cuda {
namespace {

constexpr int kThreads = kRowThreads;

// Reserves `wanted` places in a block's list and returns the first. The whole warp must call it.
// Warps append in any order; no result depends on it.
__device__ __forceinline__ int reserve(int& length, int wanted) {
  const int lane = threadIdx.x % kWarp;
  int end = wanted;
  FO_UNROLL
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int before = __shfl_up_sync(kAllLanes, end, distance);
    if (lane >= distance) end += before;
  }
  const int start = lane == kWarp - 1 ? atomicAdd(&length, end) : 0;
  return __shfl_sync(kAllLanes, start, kWarp - 1) + end - wanted;
}

// Returns how many rows are visible.
__device__ int list_visible_rows(const RowSelection& selection, const RowTile& tile,
                                 uint16_t* visible) {
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  const int rows = tile.rows(), share = ceil_div(rows, kThreads), first = threadIdx.x * share;
  static_assert(kRowTileElements <= 32 * kThreads, "a bit for each row of a thread");
  uint32_t seen = 0;
#pragma unroll 4
  for (int i = 0; i < smaller(share, rows - first); ++i) {
    seen |= uint32_t(selection.is_visible(tile.first_candidate + first + i)) << i;
  }
  for (int place = reserve(count, __popc(seen)); seen != 0; seen &= seen - 1) {
    visible[place++] = first + __ffs(seen) - 1;
  }
  __syncthreads();
  return count;
}

template <class K>
__global__ void __launch_bounds__(kThreads) rows_step(const Table table) {
  const Task& task = table.find(blockIdx.x);
  const Job& job = task.job;
  const auto plan = task.plan<PlanFor<K>>();
  if (plan.skipped) return;
  const RowTile tile(job);
  const RowSelection selection(job);
  __shared__ uint16_t visible[kRowTileElements];
  const int turns = list_visible_rows(selection, tile, visible) * tile.columns;

  const Arrays<K> arrays(job);
  const float* row_steps = static_cast<const float*>(job.arrays[kRowStep]);
  for (int turn = threadIdx.x; turn < turns; turn += kThreads) {
    const int listed = tile.whole_rows_in(turn);
    const int element = tile.first_element_of(visible[listed]) + (turn - listed * tile.columns);
    if (element < 0 || element >= tile.elements) continue;  // a neighbouring tile's
    const int64_t candidate = tile.first_candidate + visible[listed];
    const int64_t row = selection.row(candidate);
    const Interleaved<1, 1> grad_place{tile.start + element, 1};
    const Interleaved<1, 1> place{grad_place.first + (row - candidate) * selection.width, 1};

    Fragment<K, 1> fragment;
    fragment.load(arrays, place);
    const float row_step = row_steps ? row_steps[row] : 0;
    fragment.load_grads(arrays, grad_place);
    auto row_plan = plan;
    if (row_steps) row_plan.rule = plan.rule.at_row_step(row_step);
    fragment.template step<false>(row_plan, place);
    fragment.store(arrays, place);
    if (plan.writes_grad) fragment.store_grads(arrays, grad_place, plan.unscale);
  }
}

__global__ void __launch_bounds__(kThreads) derive_masks(const Table table) {
  const Job& job = table.find(blockIdx.x).job;
  if (!job.derives_mask) return;
  const RowTile tile(job);
  uint8_t* mask = job.array<uint8_t>(kMask) + tile.first_candidate;
  visit_grad_bits(job, [&](auto zero) {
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

template <class Plan>
__global__ void __launch_bounds__(kThreads) advance_row_steps(const Table table) {
  const Task& task = table.find(blockIdx.x);
  const Job& job = task.job;
  const RowTile tile(job);
  auto* steps = static_cast<float*>(job.arrays[kRowStep]);
  if (!steps || task.plan<Plan>().skipped) return;
  const RowSelection selection(job);
  // The tile in which a row starts counts for it.
  for (int row = threadIdx.x + !tile.starts_a_row; row < tile.rows(); row += kThreads) {
    if (!selection.is_visible(tile.first_candidate + row)) continue;
    float& step = steps[selection.row(tile.first_candidate + row)];
    step = next_step(step);
  }
}

int64_t count_row_tiles(const Job& job) {
  return ceil_div<int64_t>(job.candidates * job.width, kRowTileElements);
}

cudaError_t launch_rows(const Batch& batch, const Table& table, uint32_t tiles, void* stream) {
  bool derives = false, counts = false, sparse = false;
  for (const Job& job : batch.jobs) {
    derives |= job.derives_mask;
    counts |= job.arrays[kRowStep] != nullptr;
    sparse |= job.arrays[kRowIndex] != nullptr;
  }
  cudaError_t error = cudaSuccess;
  const auto run = [&](void (*kernel)(Table)) {
    if (error == cudaSuccess) error = launch(kernel, tiles, kThreads, stream, table);
  };
  Rules::visit_kernel(batch.kernel, [&](auto kernel) {
    using K = decltype(kernel);
    if constexpr (K::Rule::kByRows) {
      if (derives) run(derive_masks);
      if (counts) run(advance_row_steps<PlanFor<K>>);
      run(counts || sparse ? rows_step<K> : masked_kernel(batch.kernel));
    }
  });
  return error;
}

}  // namespace

Traversal row_traversal() { return {count_row_tiles, launch_rows}; }

}  // namespace fused_optim::cuda
