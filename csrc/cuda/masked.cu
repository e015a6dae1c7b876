// The usual case of the row traversal. A block lists the 16-byte packs of its tile that hold a
// visible element, and spreads those over its threads.
#include "rows.cuh"
#include "warp_step.cuh"

namespace fused_optim::cuda {
namespace {

// A bit for each of the tile's 32 elements from `first` on.
__device__ uint32_t visible_bits(const uint8_t* mask, const RowTile& tile, int first) {
  const auto ones_from = [](int bit) { return __funnelshift_lc(0, ~0u, bit); };
  const int last_row = tile.row_of(smaller(first + 31, tile.elements - 1));
  uint32_t bits = 0;
#pragma unroll 4
  for (int row = tile.row_of(first); row <= last_row; ++row) {
    const int start = tile.first_element_of(row) - first;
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
  fragment.template step<false>(plan, access);
  fragment.store(arrays, access);
}

template <class Format>
__global__ void __launch_bounds__(kRowThreads, (WarpShape<Format>::kWidest == 4 ? T_ROW_RES : 768) /
                                                   kRowThreads) masked_step(const Table table) {
  constexpr int kPack = WarpShape<Format>::kPack, kPacksPerWord = 32 / kPack;
  constexpr int kPacks = kRowTileElements / kPack;
  constexpr uint32_t kPackBits = (1u << kPack) - 1;
  __shared__ uint32_t visible[kRowTileElements / 32];
  __shared__ uint16_t packs[kPacks];
  __shared__ int pack_count;
  if (threadIdx.x == 0) pack_count = 0;
  __syncthreads();

  const Task& task = table.find(blockIdx.x);
  const Job& job = task.job;
  const RowTile tile(job);
  const int own = threadIdx.x * 32;
  const uint32_t bits = visible[threadIdx.x] =
      visible_bits(job.array<uint8_t>(kMask) + tile.first_candidate, tile, own);
  constexpr uint32_t kG = uint32_t((1ull << kPack * T_GRAN) - 1);
  int wanted = 0;
  FO_UNROLL
  for (int i = 0; i < kPacksPerWord; ++i) wanted += (bits >> i / T_GRAN * T_GRAN * kPack & kG) != 0;
  int place = reserve(pack_count, wanted);
  FO_UNROLL
  for (int i = 0; i < kPacksPerWord; ++i) {
    if (bits >> i / T_GRAN * T_GRAN * kPack & kG) packs[place++] = own + i * kPack;
  }
  const auto plan = task.plan<PlanFor<SelectiveRule, typename Format::Real>>();
  const Arrays<SelectiveRule, Format> arrays(job);
  const int whole_end = job.aligned ? tile.elements : 0;
  __syncthreads();
  if (plan.skipped) return;

  // The list keeps lanes busy, but scatters a warp over memory. With enough to do, order wins.
  const bool in_order = pack_count * T_SWEEP > kPacks;
  const int turns = in_order ? kPacks : pack_count;
  for (int turn = threadIdx.x; turn < turns; turn += kRowThreads) {
    const int first = in_order ? turn * kPack : packs[turn];
    const uint32_t chosen = visible[first / 32] >> first % 32 & kPackBits;
    if (chosen == 0) continue;
    if (first + kPack <= whole_end) {
      step_pack(arrays, plan, Chosen<kPack, true>{tile.start + first, chosen});
    } else {
      step_pack(arrays, plan, Chosen<kPack, false>{tile.start + first, chosen});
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
