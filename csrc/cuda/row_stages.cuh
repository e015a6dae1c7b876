// The Measure stage of the row traversal.
#pragma once

#include "core/row_stages.h"
#include "rows.cuh"

namespace fused_optim::cuda {

// The tile in which a row starts advances it.
template <class Plan>
__global__ void __launch_bounds__(kRowThreads) measure_rows(const Table table) {
  const Task& task = table.find(blockIdx.x);
  const Job& job = task.job;
  const auto plan = task.plan.as<Plan>();
  if (plan.skipped) return;
  const RowTile tile(job);
  const RowSelection selection = RowSelection::of(job);
  // Threads share a row if they must sum a wide one.
  const int lanes = job.width < 16 ? 1 : job.width < 128 ? 8 : kWarp;
  const int member = threadIdx.x % lanes;
  const uint32_t team = (kAllLanes >> (kWarp - lanes)) << (threadIdx.x % kWarp - member);
  for (int own = threadIdx.x / lanes + !tile.starts_a_row; own < tile.rows();
       own += kRowThreads / lanes) {
    const int64_t candidate = tile.first_candidate + own;
    if (!selection.is_visible(candidate)) continue;
    const int64_t row = selection.row(candidate);
    double sum = measure_row(job, plan, candidate, row, member, lanes);
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(team, sum, distance);
    }
    if (member == 0) advance_row(job, plan, row, sum);
  }
}

}  // namespace fused_optim::cuda
