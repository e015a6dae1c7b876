// The table of tasks that an update kernel works from.
//
// Jobs travel to the GPU as kernel arguments. That needs no pinned memory, can be captured in a
// graph, and cannot go stale. A small kernel unpacks them into the workspace, advances the step
// counters and works out each tensor's coefficients, so the update has nothing to do but stream.
#pragma once

#include "core/plan.h"
#include "launch.cuh"

namespace fused_optim::cuda {

// A warp finds a task in two looks, 32 entries at a time.
constexpr int kMaxTasks = kWarp * kWarp;

struct alignas(16) Task {
  Job job;
  AnyPlan plan;
};

struct TaskIndex {
  uint32_t first_tile[kMaxTasks];
  uint32_t every_32nd[kWarp];
};

struct Table {
  TaskIndex* index;
  Task* tasks;
  double* partial_sums;  // of each block of a Measure stage
  int count;

  // The last task that starts at or before `tile`. The whole warp must call it.
  __device__ const Task& find(uint32_t tile) const {
    const int lane = threadIdx.x % kWarp;
    int base = 0;
    if (count > kWarp) {
      const bool before = lane * kWarp < count && __ldg(&index->every_32nd[lane]) <= tile;
      base = (__popc(__ballot_sync(kAllLanes, before)) - 1) * kWarp;
    }
    const bool before = base + lane < count && __ldg(&index->first_tile[base + lane]) <= tile;
    return tasks[base + __popc(__ballot_sync(kAllLanes, before)) - 1];
  }

  // Asks for the next few tasks, a sector for each lane.
  __device__ void prefetch_after(const Task& task) const {
    const char* sector =
        reinterpret_cast<const char*>(&task + 1) + threadIdx.x % kWarp * kSectorBytes;
    if (sector < reinterpret_cast<const char*>(tasks + count)) prefetch_sector(sector);
  }
};

template <size_t Bytes>
struct Upload;
using LaunchPlans = cudaError_t (*)(const Upload<kArgumentBytes>&, size_t bytes, int jobs,
                                    void* stream);

// Fills the table with the batch's jobs from `first` on.
cudaError_t fill_table(const Table& table, const Batch& batch, size_t first,
                       const Controls& controls, LaunchPlans launch_plans, void* stream);

// What a rule's slot gives for a kernel: how to make its plans, how many blocks a job takes, and
// how to run those of a table.
struct Launches {
  LaunchPlans plans;
  int64_t (*count_blocks)(const Job& job);
  cudaError_t (*run)(const Batch& batch, const Table& table, uint32_t blocks, void* stream);
};

inline Launches (*launch_finders[kRuleSlots])(KernelId);

// For each block of a Measure stage.
constexpr int kMeasuredElements = 8192;

}  // namespace fused_optim::cuda
