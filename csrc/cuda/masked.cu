// The update of the row traversal. Each lane reads the mask for a word of elements. Its warp
// then steps the words with something visible, a few at a turn, with a lane for each 16-byte pack.
#include "row_pack.cuh"

namespace fused_optim::cuda {
namespace {

// Elements that one word of bits stands for.
constexpr int kWord = 32;

// A bit for each of the tile's elements in the word that starts at `first`.
// `is_visible` takes a row of the tile.
template <class IsVisible>
__device__ uint32_t visible_bits(IsVisible is_visible, const RowTile& tile, int first) {
  if (first >= tile.elements) return 0;
  const int count = smaller(kWord, tile.elements - first);
  int row = tile.row_of(first);
  uint32_t bits = is_visible(row) ? ~0u : 0;
  // Each later row decides all bits from its own first on.
#pragma unroll 4
  for (int start = tile.first_element_of(row + 1) - first; start < count; start += tile.columns) {
    const uint32_t from_start = ~0u << start;
    bits = is_visible(++row) ? bits | from_start : bits & ~from_start;
  }
  return bits & ~0u >> (kWord - count);
}

// With few rows visible, a block's time goes to waiting for its mask. This asks for that of a
// block that has not started yet.
__device__ void prefetch_later_mask(const uint8_t* mask, const RowTile& tile, int64_t rows_left) {
  constexpr int kTilesAhead = 2048;
  const int own = threadIdx.x * kSectorBytes, row = tile.rows() * kTilesAhead + own;
  if (own < tile.rows() && row < rows_left) prefetch_sector(mask + row);
}

// The general kernel keeps a place for each element of a pack, so long packs need more registers.
template <class K, bool IsPlain>
constexpr int kResidentThreads = !IsPlain ? (WarpShape<K>::kPack == 8 ? 512 : 640)
                                 : WarpShape<K>::kWidest == 4 ? kMostResident
                                                              : 768;

template <class K, bool IsPlain>
__global__ void __launch_bounds__(kRowThreads, kResidentThreads<K, IsPlain> / kRowThreads)
    masked_step(const Table table) {
  constexpr int kPack = WarpShape<K>::kPack;
  constexpr int kLanesPerWord = kWord / kPack, kWordsPerTurn = kWarp / kLanesPerWord;
  const Task& task = table.find(blockIdx.x);
  const Job& job = task.job;
  const RowTile tile(job);
  const int lane = threadIdx.x % kWarp;
  // At each turn the block's warps work side by side, which the memory serves faster.
  const int turn = lane / kWordsPerTurn, warp = threadIdx.x / kWarp;
  const int own_first =
      ((turn * (kRowThreads / kWarp) + warp) * kWordsPerTurn + lane % kWordsPerTurn) * kWord;
  const RowSelection selection = RowSelection::of(job);
  const uint8_t* mask = selection.mask + tile.first_candidate;
  if (IsPlain || (selection.mask && !selection.row_indices)) {
    prefetch_later_mask(mask, tile, job.candidates - tile.first_candidate);
  }
  const auto is_visible = [&](int row) -> bool {
    return IsPlain ? __ldg(mask + row) : selection.is_visible(tile.first_candidate + row);
  };
  const uint32_t own_bits = visible_bits(is_visible, tile, own_first);

  const auto plan = task.plan<PlanFor<K>>();
  const Arrays<K> arrays(job);
  const int whole_end = job.aligned ? tile.elements : 0;
  if (plan.skipped) return;

  uint32_t words = __ballot_sync(kAllLanes, own_bits != 0);
  // Leaving out hidden words saves turns, but scatters each turn over memory.
  if (__popc(words) > kWarp / 2) words = kAllLanes;
  while (words != 0) {
    uint32_t from_own = 0;  // the words left, from the one that this lane works on
    FO_UNROLL
    for (int i = 0; i < kWordsPerTurn; ++i, words &= words - 1) {
      if (i == lane / kLanesPerWord) from_own = words;
    }
    const int owner = __ffs(from_own) - 1, offset = lane % kLanesPerWord * kPack;
    const int first = __shfl_sync(kAllLanes, own_first, owner) + offset;
    const uint32_t chosen = __shfl_sync(kAllLanes, own_bits, owner) >> offset & ((1u << kPack) - 1);
    if (from_own == 0 || chosen == 0) continue;
    if constexpr (!IsPlain) {
      step_row_pack<K>(job, arrays, plan, tile, first, chosen);
    } else if (first + kPack <= whole_end) {
      step_pack<false>(arrays, plan, Chosen<kPack, true>{tile.start + first, chosen});
    } else {
      step_pack<false>(arrays, plan, Chosen<kPack, false>{tile.start + first, chosen});
    }
  }
}

}  // namespace

RowKernel masked_kernel(KernelId id, bool is_plain) {
  RowKernel found = nullptr;
  Rules::visit_kernel(id, [&](auto kernel) {
    using K = decltype(kernel);
    if constexpr (K::Rule::kByRows) {
      found = masked_step<K, false>;
      if constexpr (!K::kHasRowSquares) found = is_plain ? masked_step<K, true> : found;
    }
  });
  return found;
}

}  // namespace fused_optim::cuda
