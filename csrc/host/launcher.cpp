#include "launcher.h"

#include <algorithm>

namespace fused_optim::host {
namespace {

int64_t bytes_of(const std::vector<ArrayCopy>& copies) {
  int64_t bytes = 0;
  for (const ArrayCopy& copy : copies) bytes += copy.bytes();
  return bytes;
}

}  // namespace

bool Launcher::has_batch_for(KernelId kernel) const {
  return std::any_of(batches_.begin(), batches_.end(),
                     [&](const Batch& batch) { return batch.kernel == kernel; });
}

void Launcher::add(KernelId kernel, const Job& job, const Settings* settings,
                   std::vector<ArrayCopy>& copies, size_t more) {
  some_travel_ |= job.travels;
  if (!copies.empty()) {
    const int64_t bytes = bytes_of(copies);
    buffer_bytes_ = std::max(buffer_bytes_, bytes);
    copied_.push_back({kernel, job, settings, std::move(copies), bytes});
    return;
  }
  auto batch = std::find_if(batches_.begin(), batches_.end(),
                            [&](const Batch& other) { return other.kernel == kernel; });
  if (batch == batches_.end()) {
    batch = batches_.insert(batch, {kernel, {}, {}});
    batch->jobs.reserve(more + 1);
    batch->settings.reserve(more + 1);
  }
  batch->jobs.push_back(job);
  batch->settings.push_back(settings);
}

void Launcher::reserve(const Job& job, const std::vector<ArrayCopy>& copies, bool is_measured) {
  some_travel_ |= job.travels;
  if (is_measured) measured_elements_ += job.size;
  ++reserved_jobs_;
  buffer_bytes_ = std::max(buffer_bytes_, bytes_of(copies));
}

void Launcher::allocate() {
  size_t most_jobs = std::max(copied_.size(), reserved_jobs_);
  for (const Batch& batch : batches_) most_jobs = std::max(most_jobs, batch.jobs.size());
  workspace_ = step_workspace(device, most_jobs, measured_elements_, some_travel_);
  if (buffer_bytes_ > 0) buffer_ = allocate_bytes(buffer_bytes_, device);
}

void Launcher::run() {
  for (Batch& batch : batches_) run_batch(device, batch, controls, workspace_);
  for (size_t first = 0, end = 0; first < copied_.size(); first = end) {
    for (int64_t used = 0; end < copied_.size(); ++end) {
      used += copied_[end].bytes;
      if (used > buffer_bytes_ || !(copied_[end].kernel == copied_[first].kernel)) break;
    }
    run_copied(first, end);
  }
  batches_.clear();
  copied_.clear();
}

void Launcher::run_copied(size_t first, size_t end) {
  Batch batch{copied_[first].kernel, {}, {}};
  char* free = static_cast<char*>(data_of(buffer_));
  for (size_t i = first; i < end; ++i) {
    for (const ArrayCopy& copy : copied_[i].copies) {
      copy.fill(copied_[i].job.arrays[copy.array] = free, device);
      free += copy.bytes();
    }
    batch.jobs.push_back(copied_[i].job);
    batch.settings.push_back(copied_[i].settings);
  }
  run_batch(device, batch, controls, workspace_);
  for (size_t i = first; i < end; ++i) {
    for (const ArrayCopy& copy : copied_[i].copies)
      copy.write_back(copied_[i].job.arrays[copy.array], device);
  }
}

}  // namespace fused_optim::host
