// One warp steps a run of consecutive elements, a pack for each thread.
#pragma once

#include "fragment.cuh"

namespace fused_optim::cuda {

template <class Format>
struct WarpShape {
  static constexpr int kWidest =
      larger(sizeof(typename Format::Weight::Bits), sizeof(typename Format::State::Bits));
  // 8-bit states take longer packs, to spread the work per block over more elements.
  static constexpr int kPack = Format::kBlockwise ? 8 : 16 / kWidest;
  static constexpr int kElements = kWarp * kPack;
  // Threads whose interleaved elements are consecutive between them.
  static constexpr int kLanes = Format::kBlockwise ? kBlockSize / kPack : kWarp;
};

// `inside` is false for a pack beyond the end, which only takes part in its block's shuffles.
template <bool MaySkip, class Rule, class Format, class Access>
__device__ __forceinline__ void step_pack(const Arrays<Rule, Format>& arrays,
                                          const PlanFor<Rule, typename Format::Real>& plan,
                                          Access access, bool inside = true) {
  using Shape = WarpShape<Format>;
  Fragment<Rule, Format, Shape::kPack> fragment;
  const uint64_t block = uint64_t(access.first) / kBlockSize;
  fragment.load(arrays, access);
  if constexpr (Format::kBlockwise) {
    FO_UNROLL
    for (int k = 0; k < Rule::kStates; ++k) {
      fragment.scales[k] = inside ? arrays.scales[k][block] : 0.0f;
    }
  }
  fragment.load_grads(arrays, access);

  if (plan.writes_grad) fragment.store_grads(arrays, access, plan.unscale);
  fragment.template step<MaySkip>(plan, access);
  fragment.store(arrays, access);
  if constexpr (Format::kBlockwise) {
    __syncwarp();  // every lane has read the old scales
    if (inside && threadIdx.x % Shape::kLanes == 0) {
      FO_UNROLL
      for (int k = 0; k < Rule::kStates; ++k) arrays.scales[k][block] = fragment.scales[k];
    }
  }
}

// A full run from an aligned start, in accesses of 16 bytes.
template <class Rule, class Format>
__device__ __forceinline__ void step_whole_run(const Arrays<Rule, Format>& arrays,
                                               const PlanFor<Rule, typename Format::Real>& plan,
                                               int64_t first) {
  constexpr int kPack = WarpShape<Format>::kPack;
  step_pack<true>(arrays, plan, Whole<kPack>{first + threadIdx.x % kWarp * kPack});
}

// The first `count` elements of a run, at any alignment.
template <class Rule, class Format>
__device__ __forceinline__ void step_ragged_run(const Arrays<Rule, Format>& arrays,
                                                const PlanFor<Rule, typename Format::Real>& plan,
                                                int64_t first, int count) {
  using Shape = WarpShape<Format>;
  const int lane = threadIdx.x % kWarp, member = lane % Shape::kLanes;
  const int offset = (lane - member) * Shape::kPack + member;
  const Interleaved<Shape::kPack, Shape::kLanes> access{first + offset, count - offset};
  step_pack<true>(arrays, plan, access, access.remaining > 0);
}

}  // namespace fused_optim::cuda
