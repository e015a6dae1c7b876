// The dense traversal: every element of every task.
#pragma once

#include "table.cuh"
#include "warp_step.cuh"

namespace fused_optim::cuda {

constexpr int kDenseThreads = 128;

template <class K>
constexpr int kTileElements = kDenseThreads / kWarp * WarpShape<K>::kElements;

// Drawing noise for every stored value takes longer than fast memory does, up to two moments.
template <class K>
constexpr bool kIsBoundByNoise =
    K::Weight::kId == StorageId::kStochasticBFloat16 &&
    K::State::kId == StorageId::kStochasticBFloat16 && K::kMoments <= 2;

// Finding the factors of a job takes as long as stepping a pack.
template <class K>
constexpr bool kSharesItsStart = kIsBoundByNoise<K> || K::kFactors > 0;

// Where arithmetic bounds a step, a tenth of it would go to finding the task. So a block steps
// several tiles in turn. They lie far apart, and many blocks go side by side through them, because
// the memory serves neighbours faster. Such a group of blocks is a team.
template <class K>
constexpr int kTurns = K::kBlockwise ? 8 : (kSharesItsStart<K> ? 4 : 1);
template <class K>
constexpr int kAbreast = K::kBlockwise ? 1024 : (kSharesItsStart<K> ? 256 : 1);
template <class K>
constexpr int kTurnElements = kAbreast<K> * kTileElements<K>;

// Where the memory bounds a step after all, turns cost a twelfth of its bandwidth.
template <class K>
__host__ __device__ constexpr int turns_with(bool fast_memory) {
  return kIsBoundByNoise<K> && K::kFactors == 0 && !fast_memory ? 1 : kTurns<K>;
}

// Threads that a multiprocessor is to hold at once. Kernels that need many registers get fewer.
template <class K>
constexpr int resident_threads() {
  if (K::kBlockwise) return K::kMoments <= 2 ? 640 : 512;
  if (K::kMoments > 2 || K::kFactors > 0 || sizeof(typename K::Real) == 8) return 768;
  return K::kHasResidual || K::kHasCopy ? 1024 : kMostResident;
}

// Asks for a tile that is about to start. Requests for whole tiles, in order, keep the memory
// busier than the threads' loads do.
template <class K>
__device__ __forceinline__ void prefetch_tile(const Job& job, const Arrays<K>& arrays,
                                              bool averages, int64_t first) {
  constexpr int kTile = kTileElements<K>;
  if (threadIdx.x != 0 || first + kTile > job.size) return;
  arrays.prefetch(first, kTile);
  if (averages) prefetch_to_l2(job.array<float>(kAverage) + first, kTile);
}

// The stream pushes the table out of the cache, and at the next tensor all blocks would wait for
// it. So near a tensor's end, one warp in a few blocks asks for the next tasks.
template <class K>
__device__ __forceinline__ void prefetch_next_tasks(const Table& table, const Task& task,
                                                    int64_t remaining) {
  constexpr int kTilesBeforeTheEnd = 1024, kEveryNthBlock = 16;
  const bool nears_the_end = remaining < kTilesBeforeTheEnd * kTurns<K> * kTileElements<K>;
  if (threadIdx.x / kWarp == 1 && nears_the_end && blockIdx.x % kEveryNthBlock == 0) {
    table.prefetch_after(task);
  }
}

// The first element of this warp's first run.
template <class K>
__device__ __forceinline__ int64_t start_of_runs(const Job& job, int turns) {
  const uint32_t block = blockIdx.x - job.first_tile;
  const int64_t team = block / kAbreast<K>,
                tiles_before = team * turns * kAbreast<K> + block % kAbreast<K>;
  return tiles_before * kTileElements<K> + threadIdx.x / kWarp * WarpShape<K>::kElements;
}

// It reads the weights back from the cache, and is not inlined, so that it takes no registers from
// the steps that keep no average.
template <class K>
__device__ __noinline__ void average_runs(const Task& task, int turns) {
  const float rate = task.plan.as<PlanHead>().average_rate;
  visit_own_packs<K, kTurns<K>, kTurnElements<K>>(
      task.job, start_of_runs<K>(task.job, turns), turns,
      [&](auto access, bool) { average_pack<K>(task.job, rate, access); });
}

template <class K>
constexpr bool kHasNarrowWeights = sizeof(typename K::Weight::Bits) == 2;

// Only where arithmetic bounds the step is a second copy of it worth its size.
template <class K>
constexpr bool kHasUsualCopy =
    K::kHasUsualMoments &&
    (K::kFactors > 0 ? K::Weight::kId == StorageId::kStochasticBFloat16
                     : K::Rule::kHasRareOptions && sizeof(typename K::State::Bits) <= 2);

// `IsUsual` promises a usual plan, and a gradient as wide as the weights that is only read.
template <class K, bool IsUsual>
__device__ __forceinline__ void step_runs(Arrays<K> arrays, PlanFor<K> plan, int64_t first,
                                          int turns) {
  const Job& job = arrays.job;
  if constexpr (IsUsual) {
    plan.rule.turn_off_rare_options();
    plan.writes_grad = false;
    arrays.narrow_grad = kHasNarrowWeights<K>;
  }
  visit_own_packs<K, kTurns<K>, kTurnElements<K>>(job, first, turns, [&](auto access, bool inside) {
    // The compiler would keep an address for each array through all turns, and spill them.
    if constexpr (IsUsual && kIsBoundByNoise<K>) asm volatile("" : "+l"(access.first));
    if (kTurns<K> > 1) prefetch_tile(job, arrays, false, access.first + kTurnElements<K>);
    step_pack<!IsUsual>(arrays, plan, access, inside);
  });
}

template <class K>
__global__ void __launch_bounds__(kDenseThreads, resident_threads<K>() / kDenseThreads)
    dense_step(const Table table, const bool fast_memory) {
  const int turns = turns_with<K>(fast_memory);
  const Task& task = table.find(blockIdx.x);
  const Job& job = task.job;
  const auto plan = task.plan.as<PlanFor<K>>();
  const Arrays<K> arrays(job);
  const int64_t first = start_of_runs<K>(job, turns);
  // With ||, the load of the size would wait for that of the plan.
  if (plan.skipped | (first >= job.size)) {
    if (plan.averages && first < job.size) average_runs<K>(task, turns);
    return;
  }
  prefetch_next_tasks<K>(table, task, job.size - first);
  // Tiles of fewer arrays pass sooner. 1,000 tiles ahead is slower than no prefetch.
  constexpr int kAhead = (K::kMoments > 1 ? 128 : 384) * kTileElements<K>;
  if (kTurns<K> == 1) prefetch_tile(job, arrays, plan.averages, first + kAhead);
  const bool has_usual_grad = !plan.writes_grad && arrays.narrow_grad == kHasNarrowWeights<K>;
  if (kHasUsualCopy<K> && plan.is_usual && has_usual_grad) {
    step_runs<K, kHasUsualCopy<K>>(arrays, plan, first, turns);
  } else {
    step_runs<K, false>(arrays, plan, first, turns);
  }
  if (plan.averages) average_runs<K>(task, turns);
}

template <class K>
int64_t count_dense_blocks(const Job& job) {
  const int64_t tiles = ceil_div<int64_t>(job.size, kTileElements<K>);
  const int of_a_team = turns_with<K>(has_fast_memory()) * kAbreast<K>;
  return tiles / of_a_team * kAbreast<K> + smaller<int64_t>(tiles % of_a_team, kAbreast<K>);
}

template <class K>
cudaError_t launch_dense(const Batch&, const Table& table, uint32_t blocks, void* stream) {
  return launch(dense_step<K>, blocks, kDenseThreads, stream, table, has_fast_memory());
}

}  // namespace fused_optim::cuda
