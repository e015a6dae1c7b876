// The row traversal: a block lists the visible rows of its tile, then spreads their elements over
// its threads. Hidden rows are neither read nor written.
#include "core/row_tiles.h"
#include "core/rules.h"
#include "table.cuh"
#include "warp_step.cuh"

#ifndef T_ROW_THREADS
#define T_ROW_THREADS 256
#endif
#ifndef T_ROW_FLIGHT
#define T_ROW_FLIGHT 4
#endif
#ifndef T_ROW_BLOCKS
#define T_ROW_BLOCKS 4
#endif

namespace fused_optim::cuda {
namespace {

constexpr int kThreads = T_ROW_THREADS;
constexpr int kInFlight = T_ROW_FLIGHT;  // elements that a thread loads before it needs the first

// Division of a tile's element number by its width, as a multiplication.
struct Divider {
  uint32_t inverse;
  __device__ explicit Divider(int divisor) : inverse(0x7fffffffu / divisor + 1) {}
  __device__ int operator()(int dividend) const { return __umulhi(2 * dividend, inverse); }
  static_assert(kRowTileElements <= 1 << 15, "exact while dividend * divisor < 2^31");
};

// Returns how many rows are visible. Warps append in any order; no result depends on it.
__device__ int list_visible_rows(const RowSelection& selection, const RowTile& tile,
                                 uint16_t* visible) {
  constexpr int kMaxRounds = kMaxTileRows / kThreads;
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  const int lane = threadIdx.x % kWarp;
  const int rounds = ceil_div(tile.rows, kThreads);
  const int first = threadIdx.x / kWarp * kWarp * rounds + lane;

  uint32_t seen = 0;  // a bit per round
  if (selection.row_indices) {
    for (int round = 0, row = first; round < rounds && row < tile.rows; ++round, row += kWarp) {
      seen |= uint32_t(selection.is_visible(tile.first_candidate + row)) << round;
    }
  } else {
    // Unrolled, so that the loads overlap.
    const uint8_t* mask = selection.mask + tile.first_candidate + first;
    const int end = smaller(tile.rows - first, rounds * kWarp);
    uint8_t bytes[kMaxRounds];
    FO_UNROLL
    for (int round = 0; round < kMaxRounds; ++round) {
      bytes[round] = round * kWarp < end ? __ldg(mask + round * kWarp) : 0;
    }
    FO_UNROLL
    for (int round = 0; round < kMaxRounds; ++round) seen |= uint32_t(bytes[round] != 0) << round;
  }

  int in_warp = __popc(seen);
  FO_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    in_warp += __shfl_xor_sync(kAllLanes, in_warp, distance);
  }
  __syncthreads();
  int end = __shfl_sync(kAllLanes, lane == 0 ? atomicAdd(&count, in_warp) : 0, 0);
  for (int round = 0; round < rounds && in_warp > 0; ++round) {
    const uint32_t ballot = __ballot_sync(kAllLanes, seen >> round & 1);
    if (seen >> round & 1)
      visible[end + __popc(ballot & ((1u << lane) - 1))] = first + round * kWarp;
    end += __popc(ballot);
  }
  __syncthreads();
  return count;
}

// `Plain` promises a dense gradient and one step counter for all rows.
template <bool Plain, class Format>
__device__ __forceinline__ void step_listed_rows(
    const Job& job, const Arrays<SelectiveRule, Format>& arrays,
    const PlanFor<SelectiveRule, typename Format::Real>& plan, const RowTile& tile,
    const uint16_t* visible, int count) {
  const RowSelection selection(job);
  const float* row_steps = static_cast<const float*>(job.arrays[kRowStep]);
  const Divider divide(tile.columns);
  const int elements = count * tile.columns;
  const int64_t tile_start = tile.first_candidate * selection.width + tile.first_column;

  for (int base = threadIdx.x; base < elements; base += kThreads * kInFlight) {
    Fragment<SelectiveRule, Format, 1> fragments[kInFlight];
    Interleaved<1, 1> places[kInFlight], grad_places[kInFlight];
    float steps[kInFlight];
    FO_UNROLL
    for (int u = 0; u < kInFlight; ++u) {
      const int remaining = elements - (base + u * kThreads);
      const int element = remaining > 0 ? base + u * kThreads : base;
      const int listed = divide(element), row = visible[listed];
      // A tile of several rows spans their whole width.
      places[u] =
          grad_places[u] = {tile_start + (element + (row - listed) * tile.columns), remaining};
      if constexpr (!Plain) {
        const int64_t candidate = tile.first_candidate + row, target = selection.row(candidate);
        places[u].first += (target - candidate) * selection.width;
        steps[u] = row_steps ? row_steps[target] : 0;
      }
      fragments[u].load(arrays, places[u]);
    }
    load_all_grads(fragments, arrays, grad_places);
    FO_UNROLL
    for (int u = 0; u < kInFlight; ++u) {
      if (places[u].remaining <= 0) break;
      auto row_plan = plan;
      if (!Plain && row_steps) row_plan.coefficients = plan.coefficients.at_row_step(steps[u]);
      fragments[u].template step<false>(row_plan, places[u]);
      fragments[u].store(arrays, places[u]);
      if (plan.writes_grad) fragments[u].store_grads(arrays, grad_places[u], plan.unscale);
    }
  }
}

template <class Format, bool Plain>
__global__ void __launch_bounds__(kThreads,
                                  Plain && sizeof(typename Format::Real) == 4 ? T_ROW_BLOCKS : 1)
    rows_step(const Table table) {
  const Task& task = table.find(blockIdx.x);
  const Job& job = task.job;
  const auto plan = task.plan<PlanFor<SelectiveRule, typename Format::Real>>();
  if (plan.skipped) return;
  const RowTile tile = row_tile(job, blockIdx.x - job.first_tile);
  __shared__ uint16_t visible[kMaxTileRows];
  const int count = list_visible_rows(RowSelection(job), tile, visible);
  const Arrays<SelectiveRule, Format> arrays(job);

#ifndef T_NO_WHOLE
  using Shape = WarpShape<Format>;
  const int64_t start = tile.first_candidate * job.width + tile.first_column;
  const int elements = tile.rows * tile.columns;
  if (Plain && count == tile.rows && job.aligned && start % Shape::kPack == 0) {
    for (int run = threadIdx.x / kWarp * Shape::kElements; run < elements;
         run += kThreads / kWarp * Shape::kElements) {
      if (elements - run >= Shape::kElements) {
        step_whole_run(arrays, plan, start + run);
      } else {
        step_ragged_run(arrays, plan, start + run, elements - run);
      }
    }
    return;
  }
#endif
  step_listed_rows<Plain>(job, arrays, plan, tile, visible, count);
}

__global__ void __launch_bounds__(kThreads) derive_masks(const Table table) {
  const Job& job = table.find(blockIdx.x).job;
  if (!job.derives_mask) return;
  const RowTile tile = row_tile(job, blockIdx.x - job.first_tile);
  const Divider divide(tile.columns);
  uint8_t* mask = job.array<uint8_t>(kMask) + tile.first_candidate;
  visit_grad_bits(job, [&](auto zero) {
    constexpr int kLoads = 8;
    const int64_t start = tile.first_candidate * job.width + tile.first_column;
    const int elements = tile.rows * tile.columns;
    for (int base = threadIdx.x; base < elements; base += kThreads * kLoads) {
      const Interleaved<kLoads, kThreads> access{start + base, elements - base};
      const auto grads = access.load(job.array<decltype(zero)>(kGrad));
      FO_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        if (is_nonzero(grads.at[i])) mask[divide(base + i * kThreads)] = 1;
      }
    }
  });
}

