// Parts of a dense job, which give the bits that the whole would.
#pragma once

#include "job.h"

namespace fused_optim {

// What so many elements take in each array of a job that has a value for each element or block.
inline std::array<int64_t, kArrayCount> array_bytes(const Job& job, int64_t count) {
  std::array<int64_t, kArrayCount> bytes{};
  for (int array = 0; array < kArrayCount; ++array) {
    if (job.arrays[array]) bytes[array] = count * job.element_bytes(array);
  }
  for (int array = kScale; array < kScale + kMostMoments; ++array) {
    if (job.arrays[array]) bytes[array] = ceil_div<int64_t>(count, kBlockSize) * sizeof(float);
  }
  return bytes;
}

// `first` is a multiple of kBlockSize. The slice that reaches the end must be launched last.
inline Job slice_of(Job job, int64_t first, int64_t count) {
  job.ends_step &= first + count == job.size;
  job.size = count;
  if (first == 0) return job;
  const auto skipped = array_bytes(job, first);
  for (int array = 0; array < kArrayCount; ++array) {
    job.arrays[array] = job.array<char>(array) + skipped[array];
  }
  job.first_element += first;
  return job;
}

}  // namespace fused_optim
