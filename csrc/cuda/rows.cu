// The passes of the row traversal: finding the rows, advancing their own states, and the update.
#include "core/plan.h"
#include "pack.cuh"
#include "rows.cuh"

namespace fused_optim::cuda {
namespace {

constexpr int kThreads = kRowThreads;
// For each thread of `advance_counters`, and for each of its blocks.
constexpr int kCounters = 8, kCounterRows = kCounters * kThreads;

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

// In both of these, all loads come before the first store, which they would otherwise wait for.
// Under a plain mask, the counters need not wait for the mask either.
__device__ void advance_masked(float* steps, const uint8_t* mask, int64_t first, int64_t end) {
  const int remaining = int(smaller<int64_t>(end - first, kCounterRows));
  const Interleaved<kCounters, kThreads> access{first, remaining};
  const auto visible = access.load(mask);
  const auto before = access.load(steps);
  FO_UNROLL
  for (int i = 0; i < kCounters; ++i) {
    if (visible.at[i]) steps[first + i * kThreads] = next_step(before.at[i]);
  }
}

__device__ void advance_selected(float* steps, RowSelection selection, int64_t first, int64_t end) {
  bool visible[kCounters];
  float before[kCounters];
  FO_UNROLL
  for (int i = 0; i < kCounters; ++i) {
    visible[i] = first + i * kThreads < end && selection.is_visible(first + i * kThreads);
  }
  FO_UNROLL
  for (int i = 0; i < kCounters; ++i) {
    if (visible[i]) before[i] = steps[selection.row(first + i * kThreads)];
  }
  FO_UNROLL
  for (int i = 0; i < kCounters; ++i) {
    if (visible[i]) steps[selection.row(first + i * kThreads)] = next_step(before[i]);
  }
}

// For jobs whose rows have a counter and no other state. Blocks take the tasks in turn.
__global__ void __launch_bounds__(kThreads) advance_counters(const Table table) {
  const Task& task = table.tasks[blockIdx.x % table.count];
  const Job& job = task.job;
  if (task.plan.as<PlanHead>().skipped || !job.arrays[kRowStep]) return;
  const RowSelection selection = RowSelection::of(job);
  float* steps = job.array<float>(kRowStep);
  const int64_t end = job.candidates, stride = int64_t(gridDim.x / table.count) * kCounterRows;
  for (int64_t first = blockIdx.x / table.count * kCounterRows + threadIdx.x; first < end;
       first += stride) {
    if (selection.mask && !selection.row_indices) {
      advance_masked(steps, job.array<uint8_t>(kMask), first, end);
    } else {
      advance_selected(steps, selection, first, end);
    }
  }
}

RowForm form_of(const Job& job) {
  if (job.size == 0) return RowForm::kPlain;
  // The other forms read the hidden elements of a pack, and write a partial one piece by piece.
  if (job.state_on_host) return RowForm::kScattered;
  if (!job.arrays[kMask] || job.arrays[kRowIndex]) return RowForm::kScattered;
  if (!job.is_strided && !job.arrays[kRowStep] && !job.arrays[kLrScale]) return RowForm::kPlain;
  // The offsets in a tile must fit an int.
  constexpr int64_t kLongestGap = INT32_MAX / kRowTileElements - 2;
  const RowStrides dense{job.width, 1};
  const int64_t gap = job.weight_strides.row - job.width;
  const bool has_gaps = job.weight_strides.column == 1 && gap > 0 && gap <= kLongestGap;
  return job.width < kRowTileElements && job.state_strides == dense && job.grad_strides == dense &&
                 (has_gaps || job.weight_strides == dense)
             ? RowForm::kWithOptions
             : RowForm::kScattered;
}

}  // namespace

int64_t count_row_tiles(const Job& job) {
  return ceil_div<int64_t>(job.candidates * job.width, kRowTileElements);
}

RowForm form_of(const Batch& batch) {
  RowForm form = RowForm::kPlain;
  for (const Job& job : batch.jobs) form = larger(form, form_of(job));
  return form;
}

cudaError_t run_rows(const Batch& batch, const Table& table, uint32_t tiles, void* stream,
                     RowKernel measure, RowKernel step) {
  bool derives = false;
  int64_t most_counters = 0;
  for (const Job& job : batch.jobs) {
    derives |= job.derives_mask;
    if (job.arrays[kRowStep]) most_counters = larger(most_counters, job.candidates);
  }
  cudaError_t error = cudaSuccess;
  const auto run = [&](RowKernel kernel, int64_t blocks) {
    if (error == cudaSuccess) error = launch(kernel, blocks, kThreads, stream, table);
  };
  if (derives) run(derive_masks, tiles);
  if (measure) {
    run(measure, tiles);
  } else {
    constexpr int64_t kMostForATask = 512;
    const int64_t blocks = ceil_div<int64_t>(most_counters, kCounterRows);
    run(advance_counters, smaller(blocks, kMostForATask) * table.count);
  }
  run(step, tiles);
  return error;
}

}  // namespace fused_optim::cuda
