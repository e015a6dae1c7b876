// Norms and casts around Muon's iteration, with a block for each part of each matrix.
#include "launch.cuh"
#include "pack.cuh"

namespace fused_optim::cuda {
namespace {

constexpr int kThreads = kMostMatrixParts, kPack = 8;

// It fits the smallest size of arguments.
struct SomeMatrices {
  static constexpr int kMost = 492;
  MatrixBatch all;
  int64_t first;
  bool aligned;
  int64_t offsets[kMost];
};

// This block's elements.
struct Part {
  int64_t matrix, begin, end;
  uint16_t* direction;
  double* sums;

  __device__ explicit Part(const SomeMatrices& some) {
    const int parts = some.all.parts(), index = blockIdx.x / parts;
    matrix = some.first + index;
    begin = blockIdx.x % parts * some.all.part_size();
    end = smaller(begin + some.all.part_size(), some.all.size);
    direction = some.all.directions + some.offsets[index];
    sums = some.all.sums + matrix * kMostMatrixParts;
  }

  // Calls `visitor` with an access to each of this thread's packs.
  template <class Visitor>
  __device__ __forceinline__ void visit_packs(bool aligned, Visitor visitor) const {
    if (aligned) {
#pragma unroll 4
      for (int64_t i = begin + threadIdx.x * kPack; i < end; i += kThreads * kPack) {
        visitor(Whole<kPack>{i});
      }
    } else {
      for (int64_t i = begin + threadIdx.x; i < end; i += kThreads * kPack) {
        visitor(Interleaved<kPack, kThreads>{i, int(smaller<int64_t>(end - i, kThreads * kPack))});
      }
    }
  }
};

__global__ void __launch_bounds__(kThreads) sum_squares(const __grid_constant__ SomeMatrices some) {
  const Part part(some);
  double sum = 0;
  part.visit_packs(some.aligned, [&](auto access) {
    const auto pack = access.load(part.direction);
    FO_UNROLL
    for (int i = 0; i < kPack; ++i) sum += square_of_bfloat16(pack.at[i]);
  });
  sum = sum_over_block<kThreads>(sum);
  if (threadIdx.x == 0) part.sums[blockIdx.x % some.all.parts()] = sum;
}

// The factor of each of a pack's elements.
template <class Access>
__device__ __forceinline__ Pack<float, kPack> factors_of(const LineFactors& factors, int64_t matrix,
                                                         Access access) {
  int64_t row = uint64_t(access.first) / uint64_t(factors.width);
  int64_t column = access.first - row * factors.width;
  Pack<float, kPack> pack;
  FO_UNROLL
  for (int i = 0; i < kPack; ++i) {
    pack.at[i] = access.has(i) ? factors.at(matrix, row, column) : 0;
    if ((column += Access::kStride) < factors.width) continue;
    const int64_t rows = Access::kStride == 1 ? 1 : column / factors.width;
    row += rows;
    column -= rows * factors.width;
  }
  return pack;
}

template <bool GoesIn, bool HasFactors = false>
__global__ void __launch_bounds__(kThreads) rescale(const __grid_constant__ SomeMatrices some) {
  using From = std::conditional_t<GoesIn, BFloat16, Float16>;
  using To = std::conditional_t<GoesIn, Float16, BFloat16>;
  const Part part(some);
  const MatrixScaling& scaling = some.all.scaling;
  const bool has_a_sum = int(threadIdx.x) < some.all.parts();
  const double norm = sqrt(sum_over_block<kThreads>(has_a_sum ? part.sums[threadIdx.x] : 0));
  const float root = GoesIn ? scaling.root_going_in(norm) : scaling.root_coming_out(norm);

  uint16_t* slot = static_cast<uint16_t*>(some.all.batch) + part.matrix * some.all.size;
  const uint16_t* __restrict__ from = GoesIn ? part.direction : slot;
  uint16_t* __restrict__ to = GoesIn ? slot : part.direction;
  part.visit_packs(some.aligned, [&](auto access) {
    auto pack = access.load(from);
    Pack<float, kPack> factors;
    if constexpr (HasFactors) factors = factors_of(some.all.factors, part.matrix, access);
    FO_UNROLL
    for (int i = 0; i < kPack; ++i) {
      pack.at[i] = rescaled<From, To>(pack.at[i], root, HasFactors ? factors.at[i] : 1);
    }
    access.store(to, pack);
  });
}

}  // namespace

Error move_matrices(const MatrixBatch& matrices, const MatrixOffsets& offsets, bool goes_in,
                    void* stream) {
  if (!matrices.is_half) return "a GPU iterates in float16";
  SomeMatrices some{matrices, 0, false, {}};
  for (; some.first < int64_t(offsets.size()); some.first += some.kMost) {
    const int count = int(smaller<int64_t>(offsets.size() - some.first, some.kMost));
    uintptr_t bytes =
        uintptr_t(matrices.directions) | uintptr_t(matrices.batch) | 2 * matrices.size;
    for (int i = 0; i < count; ++i) bytes |= 2 * (some.offsets[i] = offsets[some.first + i]);
    some.aligned = bytes % (2 * kPack) == 0;

    const auto run = [&](auto kernel) {
      return launch(kernel, count * matrices.parts(), kThreads, stream, some);
    };
    cudaError_t error = goes_in ? run(sum_squares) : cudaSuccess;
    const auto coming_out = matrices.factors.values ? rescale<false, true> : rescale<false>;
    if (error == cudaSuccess) error = run(goes_in ? rescale<true> : coming_out);
    if (error != cudaSuccess) return describe(error);
  }
  return {};
}

}  // namespace fused_optim::cuda
