// A thread's share of a tensor, held in registers between its loads and its stores.
#pragma once

#include "core/factors.h"
#include "core/update.h"
#include "launch.cuh"
#include "pack.cuh"

namespace fused_optim::cuda {

// Where the factors of a job lie, if it is one matrix whose packs do not cross rows.
template <class K>
struct MatrixFactors {
  const typename K::Real *rows[kMostFactored], *columns[kMostFactored];
  uint32_t width = 0, first_element = 0;  // no width for any other job

  __device__ __forceinline__ explicit MatrixFactors(const Job& job) {
    if constexpr (K::kFactors > 0) {
      const Factored& of = job.factored;
      if (of.own.matrices == 1 && has_aligned_rows(job) && of.own.elements() <= UINT32_MAX) {
        width = uint32_t(of.own.columns);
      }
      first_element = uint32_t(job.first_element);
      FO_UNROLL
      for (int k = 0; k < K::kFactors; ++k) {
        const Lines<typename K::Real> lines(job, k);
        rows[k] = lines.row(0, 0);
        columns[k] = lines.column(0, 0);
      }
    }
  }
};

// The job's pointers, read from the table once.
template <class K>
struct Arrays {
  const Job& job;
  typename K::Weight::Bits* weights;
  uint16_t* residuals;
  typename K::Copy::Bits* copies;
  void* grads;
  typename K::State::Bits* moments[K::kSlots];
  float* scales[K::kSlots];
  bool narrow_grad;
  MatrixFactors<K> factors;

  __device__ __forceinline__ explicit Arrays(const Job& job)
      : job(job),
        weights(job.array<typename K::Weight::Bits>(kWeight)),
        residuals(K::kHasResidual ? job.array<uint16_t>(kResidual) : nullptr),
        copies(K::kHasCopy ? job.array<typename K::Copy::Bits>(kCopy) : nullptr),
        grads(job.array<void>(kGrad)),
        narrow_grad(K::kHasNarrowGrad && job.has_narrow_grad()),
        factors(job) {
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
    prefetch_grads_and_moments(first, count);
  }

  // A stage that sums seldom uses all that it may read, but does use the gradient.
  __device__ __forceinline__ void prefetch_for_sums(int64_t first, int count) const {
    if (K::kMoments <= 1 && !job.state_on_host && !job.grad_on_host) {
      prefetch_grads_and_moments(first, count);
    }
  }

  __device__ __forceinline__ void prefetch_grads_and_moments(int64_t first, int count) const {
    FO_UNROLL
    for (int k = 0; k < K::kMoments; ++k) prefetch_to_l2(moments[k] + first, count);
    if (narrow_grad) {
      prefetch_to_l2(static_cast<typename K::NarrowGrad::Bits*>(grads) + first, count);
    } else {
      prefetch_to_l2(static_cast<typename K::Real*>(grads) + first, count);
    }
  }
};

template <class Real>
__device__ __noinline__ Real factor_at(const Job& job, int moment, int64_t element) {
  const Lines<Real> lines(job, moment);
  const Box at = place_of(job, element);
  return *lines.row(at.matrices, at.rows) * *lines.column(at.matrices, at.columns);
}

// In a copy of the plan, where the compiler sees which it is.
template <class K>
__device__ __forceinline__ PlanFor<K> with_arithmetic(PlanFor<K> plan) {
  plan.rule.use(Arithmetic{K::kBlockwise});
  return plan;
}

// The neighbouring threads that hold one block of 8-bit states.
struct BlockLanes {
  int count;  // a power of two