template <class Real>
__global__ void __launch_bounds__(kThreads) advance_row_steps(const Table table) {
  const Task& task = table.find(blockIdx.x);
  const Job& job = task.job;
  const RowTile tile = row_tile(job, blockIdx.x - job.first_tile);
  auto* steps = static_cast<float*>(job.arrays[kRowStep]);
  if (!steps || tile.first_column != 0 || task.plan<PlanFor<SelectiveRule, Real>>().skipped) return;
  const RowSelection selection(job);
  for (int row = threadIdx.x; row < tile.rows; row += kThreads) {
    if (!selection.is_visible(tile.first_candidate + row)) continue;
    float& step = steps[selection.row(tile.first_candidate + row)];
    step = next_step(step);
  }
}

}  // namespace

// Large tiles keep a block busy under a sparse mask; small problems need enough blocks.
int64_t row_tile_elements(const Batch& batch) {
  int64_t elements = 0;
  for (const Job& job : batch.jobs) elements += job.candidates * job.width;
  const char* tuned = getenv("T_TILE");
  return smaller<int64_t>(larger<int64_t>(elements / 4096, 2048),
                          tuned ? atoi(tuned) : kRowTileElements);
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
  RowFormats::visit(batch.format, [&](auto format) {
    using Format = decltype(format);
    if (derives) run(derive_masks);
    if (counts) run(advance_row_steps<typename Format::Real>);
    run(counts || sparse ? rows_step<Format, false> : rows_step<Format, true>);
  });
  return error;
}

}  // namespace fused_optim::cuda
