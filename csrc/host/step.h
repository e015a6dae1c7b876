// One optimizer step: validates every tensor and makes a job of each parameter, and only then
// writes.
#pragma once

#include "launcher.h"
#include "memo.h"
#include "stages.h"

namespace fused_optim::host {

class Step {
 public:
  explicit Step(Request& request);
  // It needs the interpreter's lock, and lets go of it while kernels run.
  void run();

 private:
  struct DeviceWork {
    Launcher launcher;
    const Group* group = nullptr;  // that `settings` and `given_step` are for
    const Settings* settings = nullptr;
    Number given_step{};
  };

  // A counter on the CPU, of a parameter on a GPU.
  struct HostCounter {
    float* value;
    const Settings* settings;
  };

  // The job that is being made.
  struct Draft {
    const Parameter& parameter;
    const Tensor& param;
    DeviceWork& work;
    KernelId kernel;
    const int64_t* strides;  // of the order in which its elements are visited; null for row-major
    const Tensor* block_layout;
    Job job;
    std::vector<ArrayCopy> copies;
  };

  void validate_jobs();
  void recall_jobs();
  void add_parameter(const Parameter& parameter, size_t more);
  void add_states(Draft& draft);
  void add_weights_and_moments(Draft& draft);
  void add_idle_weights(Draft& draft);
  void choose_order(Draft& draft, const Tensor* moment);
  void add_scales(Draft& draft);
  void add_state(Draft& draft, const DeclaredState& state);
  void add_residual(Draft& draft, const Tensor& bytes);
  void add_grad(Draft& draft);
  void add_counter(Draft& draft);
  void add_given_step(Draft& draft);
  const int64_t* block_order(Draft& draft);

  // In step_factors.cpp.
  void add_factored_moments(Draft& draft);

  // In step_rows.cpp.
  void add_rows(Draft& draft);
  void add_lr_scale(Draft& draft, const Object& scale);
  void expect_whole_rows(const Draft& draft, const Label& needed_by) const;
  void leave_views_in_place(Draft& draft);

  DeviceWork& work_for(Device device, const Group& group);
  Controls controls_on(Device device);
  const Tensor& claim_state(const Draft& draft, const Name& key, bool may_travel = true);
  void expect_no_state(const Draft& draft, const Name& key, const char* expected);
  const int64_t* keep(std::vector<int64_t> strides);
  void place(Draft& draft, int array, const Tensor& tensor, const int64_t* strides, int32_t dtype,
             bool written = true);

  Request& request_;
  const Declaration& rule_;
  Memo memo_;
  Staging staging_;
  std::deque<DeviceWork> work_;
  Stages stages_{request_};
  std::vector<std::vector<int64_t>> kept_strides_;
  std::vector<HostCounter> host_counters_;
  Controls host_controls_{};
};

}  // namespace fused_optim::host
