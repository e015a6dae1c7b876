// A rule's declaration in the form that the host works with, and that Python reads.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/settings.h"
#include "python.h"

namespace fused_optim::host {

struct DeclaredOption : Option {
  Name name;
  std::string label;  // "eps", or "betas[1]"
  int elements;       // of its sequence
};

struct DeclaredState : State {
  // In 8 bits a state has other keys, so that no other optimizer takes its codes for values.
  Name values, codes, scales;
};

// The keys of a parameter's state that belong to no rule.
struct SharedKeys {
  Name step{"step"}, residual{"residual"}, average{"ema"}, block_layout{"block_layout"};
  Name repeats{"repeats"};
};
const SharedKeys& shared_keys();

struct Declaration {
  int index;  // of its kernels, in the list of rules
  const char* name;
  bool by_rows;
  std::vector<DeclaredOption> options;  // the shared ones, and then the rule's own
  std::vector<DeclaredState> states;
  std::optional<Name> skips_with;
  std::optional<Name> last_state_with;  // the option that an optional state depends on
  int per_row_option = -1;  // the one that gives the last moment a single value for each row
  int second_pass = -1;     // in the list of rules
  // A group that turns `only_with` off is stepped by `otherwise`.
  std::optional<Name> only_with{};
  std::unique_ptr<Declaration> otherwise{};
};

// Never null. gcc would take a reference for one into the argument, and warn.
const Declaration* find_rule(const Object& name);

// All declarations and the constants of the formats, as JSON.
std::string describe_rules();

}  // namespace fused_optim::host
