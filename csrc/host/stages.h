// The jobs that have more than one stage. They are validated with the rest of a step. A later
// stage then waits for the sums of an earlier one, or for Python's work on an External one.
#pragma once

#include "launcher.h"
#include "request.h"

namespace fused_optim::host {

// A validated job, and what it takes to run it.
struct Order {
  Launcher& launcher;
  KernelId kernel;
  Job job;
  const Settings* settings;
  std::vector<ArrayCopy> copies{};
  // Unless these are null, the elements are visited in the order of `strides`, and not row-major.
  const Tensor* param = nullptr;
  const int64_t* strides = nullptr;

  // `more` is how many jobs may follow.
  void launch(size_t more) { launcher.add(kernel, job, settings, copies, more); }
};

class Stages {
 public:
  explicit Stages(Request& request) : request_(request) {}

  // `whole` has the arrays of all stages.
  void add(const Parameter& parameter, Order&& whole, size_t more);

  // Lets Python check and allocate all that it needs between the stages.
  void prepare();
  // It comes after the launchers have run once, and needs the interpreter's lock.
  void run();

 private:
  struct External {
    int64_t position;
    Order halves[2];
    int64_t unfinished;  // elements

    bool is_copied() const { return !halves[0].copies.empty() || !halves[1].copies.empty(); }
  };

  void add_measured(const Parameter& parameter, Order&& whole, size_t more);
  void add_external(const Parameter& parameter, Order&& whole);
  void make_room_for_lines();
  void run_measured();
  void run_stage(const Stage& stage, bool advances_factors);
  void run_wave(const Object& wave);

  Request& request_;
  std::vector<Order> measured_;
  std::vector<Handle> line_sums_;   // for each device
  std::vector<External> external_;  // by position
  Object waves_;
};

}  // namespace fused_optim::host
