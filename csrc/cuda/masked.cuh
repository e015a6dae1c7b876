// The update of the row traversal. Each lane reads the mask for a word of elements. Its warp
// then steps the words with something visible, a few at a turn.
#pragma once

#include "row_blocks.cuh"
#include "row_options.cuh"
#include "row_stages.cuh"
#include "scattered.cuh"

namespace fused_optim::cuda {

// Elements that one word of bits stands for.
constexpr int kWord = 32;

struct MaskWord {
  int first;  // in the tile
  uint32_t bits;

  __device__ __forceinline__ MaskWord of_lane(int lane) const {
    return {__shfl_sync(kAllLanes, first, lane), __shfl_sync(kAllLanes, bits, lane)};
  }
};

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
inline __device__ void prefetch_later_mask(const uint8_t* mask, const RowTile& tile,
                                           int64_t rows_left) {
  constexpr int kTilesAhead = 2048;
  const int own = threadIdx.x * kSectorBytes, row = tile.rows() * kTilesAhead + own;
  if (own < tile.rows() && row < rows_left) prefetch_sector(mask + row);
}

template <class K, RowForm Form>
constexpr int resident_row_threads() {
  return Form != RowForm::kScattered && WarpShape<K>::kWidest == 4 ? kMostResident : 768;
}

// One pack at a time: with every row visible, more would gain 2%, but their registers would cost
// sparse masks up to a third.
//
// Takes the next few words, with a lane for each pack. `step` gets a pack's first element in the
// tile and its access.
template <int N, class Step>
__device__ __forceinline__ void step_packs(const RowTile& tile, int whole_end, uint32_t& words,
                                           MaskWord own, Step step) {
  constexpr int kLanesPerWord = kWord / N;
  const int lane = threadIdx.x % kWarp;
  uint32_t from_own = 0;  // the words left, from the one that this lane works on
  FO_UNROLL
  for (int i = 0; i < N; ++i, words &= words - 1) {
    if (i == lane / kLanesPerWord) from_own = words;
  }
  const MaskWord word = own.of_lane(__ffs(from_own) - 1);
  const int offset = lane % kLanesPerWord * N, first = word.first + offset;
  const uint32_t chosen = word.bits >> offset & ((1u << N) - 1);
  if (from_own == 0 || chosen == 0) return;
  if (first + N <= whole_end) {
    step(first, Chosen<N, true>{tile.start + first, chosen});
  } else {
    step(first, Chosen<N, false>{tile.start + first, chosen});
  }
}

// Takes the next few words, with a lane for each element of a word.
template <class K>
__device__ __forceinline__ void step_elements(const Job& job, const Arrays<K>& arrays,
                                              const PlanFor<K>& plan, const RowTile& tile,
                                              uint32_t& words, MaskWord own) {
  constexpr int kWords = 4;
  const int lane = threadIdx.x % kWarp;
  // A write to the host takes a packet for each unbroken run. So the hidden states between a word's
  // visible ones go along, unchanged. With indices, another warp may be stepping such a row.
  const bool fills_holes = job.state_on_host && !job.arrays[kRowIndex];
  int elements[kWords];
  uint32_t chosen = 0, enclosed = 0;
  FO_UNROLL
  for (int i = 0; i < kWords; ++i, words &= words - 1) {
    const MaskWord word = own.of_lane(__ffs(words) - 1);
    elements[i] = word.first + lane;
    const uint32_t bits = words != 0 ? word.bits : 0;
    chosen |= (bits >> lane & 1) << i;
    enclosed |= uint32_t(bits >> lane != 0 && bits << (kWord - 1 - lane) != 0) << i;
  }
  step_scattered<K>(job, arrays, plan, tile, elements, chosen, fills_holes ? enclosed : chosen);
}

template <class K, RowForm Form>
__global__ void __launch_bounds__(kRowThreads, resident_row_threads<K, Form>() / kRowThreads)
    masked_step(const Table table) {
  constexpr bool kHasMask = Form != RowForm::kScattered;
  constexpr int kPack = WarpShape<K>::kPack, kWordsPerTurn = kWarp * kPack / kWord;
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
  if (kHasMask || (selection.mask && !selection.row_indices)) {
    prefetch_later_mask(mask, tile, job.candidates - tile.first_candidate);
  }
  const auto is_visible = [&](int row) -> bool {
    return kHasMask ? __ldg(mask + row) : selection.is_visible(tile.first_candidate + row);
  };
  const MaskWord own{own_first, visible_bits(is_visible, tile, own_first)};

  const auto plan = task.plan.as<PlanFor<K>>();
  Arrays<K> arrays(job);
  const int whole_end = job.aligned ? tile.elements : 0;
  if (plan.skipped) return;

  uint32_t words = __ballot_sync(kAllLanes, own.bits != 0);
  // Leaving out hidden words saves turns, but scatters each turn over memory.
  if (kHasMask && __popc(words) > kWarp / 2) words = kAllLanes;
  if constexpr (Form == RowForm::kPlain) {
    const auto step = [&](int, auto access) { step_pack(arrays, plan, access); };
    while (words != 0) step_packs<kPack>(tile, whole_end, words, own, step);
  } else if constexpr (Form == RowForm::kWithOptions) {
    const RowOptions<K> options(job, plan, tile, arrays);
    const auto step = [&](int first, auto access) { options.step(arrays, plan, first, access); };
    while (words != 0) step_packs<kPack>(tile, whole_end, words, own, step);
  } else {
    while (words != 0) step_elements<K>(job, arrays, plan, tile, words, own);
  }
}

template <class K>
cudaError_t launch_rows(const Batch& batch, const Table& table, uint32_t tiles, void* stream) {
  RowKernel measure = nullptr, step = nullptr;
  if constexpr (K::kHasRowMoment) measure = measure_rows<PlanFor<K>>;
  if constexpr (K::kBlockwise) {
    step = step_row_blocks<K>;
  } else {
    step = masked_step<K, RowForm::kScattered>;
  }
  if constexpr (K::kTakesPlainMasks) {
    const RowForm form = form_of(batch);
    if (form == RowForm::kPlain) step = masked_step<K, RowForm::kPlain>;
    if (form == RowForm::kWithOptions) step = masked_step<K, RowForm::kWithOptions>;
  }
  return run_rows(batch, table, tiles, stream, measure, step);
}

}  // namespace fused_optim::cuda
