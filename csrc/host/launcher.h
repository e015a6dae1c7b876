// The validated jobs of one device, sorted into batches, and the running of them.
#pragma once

#include <deque>

#include "backends.h"
#include "staging.h"

namespace fused_optim::host {

class Launcher {
 public:
  Launcher(Device device, const Controls& controls) : device(device), controls(controls) {}

  // The result stays where it is.
  const Settings* keep(const Settings& settings) { return &settings_.emplace_back(settings); }

  bool has_batch_for(KernelId kernel) const;
  // `more` is how many jobs may follow. The job's arrays in `copies` are set when it runs.
  void add(KernelId kernel, const Job& job, const Settings* settings,
           std::vector<ArrayCopy>& copies, size_t more);

  // Makes room for a job that will be added only after `allocate`.
  void reserve(const Job& job, const std::vector<ArrayCopy>& copies, bool is_measured);

  // Takes all the memory that `run` needs, so that running out cannot leave half a step.
  void allocate();
  // Runs the jobs that have been added, and forgets them.
  void run();

  const Device device;
  const Controls controls;

 private:
  // A job with arrays that must be copied. These run a few at a time, through one buffer that fits
  // the largest, so a step never holds temporaries for all of a model.
  struct CopiedJob {
    KernelId kernel;
    Job job;
    const Settings* settings;
    std::vector<ArrayCopy> copies;
    int64_t bytes;
  };

  void run_copied(size_t first, size_t end);

  std::deque<Settings> settings_;
  std::vector<Batch> batches_;
  std::vector<CopiedJob> copied_;
  size_t reserved_jobs_ = 0;
  int64_t measured_elements_ = 0;
  int64_t buffer_bytes_ = 0;
  bool some_travel_ = false;
  Workspace workspace_;
  Handle buffer_;
};

}  // namespace fused_optim::host
