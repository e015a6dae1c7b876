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
  typename K::Copy::Bits* copies;
  void* grads;
  typename K::State::Bits* moments[K::kSlots];
  float* scales[K::kSlots];
  bool narrow_grad;

  __device__ __forceinline__ explicit Arrays(const Job& job)
      : weights(job.array<typename K::Weight::Bits>(kWeight)),
        residuals(K::kHasResidual ? job.array<uint16_t>(kResidual) : nullptr),
        copies(K::kHasCopy ? job.array<typename K::Copy::Bits>(kCopy) : nullptr),
        grads(job.array<void>(kGrad)),
        narrow_grad(K::kHasNarrowGrad && job.has_narrow_grad()) {
    FO_UNROLL
    for (int k = 0; k < K::kMoments; ++k) {
      moments[k] = job.array<typename K::State::Bits>(kMoment + k);
      scales[k] = K::kBlockwise ? job.array<float>(kScale + k) : nullptr;
    }
  }

  __device__ __forceinline__ void prefetch(int64_t first, int count) const {
    if constexpr (K::kReadsWeights) prefetch_to_l2(weights + first, count);
    if constexpr (K::kHasResidual) prefetch_to_l2(residuals + first, count);
    if constexpr (K::kHasCopy) prefetch_to_l2(copies + first, count);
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
  Pack<typename K::Copy::Bits, N> copies;
  Pack<typename K::State::Bits, N> moments[K::kSlots];
  float scales[K::kSlots];
  Pack<Real, N> grads;

  template <class OfWeights, class Access>
  __device__ __forceinline__ void load(const Arrays<K>& from, const OfWeights& of_weights,
                                       const Access& access) {
    if constexpr (K::kReadsWeights) weights = of_weights.load(from.weights);
    if constexpr (K::kHasResidual) residuals = access.load(from.residuals);
    if constexpr (K::kHasCopy) copies = access.load(from.copies);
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

  // With 8-bit moments, the packs of neighbouring threads make up one block.
  template <class Access>
  __device__ __forceinline__ void step(const PlanFor<K>& plan, Access access) {
    auto span = span_from(0, uint32_t(access.first), Access::kStride);
    if constexpr (K::kBlockwise) {
      float values[K::kMoments][N];
      Codec{}.load(span.moments, scales, N, values);
      update_elements(span, values, N, plan);
      const auto noise = [&](int moment, int i) {
        return noise16(plan.noise, noise_base(plan.noise, span.index(i)),
                       kFirstMomentDraw + moment);
      };
      Codec{}.template store<BlockLanes<kBlockSize / N>, N>(values, N, noise, span.moments, scales);
    } else {
      update_elements(span, span.moments, N, plan);
    }
  }

  // Steps element `i` alone, which is element `index` of its tensor.
  __device__ __forceinline__ void step_one(int i, const PlanFor<K>& plan, uint32_t index) {
    auto span = span_from(i, index, 1);
    update_elements(span, span.moments, 1, plan);
  }

  // Adds the terms of the elements that are inside the tensor.
  template <class Access>
  __device__ __forceinline__ void measure(const PlanFor<K>& plan, Access access, double* sums) {
    auto span = span_from(0, 0, 1);
    float values[K::kSlots][N];
    if constexpr (K::kBlockwise) Codec{}.load(span.moments, scales, N, values);
    FO_UNROLL
    for (int i = 0; i < N; ++i) {
      double terms[kSumCount<typename K::Rule>];
      if constexpr (K::kBlockwise) {
        measure_element(span, values, i, plan, terms);
      } else {
        measure_element(span, span.moments, i, plan, terms);
      }
      FO_UNROLL
      for (int k = 0; k < kSumCount<typename K::Rule>; ++k) sums[k] += access.has(i) ? terms[k] : 0;
    }
  }

  template <class OfWeights, class Access>
  __device__ __forceinline__ void store(const Arrays<K>& to, const OfWeights& of_weights,
                                        const Access& access) const {
    of_weights.store(to.weights, weights);
    if constexpr (K::kHasResidual) access.store(to.residuals, residuals);
    if constexpr (K::kHasCopy) access.store(to.copies, copies);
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
  using Codec = Int8Codec<typename K::Kinds>;

  __device__ __forceinline__ Span<K, InRegisters> span_from(int i, uint32_t index,
                                                            uint32_t stride) {
    Span<K, InRegisters> span{
        weights.at + i, residuals.at + i, copies.at + i, grads.at + i, {}, index, stride};
    FO_UNROLL
    for (int k = 0; k < K::kMoments; ++k) span.moments[k] = moments[k].at + i;
    return span;
  }

  template <class Storage, class Access>
  __device__ __forceinline__ void store_grads_as(void* to, Access access, Real unscale) const {
    Pack<typename Storage::Bits, N> pack;
    FO_UNROLL
    for (int i = 0; i < N; ++i) pack.at[i] = Storage::store(grads.at[i] * unscale);
    access.store(static_cast<typename Storage::Bits*>(to), pack);
  }
};

}  // namespace fused_optim::cuda
