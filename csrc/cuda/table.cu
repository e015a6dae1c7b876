// Packs jobs into kernel arguments.
#include "plans.cuh"

namespace fused_optim::cuda {
namespace {

uint32_t word_of(const void* object, int index) {
  uint32_t word;
  memcpy(&word, static_cast<const char*>(object) + index * sizeof(word), sizeof(word));
  return word;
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
                       const Controls& controls, LaunchPlans launch_for_rule, void* stream) {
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