  __device__ __forceinline__ uint32_t largest(uint32_t value) const {
    FO_UNROLL
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      if (distance < count) value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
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
  Pack<Real, N> factors[kMostFactored];
  Pack<Real, N> lr_scales;

  template <class OfWeights, class Access>
  __device__ __forceinline__ void load(const Arrays<K>& from, const OfWeights& of_weights,
                                       const Access& access) {
    if constexpr (K::kReadsWeights) weights = of_weights.load(from.weights);
    if constexpr (K::kHasResidual) residuals = access.load(from.residuals);
    if constexpr (K::kHasCopy) copies = access.load(from.copies);
    FO_UNROLL
    for (int k = 0; k < K::kMoments; ++k) moments[k] = access.load(from.moments[k]);
  }

  __device__ __forceinline__ void set_factors(int k, Real of_row, const Pack<Real, N>& of_columns) {
    FO_UNROLL
    for (int i = 0; i < N; ++i) factors[k].at[i] = of_columns.at[i] * of_row;
  }

  template <class Access>
  __device__ __forceinline__ void load_factors(const Arrays<K>& from, Access access) {
    const Job& job = from.job;
    const MatrixFactors<K>& matrix = from.factors;
    constexpr bool kIsWhole = std::is_same_v<Access, Whole<N>>;
    if (kIsWhole && matrix.width != 0) {
      const uint32_t first = matrix.first_element + uint32_t(access.first);
      const uint32_t row = first / matrix.width;
      const Whole<N> columns{first - row * matrix.width};
      FO_UNROLL
      for (int k = 0; k < K::kFactors; ++k) {
        set_factors(k, matrix.rows[k][row], columns.load(matrix.columns[k]));
      }
      return;
    }
    const int64_t first = job.first_element + access.first;
    const bool is_in_one_row = kIsWhole && has_aligned_rows(job);
    const Box at = is_in_one_row ? place_of(job.factored.own, first) : Box{};
    FO_UNROLL
    for (int k = 0; k < K::kFactors; ++k) {
      if (is_in_one_row) {  // so it is no vector
        const Lines<Real> lines(job, k);
        set_factors(k, *lines.row(at.matrices, at.rows),
                    Whole<N>{0}.load(lines.column(at.matrices, at.columns)));
      } else {
        FO_UNROLL
        for (int i = 0; i < N; ++i) {
          const bool has_one = access.has(i) && job.arrays[kFactors + k];
          factors[k].at[i] = has_one ? factor_at<Real>(job, k, first + i * Access::kStride) : 1;
        }
      }
    }
  }

  // For the elements of the tensor from `first` on, `stride` apart.
  __device__ __forceinline__ void load_lr_scales(const Job& job, int64_t first, int stride) {
    FO_UNROLL
    for (int i = 0; i < N; ++i) lr_scales.at[i] = 1;
    if (!job.arrays[kLrScale]) return;
    int64_t column = uint64_t(first) % uint64_t(job.width);
    if (stride >= job.width) stride %= int(job.width);
    FO_UNROLL
    for (int i = 0; i < N; ++i) {
      lr_scales.at[i] = job.array<Real>(kLrScale)[column];
      column += column + stride < job.width ? stride : stride - job.width;
    }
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

  // The elements of the tensor from `first` on, `stride` apart. With 8-bit moments, the packs of
  // `lanes` make up one block.
  template <bool ScalesLr>
  __device__ __forceinline__ void step(const PlanFor<K>& given, uint32_t first, uint32_t stride,
                                       BlockLanes lanes) {
    const PlanFor<K> plan = with_arithmetic<K>(given);
    auto span = span_from<ScalesLr>(0, first, stride);
    if constexpr (K::kBlockwise) {
      float values[K::kMoments][N];
      Codec{}.load(span.moments, scales, N, values);
      update_elements(span, values, N, plan);
      const auto noise = [&](int moment, int i) {
        return noise16(plan.noise, noise_base(plan.noise, span.index(i)),
                       kFirstMomentDraw + moment);
      };
      Codec{}.template store<N>(lanes, values, N, noise, span.moments, scales);
    } else {
      update_elements(span, span.moments, N, plan);
    }
  }

  // Steps element `i` alone, which is element `index` of its tensor.
  __device__ __forceinline__ void step_one(int i, const PlanFor<K>& plan, uint32_t index) {
    auto span = span_from(i, index, 1);
    update_elements(span, span.moments, 1, with_arithmetic<K>(plan));
  }

  // Adds the terms of the elements that are inside the tensor.
  template <class Access>
  __device__ __forceinline__ void measure(const PlanFor<K>& plan, Access access, double* sums) {
    constexpr int kSums = kSumCount<typename K::Rule>;
    Real own[kSums] = {};
    visit_terms<kSums>(plan, [&](int i, int k, Real term) { own[k] += access.has(i) ? term : 0; });
    FO_UNROLL
    for (int k = 0; k < kSums; ++k) sums[k] += own[k];
  }

  // Of a stage that factors.
  __device__ __forceinline__ Pack<Real, N> terms(const PlanFor<K>& plan) {
    Pack<Real, N> pack;
    visit_terms<1>(plan, [&](int i, int, Real term) { pack.at[i] = term; });
    return pack;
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

  template <bool ScalesLr = false>
  __device__ __forceinline__ auto span_from(int i, uint32_t index, uint32_t stride) {
    Span<K, InRegisters<ScalesLr>> span{
        weights.at + i, residuals.at + i, copies.at + i,   grads.at + i, {},
        index,          stride,           lr_scales.at + i};
    FO_UNROLL
    for (int k = 0; k < K::kMoments; ++k) span.moments[k] = moments[k].at + i;
    FO_UNROLL
    for (int k = 0; k < K::kFactors; ++k) span.factors[k] = factors[k].at + i;
    return span;
  }

  template <int Sums, class Visitor>
  __device__ __forceinline__ void visit_terms(const PlanFor<K>& given, Visitor visitor) {
    const PlanFor<K> plan = with_arithmetic<K>(given);
    auto span = span_from(0, 0, 1);
    float values[K::kSlots][N];
    if constexpr (K::kBlockwise) Codec{}.load(span.moments, scales, N, values);
    FO_UNROLL
    for (int i = 0; i < N; ++i) {
      Real terms[Sums];
      if constexpr (K::kBlockwise) {
        measure_element(span, values, i, plan, terms);
      } else {
        measure_element(span, span.moments, i, plan, terms);
      }
      FO_UNROLL
      for (int k = 0; k < Sums; ++k) visitor(i, k, terms[k]);
    }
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
