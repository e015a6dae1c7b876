// The usual case of the row traversal. A block lists the 16-byte packs of its tile that hold a
// visible element, and spreads those over its threads.
#include "rows.cuh"
#include "warp_step.cuh"

namespace fused_optim::cuda {
namespace {

// A bit for each of the tile's 32 elements from `first` on.
__device__ uint32_t visible_bits(const uint8_t* mask, const RowTile& tile, int first) {
  const auto ones_from = [](int bit) { return __funnelshift_lc(0, ~0u, bit); };
  const Divider divide(tile.columns);
  const int last_row = smaller(divide(first + 31), tile.rows - 1);
  uint32_t bits = 0;
#pragma unroll 4
  for (int row = divide(first); row <= last_row; ++row) {
    const int start = row * tile.columns - first;
    const uint32_t own = ones_from(larger(start, 0)) & ~ones_from(start + tile.columns);
    bits |= __ldg(mask + row) ? own : 0;
  }
  return bits;
}

template <class Format, class Access>
__device__ __forceinline__ void step_pack(const Arrays<SelectiveRule, Format>& arrays,
                                          const PlanFor<SelectiveRule, typename Format::Real>& plan,
                                          Access access) {
  Fragment<SelectiveRule, Format, WarpShape<Format>::kPack> fragment;
  fragment.load(arrays, access);
  fragment.load_grads(arrays, access);
  if (plan.writes_grad) fragment.store_grads(arrays, access, plan.unscale);
#ifdef T_BLEND
  const auto old = fragment;
#endif
  fragment.template step<false>(plan, access);
#ifdef T_BLEND
  if (Access::kWhole) {
    FO_UNROLL
    for (int i = 0; i < WarpShape<Format>::kPack; ++i) {
      const bool on = access.chosen >> i & 1;
      fragment.weights.at[i] = on ? fragment.weights.at[i] : old.weights.at[i];
      fragment.states[0].at[i] = on ? fragment.states[0].at[i] : old.states[0].at[i];
      fragment.states[1].at[i] = on ? fragment.states[1].at[i] : old.states[1].at[i];
    }
    return fragment.store(arrays, Whole<WarpShape<Format>::kPack>{access.first});
  }
#endif
  fragment.store(arrays, access);
}

template <class Format>
__global__ void __launch_bounds__(kRowThreads, (WarpShape<Format>::kWidest == 4 ? T_ROW_RES : 768) /
                                                   kRowThreads) masked_step(const Table table) {
  constexpr int kPack = WarpShape<Format>::kPack, kPacksPerWord = 32 / kPack;
  constexpr uint32_t kPackBits = (1u << kPack) - 1;
  __shared__ uint32_t visible[kRowTileElements / 32];
  __shared__ uint16_t packs[kRowTileElements / kPack];
  __shared__ int pack_count;
  if (threadIdx.x == 0) pack_count = 0;
  __syncthreads();

  const Task& task = table.find(blockIdx.x);
  const Job& job = task.job;
  const RowTile tile = Tiles::at(job, blockIdx.x - job.first_tile);
  FO_UNROLL
  for (int round = 0; round < T_WORDS; ++round) {
    const int word = round * kRowThreads + threadIdx.x;
    const uint32_t bits = visible[word] =
        visible_bits(job.array<uint8_t>(kMask) + tile.first_candidate, tile, word * 32);
    int wanted = 0;
    FO_UNROLL
    for (int i = 0; i < kPacksPerWord; ++i) wanted += (bits >> i * kPack & kPackBits) != 0;
    int place = reserve(pack_count, wanted);
    FO_UNROLL
    for (int i = 0; i < kPacksPerWord; ++i) {
      if (bits >> i * kPack & kPackBits) packs[place++] = word * 32 + i * kPack;
    }
  }
  const auto plan = task.plan<PlanFor<SelectiveRule, typename Format::Real>>();
  const Arrays<SelectiveRule, Format> arrays(job);
  const int64_t start = tile.first_candidate * job.width + tile.first_column;
  const int whole_end = job.aligned && start % kPack == 0 ? tile.rows * tile.columns : 0;
  __syncthreads();
  if (plan.skipped) return;

  for (int listed = threadIdx.x; listed < pack_count; listed += kRowThreads) {
    const int first = packs[listed];
    const uint32_t chosen = visible[first / 32] >> first % 32 & kPackBits;
    if (first + kPack <= whole_end) {
      step_pack(arrays, plan, Chosen<kPack, true>{start + first, chosen});
    } else {
      step_pack(arrays, plan, Chosen<kPack, false>{start + first, chosen});
    }
  }
}

}  // namespace

RowKernel masked_kernel(FormatId id) {
  RowKernel kernel = nullptr;
  RowFormats::visit(id, [&](auto format) { kernel = masked_step<decltype(format)>; });
  return kernel;
}

}  // namespace fused_optim::cuda
