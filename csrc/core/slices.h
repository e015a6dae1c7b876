// Parts of a dense job, which give the bits that the whole would.
#pragma once

#include "job.h"

namespace fused_optim {

// What so many elements take in each array of a job.
inline std::array<int64_t, kArrayCount> array_bytes(const Job& job, KernelId kernel,
                                                    int64_t count) {
  std::array<int64_t, kArrayCount> bytes{};
  Rules::visit_kernel(kernel, [&](auto built) {
    using K = decltype(built);
    bytes[kWeight] = count * sizeof(typename K::Weight::Bits);
    bytes[kGrad] = count * (job.narrow_grad ? sizeof(uint16_t) : sizeof(typename K::Real));
    bytes[kResidual] = count * sizeof(uint16_t);
    bytes[kAverage] = count * sizeof(float);
    for (int k = 0; k < K::kMoments; ++k) {
      bytes[kMoment + k] = count * sizeof(typename K::State::Bits);
      bytes[kScale + k] = ceil_div<int64_t>(count, kBlockSize) * sizeof(float);
    }
  });
  for (int array = 0; array < kArrayCount; ++array) bytes[array] *= job.arrays[array] != nullptr;
  return bytes;
}

// For a job that runs in a later launch than the one that advances its counter.
inline void only_read_counter(Job& job) {
  if (std::exchange(job.counts_steps, false)) job.step_source = Source::kFloatPointer;
}

// `first` is a multiple of kBlockSize. The slice that starts at 0 must be launched first.
inline Job slice_of(Job job, KernelId kernel, int64_t first, int64_t count) {
  job.size = count;
  if (first == 0) return job;
  const auto skipped = array_bytes(job, kernel, first);
  for (int array = 0; array < kArrayCount; ++array) {
    job.arrays[array] = job.array<char>(array) + skipped[array];
  }
  job.first_element += uint32_t(first);
  only_read_counter(job);
  return job;
}

}  // namespace fused_optim
