// The jobs of a rule that has two passes. They are validated with the rest of a step, and then wait
// until Python, which works on their directions between the passes, calls for them.
#pragma once

#include "launcher.h"
#include "request.h"

namespace fused_optim::host {

class Passes {
 public:
  // `job` has the arrays of both passes, and visits the elements in the order of `strides`. `param`
  // is needed only if that is not null, which stands for row-major.
  void add(const Parameter& parameter, Launcher& launcher, KernelId kernel, const Job& job,
           const Settings* settings, const std::vector<ArrayCopy>& copies, const Tensor* param,
           const int64_t* strides);

  // Lets Python check and allocate all that it needs between the passes.
  void prepare(const Request& request);
  // It needs the interpreter's lock.
  void run();

 private:
  struct Half {
    KernelId kernel;
    Job job;
    std::vector<ArrayCopy> copies;
  };
  struct Waiting {
    int64_t position;
    Launcher& launcher;
    const Settings* settings;
    Half halves[2];

    bool is_copied() const { return !halves[0].copies.empty() || !halves[1].copies.empty(); }
  };

  void run_stage(const Object& stage);

  std::vector<Waiting> waiting_;  // by position
  Object stages_;
};

}  // namespace fused_optim::host
