// A thread's share of a tensor, held in registers between its loads and its stores.
#pragma once

#include "core/update.h"
#include "launch.cuh"
#include "pack.cuh"

namespace fused_optim::cuda {

// The job's pointers, read from the table once.
template <class K>
struct Arrays {
  typename K::Weight::Bits* weights;
  uint16_t* residuals;
  void* grads;
  typename K::State::Bits* moments[K::kSlots];
  float* scales[K::kSlots];
  bool narrow_grad;

  __device__ __forceinline__ explicit Arrays(const Job& job)
      : weights(job.array<typename K::Weight::Bits>(kWeight)),
        residuals(K::kHasResidual ? job.array<uint16_t>(kResidual) : nullptr),
        grads(job.array<void>(kGrad)),
        narrow_grad(K::kHasNarrowGrad && job.narrow_grad) {
    FO_UNROLL
    for (int k = 0; k < K::kMoments; ++k) {
      moments[k] = job.array<typename K::State::Bits>(kMoment + k);
      scales[k] = K::kBlockwise ? job.array<float>(kScale + k) : nullptr;
    }
  }

  __device__ __forceinline__ void prefetch(int64_t first, int count) const {
    if constexpr (K::kReadsWeights) prefetch_to_l2(weights + first, count);
    if constexpr (K::kHasResidual) prefetch_to_l2(residuals + first, count);
    FO_UNROLL
    for (int k = 0; k < K::kMoments; ++k) prefetch_to_l2(moments[k] + first, count);
    if (narrow_grad) {
      prefetch_to_l2(static_cast<typename K::NarrowGrad::Bits*>(grads) + first, count);
    } else {
      prefetch_to_l2(static_cast<typename K::Real*>(grads) + first, count);
    }
  }
};

// The neighbouring threads that hold one block of 8-bit states.
template <int Count>
struct BlockLanes {
  static __device__ __forceinline__ uint32_t largest(uint32_t value) {
    FO_UNROLL
    for (int distance = Count / 2; distance > 0; distance /= 2) {
      value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    return value;
  }
};

template <class K, int N>
struct Fragment {
  using Real = typename K::Real;
  using NarrowGrad = typename K::NarrowGrad;
  using NarrowBits = typename NarrowGrad::Bits;

  Pack<typename K::Weight::Bits, N> weights;
  Pack<uint16_t, N> residuals;
  Pack<typename K::State::Bits, N> moments[K::kSlots];
  float scales[K::kSlots];
  Pack<Real, N> grads;

  template <class OfWeights, class Access>
  __device__ __forceinline__ void load(const Arrays<K>& from, const OfWeights& of_weights,
                                       const Access& access) {
    if constexpr (K::kReadsWeights) weights = of_weights.load(from.weights);
    if constexpr (K::kHasResidual) residuals = access.load(from.residuals);
    FO_UNROLL
    for (int k = 0; k < K::kMoments; ++k) moments[k] = access.load(from.moments[k]);
  }

  // Widening waits for the data, so gradients are loaded after everything else.
  template <class Access>
  __device__ __forceinline__ void load_grads(const Arrays<K>& from, Access access) {
    if (from.narrow_grad) {
      const auto narrow = access.load(static_cast<const NarrowBits*>(from.grads));
      FO_UNROLL
      for (int i = 0; i < N; ++i) grads.at[i] = NarrowGrad::load(narrow.at[i]);
    } else {
      grads = access.load(static_cast<const Real*>(from.grads));
    }
  }

  template <bool MaySkip, class Access>
  __device__ __forceinline__ void step(const PlanFor<K>& plan, Access access) {
    Span<K, InRegisters> span{weights.at, residuals.at,           grads.at,       {},
                              scales,     uint32_t(access.first), Access::kStride};
    FO_UNROLL
    for (int k = 0; k < K::kMoments; ++k) span.moments[k] = moments[k].at;
    update<N, BlockLanes<kBlockSize / N>, MaySkip>(span, N, plan);
  }

  // Steps element `i` alone, which is element `index` of its tensor.
  __device__ __forceinline__ void step_one(int i, const PlanFor<K>& plan, uint32_t index) {
    Span<K, InRegisters> span{weights.at + i, residuals.at + i, grads.at + i, {}, scales, index, 1};
    FO_UNROLL
    for (int k = 0; k < K::kMoments; ++k) span.moments[k] = moments[k].at + i;
    update<1, WholeBlock, false>(span, 1, plan);
  }

  template <class OfWeights, class Access>
  __device__ __forceinline__ void store(const Arrays<K>& to, const OfWeights& of_weights,
                                        const Access& access) const {
    of_weights.store(to.weights, weights);
    if constexpr (K::kHasResidual) access.store(to.residuals, residuals);
    FO_UNROLL
    for (int k = 0; k < K::kMoments; ++k) access.store(to.moments[k], moments[k]);
  }

  template <class Access>
  __device__ __forceinline__ void store_grads(const Arrays<K>& to, Access access,
                                              Real unscale) const {
    if (to.narrow_grad) {
      store_grads_as<NarrowGrad>(to.grads, access, unscale);
    } else {
      store_grads_as<Exact<Real, StorageId::kFloat32>>(to.grads, access, unscale);
    }
  }

 private:
  template <class Storage, class Access>
  __device__ __forceinline__ void store_grads_as(void* to, Access access, Real unscale) const {
    Pack<typename Storage::Bits, N> pack;
    FO_UNROLL
    for (int i = 0; i < N; ++i) pack.at[i] = Storage::store(grads.at[i] * unscale);
    access.store(static_cast<typename Storage::Bits*>(to), pack);
  }
};

}  // namespace fused_optim::cuda
