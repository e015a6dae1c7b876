// Packs jobs into kernel arguments, and unpacks them into a table on the GPU.
#include "table.cuh"

namespace fused_optim::cuda {
namespace {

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
    reinterpret_cast<uint32_t*>(task.plan_bytes)[word] = 0;
  }
  __syncthreads();
  if (lane != 0) return;

  header.table.index->first_tile[position] = order.job.first_tile;
  if (position % kWarp == 0)
    header.table.index->every_32nd[position / kWarp] = order.job.first_tile;
  *reinterpret_cast<Plan*>(task.plan_bytes) =
      Plan::make(order.job, order.settings, header.controls);
}

uint32_t word_of(const void* object, int index) {
  uint32_t word;
  memcpy(&word, static_cast<const char*>(object) + index * sizeof(word), sizeof(word));
  return word;
}

using LaunchPlans = cudaError_t (*)(const Upload<kArgumentBytes>&, size_t bytes, int jobs,
                                    void* stream);

template <class Plan>
cudaError_t launch_plans(const Upload<kArgumentBytes>& upload, size_t bytes, int jobs,
                         void* stream) {
  return visit_argument_size(bytes, [&](auto size) {
    // A smaller upload is a prefix of the largest.
    return launch(plan_step<Plan, size()>, jobs, kWarp, stream,
                  reinterpret_cast<const Upload<size()>&>(upload));
  });
}

// Fills in what the orders have in common, and lists the words that vary.
void find_varying_words(const Job* jobs, const Settings* const* settings, int count,
                        UploadHeader& header, int* varying) {
  memcpy(header.common, jobs, sizeof(Job));
  memcpy(header.common + kJobWords, settings[0], sizeof(Settings));
  uint32_t differences[kOrderWords] = {};
  for (int i = 1; i < count; ++i) {
    for (int w = 0; w < kJobWords; ++w) differences[w] |= word_of(jobs + i, w) ^ header.common[w];
    if (settings[i] == settings[i - 1]) continue;
    for (int w = kJobWords; w < kOrderWords; ++w) {
      differences[w] |= word_of(settings[i], w - kJobWords) ^ header.common[w];
    }
  }
  for (int w = 0; w < kOrderWords; ++w) {
    if (differences[w] == 0) continue;
    header.varying[w / kWarp] |= 1u << w % kWarp;
    varying[header.varying_count++] = w;
  }
}

}  // namespace

cudaError_t fill_table(const Table& table, const Batch& batch, size_t first,
                       const Controls& controls, void* stream) {
  LaunchPlans launch_for_rule = nullptr;
  Rules::visit_kernel(batch.kernel, [&](auto kernel) {
    launch_for_rule = launch_plans<PlanFor<decltype(kernel)>>;
  });
  const Job* jobs = &batch.jobs[first];
  const Settings* const* settings = &batch.settings[first];

  Upload<kArgumentBytes> upload;
  UploadHeader& header = upload.header = {};
  header.table = table;
  header.controls = controls;
  int varying[kOrderWords];
  find_varying_words(jobs, settings, table.count, header, varying);
  const int words = header.varying_count, capacity = upload.kWords / larger(words, 1);

  for (; header.first_task < table.count; header.first_task += capacity) {
    const int count = smaller(capacity, table.count - header.first_task);
    uint32_t* next = upload.words;
    for (int i = header.first_task; i < header.first_task + count; ++i) {
      for (int n = 0; n < words; ++n) {
        const int w = varying[n];
        *next++ = w < kJobWords ? word_of(jobs + i, w) : word_of(settings[i], w - kJobWords);
      }
    }
    const size_t bytes = sizeof(header) + count * words * sizeof(uint32_t);
    const cudaError_t error = launch_for_rule(upload, bytes, count, stream);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

}  // namespace fused_optim::cuda
