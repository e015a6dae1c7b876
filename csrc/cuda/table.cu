// Packs jobs into kernel arguments, and unpacks them into a table on the GPU.
#include "core/rules.h"
#include "table.cuh"

namespace fused_optim::cuda {
namespace {

constexpr int kJobWords = sizeof(Job) / sizeof(uint64_t);
constexpr int kSettingsWords = sizeof(Settings) / sizeof(uint64_t);
static_assert(kJobWords <= kWarp, "a lane unpacks a word");

// A word that is the same in all jobs is sent once, so a plain AdamW job takes at most 64 bytes.
struct UploadHeader {
  uint64_t common[kJobWords];
  uint32_t varying;  // a bit per word
  int first_task;
  int jobs;
  Table table;
  Controls controls;
};

template <size_t Bytes>
struct Upload {
  static constexpr size_t kWords = (Bytes - sizeof(UploadHeader)) / sizeof(uint64_t);
  UploadHeader header;
  uint64_t words[kWords];  // the varying words of each job, and then the settings that they use
};

// A warp for each job, because lanes that read different arguments take turns.
template <class Plan, size_t Bytes>
__global__ void __launch_bounds__(kWarp) plan_step(const __grid_constant__ Upload<Bytes> upload) {
  const UploadHeader& header = upload.header;
  const int lane = threadIdx.x, job_words = __popc(header.varying);
  const int position = header.first_task + blockIdx.x;
  Task& task = header.table.tasks[position];

  __shared__ Job job;
  if (lane < kJobWords) {
    const int rank = __popc(header.varying & ((1u << lane) - 1));
    const uint64_t word = header.varying >> lane & 1 ? upload.words[blockIdx.x * job_words + rank]
                                                     : header.common[lane];
    memcpy(reinterpret_cast<uint64_t*>(&job) + lane, &word, sizeof(word));
    memcpy(reinterpret_cast<uint64_t*>(&task.job) + lane, &word, sizeof(word));
  }
  __syncthreads();
  if (lane != 0) return;

  header.table.index->first_tile[position] = job.first_tile;
  if (position % kWarp == 0) header.table.index->every_32nd[position / kWarp] = job.first_tile;
  const auto* settings = reinterpret_cast<const Settings*>(upload.words + header.jobs * job_words);
  Plan plan{};
  make_plan(job, settings[job.settings], header.controls, plan);
  *reinterpret_cast<Plan*>(task.plan_bytes) = plan;
}

uint64_t word_of(const Job& job, int index) {
  uint64_t word;
  memcpy(&word, reinterpret_cast<const char*>(&job) + index * sizeof(word), sizeof(word));
  return word;
}

template <class Plan>
cudaError_t upload_jobs(const Table& table, const Job* jobs, const std::vector<Settings>& settings,
                        const Controls& controls, void* stream) {
  UploadHeader header{};
  header.table = table;
  header.controls = controls;
  memcpy(header.common, jobs, sizeof(Job));
  uint64_t differences[kJobWords] = {};
  for (int i = 1; i < table.count; ++i) {
    for (int w = 0; w < kJobWords; ++w) differences[w] |= word_of(jobs[i], w) ^ header.common[w];
  }
  // Settings are numbered anew in each upload.
  differences[offsetof(Job, settings) / sizeof(uint64_t)] = 1;
  int varying[kJobWords], job_words = 0;
  for (int w = 0; w < kJobWords; ++w) {
    if (differences[w] == 0) continue;
    header.varying |= 1u << w;
    varying[job_words++] = w;
  }

  for (; header.first_task < table.count; header.first_task += header.jobs) {
    Upload<kArgumentBytes> upload;
    std::vector<Settings> used;
    std::vector<int> renumbered(settings.size(), -1);
    size_t filled = 0;
    for (header.jobs = 0; header.first_task + header.jobs < table.count; ++header.jobs) {
      Job job = jobs[header.first_task + header.jobs];
      int& number = renumbered[job.settings];
      if (filled + job_words + (used.size() + (number < 0)) * kSettingsWords > upload.kWords) break;
      if (number < 0) {
        number = int(used.size());
        used.push_back(settings[job.settings]);
      }
      job.settings = uint16_t(number);
      for (int w = 0; w < job_words; ++w) upload.words[filled++] = word_of(job, varying[w]);
    }
    upload.header = header;
    memcpy(upload.words + filled, used.data(), used.size() * sizeof(Settings));
    filled += used.size() * kSettingsWords;

    const size_t bytes = sizeof(header) + filled * sizeof(uint64_t);
    const cudaError_t error = visit_argument_size(bytes, [&](auto size) {
      // A smaller upload is a prefix of the largest.
      return launch(plan_step<Plan, size()>, header.jobs, kWarp, stream,
                    reinterpret_cast<const Upload<size()>&>(upload));
    });
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

}  // namespace

cudaError_t fill_table(const Table& table, const Batch& batch, const Job* jobs,
                       const std::vector<Settings>& settings, const Controls& controls,
                       void* stream) {
  cudaError_t error = cudaSuccess;
  visit_rule(batch.rule, [&](auto rule) {
    using Rule = decltype(rule);
    error = batch.format.weight == StorageId::kFloat64
                ? upload_jobs<PlanFor<Rule, double>>(table, jobs, settings, controls, stream)
                : upload_jobs<PlanFor<Rule, float>>(table, jobs, settings, controls, stream);
  });
  return error;
}

}  // namespace fused_optim::cuda
