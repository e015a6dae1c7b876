// The CPU's traversals. A source file defines FO_TARGET as its instruction set's function
// attribute, includes this, and exports kKernels.
#pragma once

#include "core/row_tiles.h"
#include "core/rules.h"
#include "kernels.h"
#include "span.h"

namespace fused_optim::cpu {
namespace {

template <class Rule, class Format>
FO_TARGET void dense_tile(const Job& shared_job, const void* shared_plan, int64_t tile) {
  // Copies, which the compiler knows that no store can change.
  const Job job = shared_job;
  const auto plan = *static_cast<const PlanFor<Rule, typename Format::Real>*>(shared_plan);
  constexpr int64_t kAhead = 4 * kBlockSize;
  const int64_t end = smaller((tile + 1) * kTileElements, job.size);
  for (int64_t first = tile * kTileElements; first < end; first += kBlockSize) {
    prefetch_span<Rule, Format>(job, first + kAhead, first + kAhead, kBlockSize);
    update_span<Rule, Format>(job, plan, first, first,
                              int(smaller<int64_t>(kBlockSize, end - first)));
  }
}

template <class Format>
FO_TARGET void rows_tile(const Job& shared_job, const void* shared_plan, int64_t index) {
  using Rule = SelectiveRule;
  const Job job = shared_job;
  const auto tensor_plan = *static_cast<const PlanFor<Rule, typename Format::Real>*>(shared_plan);
  const RowTile tile = row_tile(job, uint32_t(index));
  const RowSelection selection(job);
  const float* row_steps = job.array<float>(kRowStep);

  // Listing the rows first takes no unpredictable branch, and tells what to prefetch.
  uint16_t visible[kMaxTileRows];
  int count = 0;
  for (int row = 0; row < tile.rows; ++row) {
    visible[count] = uint16_t(row);
    count += selection.is_visible(tile.first_candidate + row);
  }

  constexpr int kRowsAhead = 8;
  const bool merges_rows = !row_steps && !selection.row_indices;
  auto plan = tensor_plan;
  for (int listed = 0, run; listed < count; listed += run) {
    if (listed + kRowsAhead < count) {
      const int64_t ahead = tile.first_candidate + visible[listed + kRowsAhead];
      prefetch_span<Rule, Format>(job, selection.row(ahead) * job.width, ahead * job.width,
                                  smaller(tile.columns, kBlockSize));
    }
    run = 1;
    while (merges_rows && listed + run < count && visible[listed + run] == visible[listed] + run) {
      ++run;
    }
    const int64_t candidate = tile.first_candidate + visible[listed];
    const int64_t row = selection.row(candidate);
    if (row_steps) plan.coefficients = tensor_plan.coefficients.at_row_step(row_steps[row]);
    const int elements = run * tile.columns;
    for (int done = 0; done < elements; done += kBlockSize) {
      const int64_t column = tile.first_column + done;
      update_span<Rule, Format>(job, plan, row * job.width + column, candidate * job.width + column,
                                smaller(kBlockSize, elements - done));
    }
  }
}

// The order of the additions is written out, so every instruction set gives the same bits.
template <class Storage>
FO_TARGET double sum_tile(const NormInput& input, int64_t tile) {
  using Real = decltype(Storage::load({}));
  constexpr int kLanes = 64, kRun = 16 * kLanes;
  const auto* data = static_cast<const typename Storage::Bits*>(input.data) + tile * kTileElements;
  const int count = int(smaller(kTileElements, input.size - tile * kTileElements));
  double totals[kLanes] = {};
  for (int run = 0; run < count; run += kRun) {
    Real sums[kLanes] = {};
    for (int first = run; first < smaller(run + kRun, count); first += kLanes) {
      prefetch(data, first + kRun, kLanes);
      const int lanes = smaller(kLanes, count - first);
      FO_INDEPENDENT
      for (int lane = 0; lane < lanes; ++lane) {
        const Real value = Storage::load(data[first + lane]);
        sums[lane] += value * value;
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) totals[lane] += sums[lane];
  }
  double total = 0;
  for (double lane_total : totals) total += lane_total;
  return total;
}

double sum_of_squares(const NormInput& input, int64_t tile) {
  if (input.storage == StorageId::kFloat64) return sum_tile<Float64>(input, tile);
  if (input.storage == StorageId::kFloat32) return sum_tile<Float32>(input, tile);
  if (input.storage == StorageId::kFloat16) return sum_tile<Float16>(input, tile);
  return sum_tile<BFloat16>(input, tile);
}

TileKernel find(const Batch& batch) {
  TileKernel kernel = nullptr;
  if (batch.by_rows) {
    RowFormats::visit(batch.format, [&](auto format) { kernel = rows_tile<decltype(format)>; });
  } else {
    visit_rule(batch.rule, [&](auto rule) {
      DenseFormats::visit(batch.format, [&](auto format) {
        kernel = dense_tile<decltype(rule), decltype(format)>;
      });
    });
  }
  return kernel;
}

constexpr Kernels kKernels{find, sum_of_squares};

}  // namespace
}  // namespace fused_optim::cpu
