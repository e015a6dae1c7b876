// The dense traversal: every element of every task.
#include "table.cuh"
#include "warp_step.cuh"

namespace fused_optim::cuda {
namespace {

constexpr int kThreads = 128;

// 8-bit states are bound by arithmetic, of which finding the task would be an eighth.
template <class K>
constexpr int kTurns = K::kBlockwise ? TURNS : 1;
template <class K>
constexpr int kTurnElements = kThreads / kWarp * WarpShape<K>::kElements;
template <class K>
constexpr int kTileElements = kTurns<K> * kTurnElements<K>;

// Threads that a multiprocessor is to hold at once. Kernels that need many registers get fewer.
template <class K>
constexpr int resident_threads() {
  if (K::kBlockwise) return K::kMoments <= 2 ? RESIDENT : 512;
  if (K::kMoments > 2 || sizeof(typename K::Real) == 8) return 768;
  return K::kHasResidual ? 1024 : kMostResident;
}

// Asks for the tile of a block that is about to start. Requests for whole tiles, in order, keep the
// memory busier than the threads' loads do. 1,000 tiles ahead is slower than no prefetch.
template <class K>
__device__ __forceinline__ void prefetch_later_tile(const Job& job, const Arrays<K>& arrays,
                                                    bool averages, int64_t first) {
  constexpr int kTilesAhead = 128, kTile = kTileElements<K>;
  const int64_t later = first + kTilesAhead * kTile;
  if (threadIdx.x != 0 || later + kTile > job.size) return;
  arrays.prefetch(later, kTile);
  if (averages) prefetch_to_l2(job.array<float>(kAverage) + later, kTile);
}

// The stream pushes the table out of the cache, and at the next tensor all blocks would wait for
// it. So near a tensor's end, one warp in a few blocks asks for the next tasks.
template <class K>
__device__ __forceinline__ void prefetch_next_tasks(const Table& table, const Task& task,
                                                    int64_t remaining) {
  constexpr int kTilesBeforeTheEnd = 1024, kEveryNthBlock = 16;
  const bool nears_the_end = remaining < kTilesBeforeTheEnd * kTileElements<K>;
  if (threadIdx.x / kWarp == 1 && nears_the_end && blockIdx.x % kEveryNthBlock == 0) {
    table.prefetch_after(task);
  }
}

// The first element of this warp's first run.
template <class K>
__device__ __forceinline__ int64_t start_of_runs(const Job& job) {
  return int64_t(blockIdx.x - job.first_tile) * kTileElements<K> +
         threadIdx.x / kWarp * WarpShape<K>::kElements;
}

// It reads the weights back from the cache, and is not inlined, so that it takes no registers from
// the steps that keep no average.
template <class K>
__device__ __noinline__ void average_runs(const Task& task) {
  const float rate = task.plan<PlanFor<K>>().average_rate;
  visit_own_packs<K, kTurns<K>, kTurnElements<K>>(
      task.job, start_of_runs<K>(task.job),
      [&](auto access, bool) { average_pack<K>(task.job, rate, access); });
}

template <class K>
__global__ void __launch_bounds__(kThreads, resident_threads<K>() / kThreads)
    dense_step(const Table table) {
  const Task& task = table.find(blockIdx.x);
  const Job& job = task.job;
  const auto plan = task.plan<PlanFor<K>>();
  const Arrays<K> arrays(job);
  const int64_t first = start_of_runs<K>(job);
  if (plan.skipped || first >= job.size) return;
  prefetch_next_tasks<K>(table, task, job.size - first);
  if constexpr (!K::kBlockwise) prefetch_later_tile(job, arrays, plan.averages, first);
#if PREFETCH
  if (threadIdx.x == 0 && first + kTileElements<K> <= job.size)
    arrays.prefetch(first + kTurnElements<K>, kTileElements<K> - kTurnElements<K>);
#endif
  visit_own_packs<K, kTurns<K>, kTurnElements<K>>(
      job, first, [&](auto access, bool inside) { step_pack<true>(arrays, plan, access, inside); });
  if (plan.averages) average_runs<K>(task);
}

template <class K>
int64_t count_tiles(const Job& job) {
  return ceil_div<int64_t>(job.size, kTileElements<K>);
}

template <class K>
cudaError_t launch_dense(const Batch&, const Table& table, uint32_t tiles, void* stream) {
  return launch(dense_step<K>, tiles, kThreads, stream, table);
}

}  // namespace

Traversal dense_traversal(KernelId id) {
  Traversal found{};
  Rules::visit_kernel(id, [&](auto kernel) {
    using K = decltype(kernel);
    if constexpr (!K::Rule::kByRows) found = {count_tiles<K>, launch_dense<K>};
  });
  return found;
}

}  // namespace fused_optim::cuda
