// One warp steps a run of consecutive elements, a pack for each thread.
#pragma once

#include "core/average.h"
#include "fragment.cuh"

namespace fused_optim::cuda {

template <class K>
struct WarpShape {
  static constexpr int kWidest =
      larger(K::kHasCopy ? sizeof(typename K::Copy::Bits) : sizeof(typename K::Weight::Bits),
             K::kMoments > 0 ? sizeof(typename K::State::Bits) : 0);
  // 8-bit states take longer packs, to spread the work per block over more elements.
  // So does a stage that reads nothing but the gradient, which may have 16 bits.
  static constexpr int kPack = K::kBlockwise || K::kReads == Stage::kGradient ? 8 : 16 / kWidest;
  static constexpr int kElements = kWarp * kPack;
  // For tails and misaligned views. Whole packs would be half of the library, so only a rule that
  // also takes that way for lr_scale has them.
  static constexpr int kShortPack = K::kBlockwise                               ? kBlockSize / kWarp
                                    : K::Rule::kScalesLr && K::kHasUsualMoments ? kPack
                                                                                : 2;
};

// `inside` is false for a pack beyond the end, which only takes part in its block's shuffles.
template <class K, bool WithFactors = true, class Access>
__device__ __forceinline__ auto load_pack(const Arrays<K>& arrays, Access access, bool inside) {
  Fragment<K, Access::kCount> fragment;
  fragment.load(arrays, access, access);
  // Before the gradients, which are waited for.
  if constexpr (K::kFactors > 0 && WithFactors) fragment.load_factors(arrays, access);
  if constexpr (K::kBlockwise) {
    FO_UNROLL
    for (int k = 0; k < K::kMoments; ++k) {
      fragment.scales[k] = inside ? arrays.scales[k][uint64_t(access.first) / kBlockSize] : 0.0f;
    }
  }
  fragment.load_grads(arrays, access);
  return fragment;
}

template <bool MayScaleLr = true, class K, class Access>
__device__ __forceinline__ void step_pack(const Arrays<K>& arrays, const PlanFor<K>& plan,
                                          Access access, bool inside = true) {
  constexpr int kLanes = kBlockSize / Access::kCount;  // that share a block of 8-bit states
  auto fragment = load_pack(arrays, access, inside);
  if (plan.writes_grad) fragment.store_grads(arrays, access, plan.unscale);
  // A job that scales its rate does not count as aligned, so whole packs pay nothing for that.
  constexpr bool kScalesLr = MayScaleLr && K::Rule::kScalesLr && Access::kStride > 1;
  if constexpr (kScalesLr) {
    fragment.load_lr_scales(arrays.job, arrays.job.first_element + access.first, Access::kStride);
  }
  fragment.template step<kScalesLr>(plan, uint32_t(access.first), Access::kStride, {kLanes});
  fragment.store(arrays, access, access);
  if constexpr (K::kBlockwise) {
    __syncwarp();  // every lane has read the old scales
    if (inside && threadIdx.x % kLanes == 0) {
      const uint64_t block = uint64_t(access.first) / kBlockSize;
      FO_UNROLL
      for (int k = 0; k < K::kMoments; ++k) arrays.scales[k][block] = fragment.scales[k];
    }
  }
}

// Moves the average of a pack's weights, which this thread has just stored.
template <class K, class Access>
__device__ __forceinline__ void average_pack(const Job& job, float rate, Access access) {
  constexpr int kPack = Access::kCount;
  auto averages = access.load(job.array<float>(kAverage));
  auto weights = access.load(job.array<typename K::Weight::Bits>(kWeight));
  Pack<uint16_t, kPack> residuals;
  if constexpr (K::kHasResidual) residuals = access.load(job.array<uint16_t>(kResidual));
  FO_UNROLL
  for (int i = 0; i < kPack; ++i) {
    const float weight =
        float(load_weight<K>(weights.at[i], K::kHasResidual ? residuals.at[i] : 0));
    averages.at[i] = moved_average(averages.at[i], weight, rate);
  }
  access.store(job.array<float>(kAverage), averages);
}

// Calls `visitor` with this thread's pack of each run, and whether any of it is inside the tensor.
// The runs, at most `Runs`, start at `first`, which is inside, and are `Distance` apart.
template <class K, int Runs, int Distance, class Visitor>
__device__ __forceinline__ void visit_own_packs(const Job& job, int64_t first, int runs,
                                                Visitor visitor) {
  using Shape = WarpShape<K>;
  const int span = (runs - 1) * Distance + Shape::kElements;
  const int remaining = int(smaller<int64_t>(job.size - first, span));
  const int lane = threadIdx.x % kWarp;
  const int whole_end = job.aligned ? remaining - Shape::kElements : -1;
  int start = 0;
#pragma unroll 1
  for (; start <= whole_end; start += Distance) {
    visitor(Whole<Shape::kPack>{first + lane * Shape::kPack + start}, true);
    if (Runs == 1) return;
  }
#pragma unroll 1
  while (start < remaining) {
    const int count = remaining - start - lane;
    visitor(Interleaved<Shape::kShortPack, kWarp>{first + start + lane, count}, count > 0);
    start += kWarp * Shape::kShortPack;
    if (start % Shape::kElements != 0) continue;
    if (Runs == 1) return;
    start += Distance - Shape::kElements;
  }
}

}  // namespace fused_optim::cuda
