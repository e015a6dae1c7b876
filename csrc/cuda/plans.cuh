// Unpacks jobs from kernel arguments into the table, and makes their plans.
#pragma once

#include "table.cuh"

namespace fused_optim::cuda {

// All that is needed to plan a parameter's step.
struct Order {
  Job job;
  Settings settings;
};

constexpr int kJobWords = sizeof(Job) / sizeof(uint32_t);
constexpr int kOrderWords = sizeof(Order) / sizeof(uint32_t);
constexpr int kWordsPerLane = ceil_div(kOrderWords, kWarp);
static_assert(sizeof(Order) == sizeof(Job) + sizeof(Settings));

// A word that is the same in all orders is sent once, so a plain AdamW job takes about 48 bytes.
struct UploadHeader {
  uint32_t common[kOrderWords];
  uint32_t varying[kWordsPerLane];  // a bit for each word
  int varying_count;
  int first_task;
  Table table;
  Controls controls;
};

template <size_t Bytes>
struct Upload {
  static constexpr size_t kWords = (Bytes - sizeof(UploadHeader)) / sizeof(uint64_t) * 2;
  UploadHeader header;
  uint32_t words[kWords];  // the varying words of each order
};

// A warp for each job, because lanes that read different arguments take turns.
template <class Plan, size_t Bytes>
__global__ void __launch_bounds__(kWarp) plan_step(const __grid_constant__ Upload<Bytes> upload) {
  const UploadHeader& header = upload.header;
  const int lane = threadIdx.x, position = header.first_task + blockIdx.x;
  Task& task = header.table.tasks[position];

  __shared__ Order order;
  int next = blockIdx.x * header.varying_count;
  FO_UNROLL
  for (int round = 0; round < kWordsPerLane; ++round) {
    const uint32_t varying = header.varying[round];
    const int index = round * kWarp + lane, rank = __popc(varying & ((1u << lane) - 1));
    if (index < kOrderWords) {
      const uint32_t word = varying >> lane & 1 ? upload.words[next + rank] : header.common[index];
      reinterpret_cast<uint32_t*>(&order)[index] = word;
      if (index < kJobWords) reinterpret_cast<uint32_t*>(&task.job)[index] = word;
    }
    next += __popc(varying);
  }
  // Blocks read a plan in whole words, so its padding must be written too.
  for (int word = lane; word < sizeof(Plan) / sizeof(uint32_t); word += kWarp) {
    reinterpret_cast<uint32_t*>(task.plan.bytes)[word] = 0;
  }
  __syncthreads();
  if (lane != 0) return;

  header.table.index->first_tile[position] = order.job.first_tile;
  if (position % kWarp == 0)
    header.table.index->every_32nd[position / kWarp] = order.job.first_tile;
  static_assert(sizeof(Plan) <= sizeof(AnyPlan));
  *reinterpret_cast<Plan*>(task.plan.bytes) =
      Plan::make(order.job, order.settings, header.controls);
}

template <class Plan>
cudaError_t launch_plans(const Upload<kArgumentBytes>& upload, size_t bytes, int jobs,
                         void* stream) {
  if constexpr (std::is_same_v<typename Plan::Real, double>) {  // too seldom for several kernels
    return launch(plan_step<Plan, kArgumentBytes>, jobs, kWarp, stream, upload);
  } else {
    return visit_argument_size(bytes, [&](auto size) {
      // A smaller upload is a prefix of the largest.
      return launch(plan_step<Plan, size()>, jobs, kWarp, stream,
                    reinterpret_cast<const Upload<size()>&>(upload));
    });
  }
}

}  // namespace fused_optim::cuda
