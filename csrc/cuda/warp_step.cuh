// One warp steps a run of consecutive elements.
#pragma once

#include "fragment.cuh"

#ifndef T_PACKS32
#define T_PACKS32 1
#endif
#ifndef T_PACKS16
#define T_PACKS16 1
#endif
#ifndef T_PACK8
#define T_PACK8 16
#endif

namespace fused_optim::cuda {

template <class Format>
struct WarpShape {
  static constexpr int kWidest =
      larger(sizeof(typename Format::Weight::Bits), sizeof(typename Format::State::Bits));
  // 8-bit states take longer packs, to spread the work per block over more elements.
  static constexpr int kPack = Format::kBlockwise ? T_PACK8 * 2 / kWidest : 16 / kWidest;
  static constexpr int kPacks = Format::kBlockwise ? 1 : kWidest == 2 ? T_PACKS16 : T_PACKS32;
  static constexpr int kElements = kWarp * kPack * kPacks;
  // Threads whose interleaved elements are consecutive between them.
  static constexpr int kLanes = Format::kBlockwise ? kBlockSize / kPack : kWarp;
};

template <class Rule, class Format, class Access>
__device__ __forceinline__ void step_packs(const Arrays<Rule, Format>& arrays,
                                           const PlanFor<Rule, typename Format::Real>& plan,
                                           const Access (&accesses)[WarpShape<Format>::kPacks],
                                           bool inside) {
  using Shape = WarpShape<Format>;
  Fragment<Rule, Format, Shape::kPack> fragments[Shape::kPacks];
  const uint64_t block = uint64_t(accesses[0].first) / kBlockSize;
  FO_UNROLL
  for (int u = 0; u < Shape::kPacks; ++u) fragments[u].load(arrays, accesses[u]);
  if constexpr (Format::kBlockwise) {
    static_assert(Shape::kPacks == 1);
    FO_UNROLL
    for (int k = 0; k < Rule::kStates; ++k) {
      fragments[0].scales[k] = inside ? arrays.scales[k][block] : 0.0f;
    }
  }
  load_all_grads(fragments, arrays, accesses);

  if (plan.writes_grad) {
    FO_UNROLL
    for (int u = 0; u < Shape::kPacks; ++u) {
      fragments[u].store_grads(arrays, accesses[u], plan.unscale);
    }
  }
  FO_UNROLL
  for (int u = 0; u < Shape::kPacks; ++u) {
    fragments[u].template step<true>(plan, accesses[u]);
    fragments[u].store(arrays, accesses[u]);
  }
  if constexpr (Format::kBlockwise) {
    __syncwarp();  // every lane has read the old scales
    if (inside && threadIdx.x % Shape::kLanes == 0) {
      FO_UNROLL
      for (int k = 0; k < Rule::kStates; ++k) arrays.scales[k][block] = fragments[0].scales[k];
    }
  }
}

// A full run from an aligned start, in accesses of 16 bytes.
template <class Rule, class Format>
__device__ __forceinline__ void step_whole_run(const Arrays<Rule, Format>& arrays,
                                               const PlanFor<Rule, typename Format::Real>& plan,
                                               int64_t first) {
  using Shape = WarpShape<Format>;
  Whole<Shape::kPack> accesses[Shape::kPacks];
  FO_UNROLL
  for (int u = 0; u < Shape::kPacks; ++u) {
    accesses[u] = {first + (u * kWarp + threadIdx.x % kWarp) * Shape::kPack};
  }
  step_packs(arrays, plan, accesses, true);
}

// The first `count` elements of a run, at any alignment.
template <class Rule, class Format>
__device__ __forceinline__ void step_ragged_run(const Arrays<Rule, Format>& arrays,
                                                const PlanFor<Rule, typename Format::Real>& plan,
                                                int64_t first, int count) {
  using Shape = WarpShape<Format>;
  const int lane = threadIdx.x % kWarp, member = lane % Shape::kLanes;
  Interleaved<Shape::kPack, Shape::kLanes> accesses[Shape::kPacks];
  FO_UNROLL
  for (int u = 0; u < Shape::kPacks; ++u) {
    const int offset = (u * kWarp + lane - member) * Shape::kPack + member;
    accesses[u] = {first + offset, count - offset};
  }
  step_packs(arrays, plan, accesses, accesses[0].remaining > 0);
}

}  // namespace fused_optim::cuda
