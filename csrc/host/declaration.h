// A rule's declaration in the form that the host works with, and that Python reads.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/job.h"
#include "python.h"

namespace fused_optim::host {

struct DeclaredOption : Option {
  Name name;
  std::string label;  // "eps", or "betas[1]"
  int elements;       // of its sequence
};

// A `When`, by the places of its option and its choice.
struct Condition {
  static constexpr int kAlways = -1, kNever = -2, kAnyChoice = -1;
  int option = kAlways, choice = kAnyChoice;
};

struct DeclaredState : State {
  Condition condition;
  int array;  // its place in a job; a moment moves up if one before it is not in use
  // In 8 bits a moment has other keys, so that no other optimizer takes its codes for values.
  Name values, codes, scales;
};

// The keys of a parameter's state that no table lists.
struct SharedKeys {
  Name step{"step"}, block_layout{"block_layout"}, repeats{"repeats"};
};
const SharedKeys& shared_keys();

struct Declaration {
  const RuleInfo& info;
  int slot;                             // of its kernels
  std::vector<DeclaredOption> options;  // the shared ones, and then the rule's own
  std::vector<DeclaredState> states;    // the rule's own, and then the shared ones
  Condition has_first_stage;            // if it has more than one
  std::optional<Name> skips_with;
  // A group that turns `only_with` off is stepped by `otherwise`.
  std::optional<Name> only_with;
  std::unique_ptr<Declaration> otherwise;

  Stage::Kind first_stage() const { return info.stages[0].kind; }
  bool goes_by_rows() const { return info.traversal == Traversal::kRows; }
  bool is_factored() const { return first_stage() == Stage::kFactorFirst; }
  const DeclaredState& residual() const { return states[states.size() - 2]; }
  const DeclaredState& average() const { return states.back(); }
};

// Never null. gcc would take a reference for one into the argument, and warn.
const Declaration* find_rule(const std::string& name);

// All declarations and the constants of the formats, as _rules.py reads them.
Object describe_rules();

}  // namespace fused_optim::host
