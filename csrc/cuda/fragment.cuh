// A thread's share of a tensor, held in registers between its loads and its stores.
#pragma once

#include "core/update.h"
#include "launch.cuh"
#include "pack.cuh"

namespace fused_optim::cuda {

// The job's pointers, read from the table once.
template <class Rule, class Format>
struct Arrays {
  typename Format::Weight::Bits* weights;
  uint16_t* residuals;
  void* grads;
  typename Format::State::Bits* states[Rule::kStates];
  float* scales[Rule::kStates];
  bool narrow_grad;

  __device__ __forceinline__ explicit Arrays(const Job& job)
      : weights(job.array<typename Format::Weight::Bits>(kWeight)),
        residuals(Format::kHasResidual ? job.array<uint16_t>(kResidual) : nullptr),
        grads(job.array<void>(kGrad)),
        narrow_grad(Format::kHasNarrowGrad && job.narrow_grad) {
    FO_UNROLL
    for (int k = 0; k < Rule::kStates; ++k) {
      states[k] = job.array<typename Format::State::Bits>(kState + k);
      scales[k] = Format::kBlockwise ? job.array<float>(kScale + k) : nullptr;
    }
  }

  __device__ __forceinline__ void prefetch(int64_t first, int count) const {
    prefetch_to_l2(weights + first, count);
    if constexpr (Format::kHasResidual) prefetch_to_l2(residuals + first, count);
    FO_UNROLL
    for (int k = 0; k < Rule::kStates; ++k) prefetch_to_l2(states[k] + first, count);
    if (narrow_grad) {
      prefetch_to_l2(static_cast<typename Format::NarrowGrad::Bits*>(grads) + first, count);
    } else {
      prefetch_to_l2(static_cast<typename Format::Real*>(grads) + first, count);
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

template <class Rule, class Format, int N>
struct Fragment {
  using Real = typename Format::Real;
  using NarrowGrad = typename Format::NarrowGrad;
  using NarrowBits = typename NarrowGrad::Bits;

  Pack<typename Format::Weight::Bits, N> weights;
  Pack<uint16_t, N> residuals;
  Pack<typename Format::State::Bits, N> states[Rule::kStates];
  float scales[Rule::kStates];
  Pack<Real, N> grads;

  template <class Access>
  __device__ __forceinline__ void load(const Arrays<Rule, Format>& from, Access access) {
    weights = access.load(from.weights);
    if constexpr (Format::kHasResidual) residuals = access.load(from.residuals);
    FO_UNROLL
    for (int k = 0; k < Rule::kStates; ++k) states[k] = access.load(from.states[k]);
  }

  // Widening waits for the data, so gradients are loaded after everything else.
  template <class Access>
  __device__ __forceinline__ void load_grads(const Arrays<Rule, Format>& from, Access access) {
    if (from.narrow_grad) {
      const auto narrow = access.load(static_cast<const NarrowBits*>(from.grads));
      FO_UNROLL
      for (int i = 0; i < N; ++i) grads.at[i] = NarrowGrad::load(narrow.at[i]);
    } else {
      grads = access.load(static_cast<const Real*>(from.grads));
    }
  }

  template <bool MaySkip, class Access>
  __device__ __forceinline__ void step(const PlanFor<Rule, Real>& plan, Access access) {
    Span<Rule, Format, InRegisters> span{weights.at, residuals.at,           grads.at,       {},
                                         scales,     uint32_t(access.first), Access::kStride};
    FO_UNROLL
    for (int k = 0; k < Rule::kStates; ++k) span.states[k] = states[k].at;
    update<N, BlockLanes<kBlockSize / N>, MaySkip>(span, N, plan);
  }

  template <class Access>
  __device__ __forceinline__ void store(const Arrays<Rule, Format>& to, Access access) const {
    access.store(to.weights, weights);
    if constexpr (Format::kHasResidual) access.store(to.residuals, residuals);
    FO_UNROLL
    for (int k = 0; k < Rule::kStates; ++k) access.store(to.states[k], states[k]);
  }

  template <class Access>
  __device__ __forceinline__ void store_grads(const Arrays<Rule, Format>& to, Access access,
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
