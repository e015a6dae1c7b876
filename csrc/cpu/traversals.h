// The CPU's traversals. A source file defines FO_TARGET as its instruction set's function
// attribute, and FO_PREFETCHES_DENSE. It includes this, and exports kKernels.
#pragma once

#include "kernels.h"
#include "pairs.h"
#include "rows.h"
#include "span.h"

namespace fused_optim::cpu {
namespace {

template <class K>
FO_INLINE void step_elements(const Job& job, const PlanFor<K>& plan, int64_t first, int64_t end) {
  constexpr int64_t kAhead = 4 * kBlockSize;
  // The usual case has a loop of its own: no test for skipping, and a length that is known.
  if (!plan.rule.skips(0)) {
    for (; end - first >= kBlockSize; first += kBlockSize) {
      if (FO_PREFETCHES_DENSE) prefetch_span<K>(job, SpanStart::dense(first + kAhead), kBlockSize);
      if constexpr (kIsAll16Bit<K>) {
        if (job.narrow_grad && !plan.writes_grad) {
          update_pairs<K>(job, plan, first);
          continue;
        }
      }
      update_span<K, false>(job, plan, SpanStart::dense(first), kBlockSize);
    }
  }
  for (; first < end; first += kBlockSize) {
    update_span<K, true>(job, plan, SpanStart::dense(first),
                         smaller<int64_t>(kBlockSize, end - first));
  }
}

template <class K>
FO_TARGET void dense_tile(const Job& shared_job, const void* shared_plan, int64_t tile) {
  // Copies, which the compiler knows that no store can change.
  const Job job = shared_job;
  const auto plan = *static_cast<const PlanFor<K>*>(shared_plan);
  const int64_t first = tile * kTileElements, end = smaller(first + kTileElements, job.size);
  if (!plan.skipped) step_elements<K>(job, plan, first, end);
  // The tile's weights are still in the cache.
  if (plan.averages) {
    update_average(weights_from<K>(job, SpanStart::dense(first)), end - first, plan.average_rate,
                   job.array<float>(kAverage) + first);
  }
}

// Fills `run` with the elements from `first` on, where hidden ones are zero. False if all are.
template <class Bits>
FO_INLINE bool gather_visible(const MaskedNormInput& input, int64_t first, LoopIndex count,
                              Bits* run) {
  bool is_any_visible = false;
  int64_t row = first / input.width;
  for (int64_t start = row * input.width - first; start < count; start += input.width, ++row) {
    if (!input.mask[row]) continue;
    if (!std::exchange(is_any_visible, true)) std::fill_n(run, count, Bits(0));
    const Bits* from = static_cast<const Bits*>(input.data) + input.strides.at(row, 0);
    for (int64_t i = larger<int64_t>(start, 0); i < smaller<int64_t>(start + input.width, count);
         ++i) {
      run[i] = from[(i - start) * input.strides.column];
    }
  }
  return is_any_visible;
}

// The order of the additions is written out, so every instruction set gives the same bits.
template <class Storage, class Real>
FO_TARGET double sum_tile(const MaskedNormInput& input, int64_t tile) {
  constexpr LoopIndex kLanes = 64, kRun = 16 * kLanes;
  using Bits = typename Storage::Bits;
  const LoopIndex count = smaller(kTileElements, input.size - tile * kTileElements);
  double totals[kLanes] = {};
  for (LoopIndex run = 0; run < count; run += kRun) {
    const int64_t start = tile * kTileElements + run;
    const LoopIndex length = smaller(kRun, count - run);
    Bits visible[kRun];
    if (input.mask && !gather_visible(input, start, length, visible)) continue;
    const Bits* data = input.mask ? visible : static_cast<const Bits*>(input.data) + start;
    Real sums[kLanes] = {};
    for (LoopIndex first = 0; first < length; first += kLanes) {
      prefetch<kFirstLevel>(data, first + kRun, kLanes);
      const LoopIndex lanes = smaller(kLanes, length - first);
      FO_INDEPENDENT
      for (LoopIndex lane = 0; lane < lanes; ++lane) {
        const Real value = Storage::load(data[first + lane]);
        sums[lane] += value * value;
      }
    }
    for (LoopIndex lane = 0; lane < kLanes; ++lane) totals[lane] += sums[lane];
  }
  double total = 0;
  for (double lane_total : totals) total += lane_total;
  return total;
}

// Squares can overflow float32 where their root does not. Such a tile is summed again in double.
template <class Storage>
double sum_without_overflow(const MaskedNormInput& input, int64_t tile) {
  const double sum = sum_tile<Storage, float>(input, tile);
  return sum == INFINITY ? sum_tile<Storage, double>(input, tile) : sum;
}

double sum_of_squares(const MaskedNormInput& input, int64_t tile) {
  if (input.storage == StorageId::kFloat64) return sum_tile<Float64, double>(input, tile);
  if (input.storage == StorageId::kFloat32) return sum_without_overflow<Float32>(input, tile);
  if (input.storage == StorageId::kFloat16) return sum_tile<Float16, float>(input, tile);
  return sum_without_overflow<BFloat16>(input, tile);
}

TileKernel find(KernelId id) {
  TileKernel found = nullptr;
  Rules::visit_kernel(id, [&](auto kernel) {
    using K = decltype(kernel);
    if constexpr (K::Rule::kByRows) {
      found = rows_tile<K>;
    } else {
      found = dense_tile<K>;
    }
  });
  return found;
}

constexpr Kernels kKernels{find, sum_of_squares};

}  // namespace
}  // namespace fused_optim::cpu
