// Gathers a step's options and tensors from the `Request` of _step/request.py.
//
// A live request is an optimizer's own groups and state, which are walked here. Otherwise Python
// has made columns: for each key a list, with an item for each parameter of the groups. In place of
// the states' columns there may be one of whole entries, and then any tensor may be a DTensor.
#pragma once

#include <deque>

#include "group.h"
#include "row_gradients.h"

namespace fused_optim::host {

// A parameter that has a gradient, or else an average, which goes on without one.
struct Parameter {
  int64_t position;  // among all parameters of the groups
  const Group& group;
  Object param;
  const Tensor* grad;  // of a sparse one, its rows; null if the parameter is idle
  const Rows* rows;    // null unless it is stepped by rows

  // The row traversal runs all of its stages itself.
  Stage::Kind first_stage() const { return grad && !rows ? group.first_stage : Stage::kApply; }
};

class Request {
 public:
  explicit Request(const Object& request);

  bool is_live() const { return !columns_; }
  // Whether the states are in an optimizer's own dicts.
  bool has_entries() const { return is_live() || entries_; }

  // Reads the groups and the gradients. False if a tensor is of a subclass that Python must
  // deal with first.
  bool gather();

  // Runs the norm, if a group needs one and the caller gave none.
  void measure();

  // Makes `state` look at this parameter's. That is quickest in their order.
  // False if it has no dict of states.
  [[nodiscard]] bool visit(const Parameter& parameter);
  // No object if the parameter has none.
  Object state(const Name& key);
  // The keys that `state` was asked for since the last visit began.
  const std::vector<const Name*>& asked_keys() const { return asked_keys_; }
  // As `state`, but not listed in `asked_keys`.
  Object peek(const Name& key) const;
  const PyObject* entry() const { return entry_.raw(); }
  bool has_counters() const { return has_counters_; }
  // Lets Python check what only it can see. A step that has a valid memo does not ask.
  void check_in_python() const;
  // A value of `lr_scale` for each element of a row.
  const Tensor& spread_over_a_row(const Object& lr_scale, const Parameter& parameter);
  uint64_t noise_id() const;

  Label label(const char* key, int64_t position) const {
    return {key, tensor_namer_.raw(), position};
  }

  // As _dtensor.py describes it, or no object.
  Object sharding_of(const Parameter& parameter) const;
  // Zeros, where a Measure stage leaves the parameter's sums, and then the scalars for all.
  double* sums_of(const Parameter& parameter, Device device);
  void add_up_sums() const;
  // Zeros for the sums along a sharded parameter's rows and columns.
  void* line_sums_of(const Parameter& parameter, int moment, Device device, int32_t dtype,
                     int64_t count);
  void add_up_line_sums(int moment) const;
  // An iterator that does the work of an External stage, for the parameters at these positions.
  // Those among `copied` can only be stepped whole.
  Object waves(const Object& positions, const Object& copied) const;

  // Tells Python that the step is valid and about to run.
  void commit() const;

  const Declaration& rule;
  Claims claims;
  std::vector<Parameter> parameters;
  Given grad_scale{1}, found_inf, grad_norm;
  const bool unscales;
  // For callers that pass a float32 copy of a 16-bit weight.
  const bool allows_narrow_states;
  // Only validates, before there are gradients. Each parameter stands in for its own.
  const bool rehearses;
  // Whether Python would still make or convert a state that does not fit.
  const bool may_fit;

 private:
  void add_parameter(int64_t position, const Group& group, Object param, Object grad);
  bool has_average(int64_t position, const Object& param);
  Object mask_of(int64_t position, const Group& group) const;
  bool measures() const;
  bool take_shards(Object& param, Object& grad);
  Object find_entry(const Object& param);
  Object cell(const Name& key, int64_t position) const;

  const Object request_, columns_, state_, masks_, entries_, tensor_namer_, option_namer_,
      shardings_;
  const bool has_counters_, joins_sums_;
  std::vector<Group> groups_;
  std::vector<Object> dtensors_;
  RowGradients row_gradients_{request_, claims};
  std::deque<Rows> rows_;
  Object norm_;
  std::vector<const Tensor*> sums_;  // for each device
  int64_t visited_ = 0;
  Object entry_;
  std::vector<const Name*> asked_keys_;
  ptrdiff_t next_entry_ = 0;
};

}  // namespace fused_optim::host
