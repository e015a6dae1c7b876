// The CPU's traversals. A source file defines FO_TARGET as its instruction set's function
// attribute, includes this, and exports kKernels.
#pragma once

#include "kernels.h"
#include "pairs.h"
#include "span.h"

namespace fused_optim::cpu {
namespace {

template <class K>
FO_INLINE void step_elements(const Job& job, const PlanFor<K>& plan, int64_t first, int64_t end) {
  constexpr int64_t kAhead = 4 * kBlockSize;
  // The usual case has a loop of its own: no test for skipping, and a length that is known.
  if (!plan.rule.skips(0)) {
    for (; end - first >= kBlockSize; first += kBlockSize) {
      prefetch_span<K>(job, first + kAhead, first + kAhead, kBlockSize);
      if constexpr (kIsAll16Bit<K>) {
        if (job.narrow_grad && !plan.writes_grad) {
          update_pairs<K>(job, plan, first);
          continue;
        }
      }
      update_span<K, false>(job, plan, first, first, kBlockSize);
    }
  }
  for (; first < end; first += kBlockSize) {
    update_span<K, true>(job, plan, first, first, smaller<int64_t>(kBlockSize, end - first));
  }
}

template <class K>
FO_TARGET void dense_tile(const Job& shared_job, const void* shared_plan, int64_t tile) {
  // Copies, which the compiler knows that no store can change.
  const Job job = shared_job;
  const auto plan = *static_cast<const PlanFor<K>*>(shared_plan);
  const int64_t first = tile * kTileElements, end = smaller(first + kTileElements, job.size);
  step_elements<K>(job, plan, first, end);
  // The tile's weights are still in the cache.
  if (plan.averages) {
    update_average(weights_from<K>(job, first), end - first, plan.average_rate,
                   job.array<float>(kAverage) + first);
  }
}

// A bit for each of eight bytes, set where that is not zero.
FO_INLINE uint64_t nonzero_bytes(const uint8_t* bytes) {
  constexpr uint64_t kLow7 = 0x7f7f7f7f7f7f7f7full;
  const uint64_t word = *reinterpret_cast<const Unaligned<uint64_t>*>(bytes);
  return ((((word & kLow7) + kLow7) | word) & ~kLow7) * 0x0002040810204081ull >> 56;
}

FO_INLINE int list_visible_rows(const RowSelection& selection, const RowTile& tile,
                                uint16_t* visible) {
  int count = 0, row = 0;
  for (; !selection.row_indices && row + 64 <= tile.rows; row += 64) {
    uint64_t bits = 0;
    FO_UNROLL
    for (int i = 0; i < 64; i += 8)
      bits |= nonzero_bytes(selection.mask + tile.first_candidate + row + i) << i;
    for (; bits; bits &= bits - 1) visible[count++] = uint16_t(row + __builtin_ctzll(bits));
  }
  for (; row < tile.rows; ++row) {
    visible[count] = uint16_t(row);
    count += selection.is_visible(tile.first_candidate + row);
  }
  return count;
}

template <class K>
FO_TARGET void rows_tile(const Job& shared_job, const void* shared_plan, int64_t index) {
  const Job job = shared_job;
  const auto tensor_plan = *static_cast<const PlanFor<K>*>(shared_plan);
  const RowTile tile = RowTile::at(job, uint32_t(index));
  const RowSelection selection(job);
  const float* row_steps = job.array<float>(kRowStep);

  // Listing the rows first tells what to prefetch.
  uint16_t visible[kMaxTileRows];
  const int count = list_visible_rows(selection, tile, visible);

  const int rows_ahead = tile.columns < 16 ? 48 : 12;
  const bool merges_rows = !row_steps && !selection.row_indices;
  auto plan = tensor_plan;
  for (int listed = 0, prefetched = 0, run; listed < count; listed += run) {
    run = 1;
    while (merges_rows && listed + run < count && visible[listed + run] == visible[listed] + run) {
      ++run;
    }
    // The processor prefetches inside a long run by itself.
    prefetched = larger(prefetched, listed + run);
    for (; prefetched < smaller(listed + run + rows_ahead, count); ++prefetched) {
      const int64_t ahead = tile.first_candidate + visible[prefetched];
      const int64_t first = selection.row(ahead) * job.width, first_grad = ahead * job.width;
      const int last = smaller(tile.columns, kBlockSize) - 1;
      if (last >= 8) prefetch_span<K>(job, first, first_grad, last);
      prefetch_span<K>(job, first + last, first_grad + last, 1);
    }

    const int64_t candidate = tile.first_candidate + visible[listed];
    const int64_t row = selection.row(candidate);
    if (row_steps) plan.rule = tensor_plan.rule.at_row_step(row_steps[row]);
    const int64_t first = row * job.width + tile.first_column;
    const int64_t first_grad = candidate * job.width + tile.first_column;
    const int elements = run * tile.columns;
    if (elements < 8) {
      // Too few to pay for setting up a vector loop.
      for (int i = 0; i < elements; ++i) {
        update_span<K, false>(job, plan, first + i, first_grad + i, 1);
      }
      continue;
    }
    for (int done = 0; done < elements; done += kBlockSize) {
      const int length = smaller(kBlockSize, elements - done);
      update_span<K, false>(job, plan, first + done, first_grad + done, length);
    }
  }
}

// The order of the additions is written out, so every instruction set gives the same bits.
template <class Storage, class Real>
FO_TARGET double sum_tile(const NormInput& input, int64_t tile) {
  constexpr LoopIndex kLanes = 64, kRun = 16 * kLanes;
  const auto* data = static_cast<const typename Storage::Bits*>(input.data) + tile * kTileElements;
  const LoopIndex count = smaller(kTileElements, input.size - tile * kTileElements);
  double totals[kLanes] = {};
  for (LoopIndex run = 0; run < count; run += kRun) {
    Real sums[kLanes] = {};
    for (LoopIndex first = run; first < smaller(run + kRun, count); first += kLanes) {
      prefetch<kFirstLevel>(data, first + kRun, kLanes);
      const LoopIndex lanes = smaller(kLanes, count - first);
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
double sum_without_overflow(const NormInput& input, int64_t tile) {
  const double sum = sum_tile<Storage, float>(input, tile);
  return sum == INFINITY ? sum_tile<Storage, double>(input, tile) : sum;
}

double sum_of_squares(const NormInput& input, int64_t tile) {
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
