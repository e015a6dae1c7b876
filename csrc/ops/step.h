// One optimizer step: validates everything, sorts the parameters into batches, and only then
// writes.
#pragma once

#include <deque>

#include "overlap.h"
#include "request.h"

namespace fused_optim::ops {

class Step {
 public:
  Step(const Request& request, RuleId rule, bool by_rows);
  void run();

 private:
  struct DeviceWork {
    Device device;
    NumberReader reader;
    Controls controls{};
    std::vector<Batch> batches{};
    std::vector<Settings> settings{};
    std::vector<int> settings_of_row{};  // -1 until it is needed
    size_t lr_group = SIZE_MAX;          // the group that `lr` belongs to
    Number lr{};
    void* mask = nullptr;
    Handle workspace{};
  };

  // A counter on the CPU, of a parameter on a GPU.
  struct HostCounter {
    float* value;
    Settings settings;
  };

  // What is known of the parameter that is being added.
  struct Parameter {
    int64_t index;
    const Tensor& param;
    DeviceWork& work;
    uint32_t flags;
    const int64_t* strides;  // of the order in which its elements are visited
    Job job;
  };

  void add_parameter(int64_t index, size_t group);
  void add_numbers(Parameter& p, size_t group);
  FormatId add_weights_and_states(Parameter& p, RuleId rule);
  void add_dense_grad(Parameter& p, FormatId format);
  void add_counter(Parameter& p);

  static bool is_sparse(AtenTensorHandle tensor);
  void add_rows(Parameter& p);
  void add_sparse_grad(Parameter& p, FormatId format);

  DeviceWork& work_on(Device device);
  Batch& batch_for(const Parameter& p, RuleId rule, FormatId format);
  const Tensor& claim(AtenTensorHandle handle, Label label, bool written);
  const Tensor& next_state(const Parameter& p, const char* name);
  void place(Parameter& p, int array, const Tensor& tensor, int32_t dtype, bool written = true);

  const Request& request_;
  const RuleId rule_;
  const bool by_rows_;
  size_t states_taken_ = 0, steps_taken_ = 0;
  std::vector<Tensor> tensors_;
  std::vector<Handle> sparse_parts_;
  OverlapCheck overlaps_;
  Staging staging_;
  std::deque<DeviceWork> work_;
  std::vector<HostCounter> host_counters_;
};

}  // namespace fused_optim::ops
