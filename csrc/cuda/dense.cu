// The dense traversal: every element of every task.
#include "core/rules.h"
#include "table.cuh"
#include "warp_step.cuh"

namespace fused_optim::cuda {
namespace {

constexpr int kThreads = 128;

template <class Format>
constexpr int kTileElements = kThreads / kWarp * WarpShape<Format>::kElements;

// Threads that a multiprocessor is to hold at once. Formats that need many registers get fewer.
template <class Rule, class Format>
constexpr int resident_threads() {
  if (Format::kBlockwise) return Rule::kStates == 2 ? 896 : 512;
  if (Rule::kStates > 2 || sizeof(typename Format::Real) == 8) return 768;
  return Format::kHasResidual ? 1024 : kMostResident;
}

// Asks for the tile of a block that is about to start. Requests for whole tiles, in order, keep the
// memory busier than the threads' loads do. 1,000 tiles ahead is slower than no prefetch.
template <class Rule, class Format>
__device__ __forceinline__ void prefetch_later_tile(const Arrays<Rule, Format>& arrays,
                                                    int64_t first, int64_t size) {
  constexpr int kTilesAhead = 128, kTile = kTileElements<Format>;
  const int64_t later = first + kTilesAhead * kTile;
  if (threadIdx.x == 0 && later + kTile <= size) arrays.prefetch(later, kTile);
}

template <class Rule, class Format>
__global__ void __launch_bounds__(kThreads, resident_threads<Rule, Format>() / kThreads)
    dense_step(const Table table) {
  constexpr int kRun = WarpShape<Format>::kElements;
  const Task& task = table.find(blockIdx.x);
  const Job& job = task.job;
  const auto plan = task.plan<PlanFor<Rule, typename Format::Real>>();
  const Arrays<Rule, Format> arrays(job);
  const int64_t first =
      int64_t(blockIdx.x - job.first_tile) * kTileElements<Format> + threadIdx.x / kWarp * kRun;
  const int64_t remaining = job.size - first;
  if (plan.skipped || remaining <= 0) return;
  // The stream has pushed the table out of the cache, and at the next tensor all blocks would wait.
  const bool nears_the_end = remaining < 1024 * kTileElements<Format>;
  if (threadIdx.x / kWarp == 1 && nears_the_end && blockIdx.x % 16 == 0) table.prefetch_after(task);
  // 8-bit states are bound by arithmetic.
  if constexpr (!Format::kBlockwise) prefetch_later_tile(arrays, first, job.size);
  if (job.aligned && remaining >= kRun) {
    step_whole_run(arrays, plan, first);
  } else {
    step_ragged_run(arrays, plan, first, int(smaller<int64_t>(remaining, kRun)));
  }
}

}  // namespace

int64_t dense_tile_elements(const Batch& batch) {
  int64_t elements = 0;
  DenseFormats::visit(batch.format,
                      [&](auto format) { elements = kTileElements<decltype(format)>; });
  return elements;
}

cudaError_t launch_dense(const Batch& batch, const Table& table, uint32_t tiles, void* stream) {
  void (*kernel)(Table) = nullptr;
  visit_rule(batch.rule, [&](auto rule) {
    DenseFormats::visit(
        batch.format, [&](auto format) { kernel = dense_step<decltype(rule), decltype(format)>; });
  });
  return launch(kernel, tiles, kThreads, stream, table);
}

}  // namespace fused_optim::cuda
