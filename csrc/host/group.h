// A parameter group's options, read from its dict as the rule declares them.
#pragma once

#include "declaration.h"
#include "numbers.h"

namespace fused_optim::host {

struct Precision {
  bool is_stochastic, master_weights;
  StateDtype state_dtype;
};

struct Group {
  // For a function that is told the step, and has no counters.
  void read_step(const Object& dict, Label blank, Claims& claims);

  bool is_on(SharedOption option) const { return options[option].may_be_nonzero(); }
  bool needs_norm() const { return is_on(kMaxGradNorm) || is_on(kSkipNonfinite); }
  bool holds(Condition condition) const;
  // Refuses a sparse gradient, unless the rule and its options can step one.
  void expect_to_suit_sparse(const Label& label) const;

  Settings settings_on(Device device, Staging& staging) const;

  const Declaration* rule = nullptr;
  Given options[kMostSettings];  // a switch is 0 or 1, and a choice its index
  Given step;
  uint64_t seed = 0;
  Precision precision{};
  uint32_t states = 0;  // a bit for each of the rule's that is in use
  Stage::Kind first_stage{};
  bool averages = false;
  bool offloads = false, offloads_gradients = false;
  bool has_row_states = false;
  Object lr_scale;
};

class GroupReader {
 public:
  GroupReader(const Declaration& rule, Claims& claims) : main_rule_(rule), claims_(claims) {}

  // Refuses a value of the wrong type or range, and an option that is not built for the rule.
  // `blank` names the group's options, once it is given a key.
  const Group& read(const Object& dict, const Label& blank);

 private:
  void choose_rule(const Object& dict, const Label& blank);
  void refuse_what_is_not_built(const Object& dict, const Label& blank) const;

  const Declaration& main_rule_;
  Claims& claims_;
  // Groups mostly hold the very objects of the optimizer's defaults, which are then read once.
  Group last_;
  Object last_values_[kMostSettings];
};

}  // namespace fused_optim::host
