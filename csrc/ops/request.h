// The arguments that all step ops share: tensors in flat lists, and groups that divide them.
#pragma once

#include "arguments.h"
#include "interpreter_lock.h"
#include "numbers.h"

namespace fused_optim::ops {

// Keep in the order of Request's fields.
#define FUSED_OPTIM_STEP_ARGUMENTS                                                        \
  "Tensor(a!)[] params, Tensor(b!)[] grads, Tensor(c!)[] states, Tensor(d!)[] steps, "    \
  "int[] group_sizes, int[] group_settings, float[] lrs, float[] settings, int[] flags, " \
  "int[] seeds, Tensor[] number_tensors, int[] number_places, int[] noise_ids, "          \
  "Tensor[] masks, Tensor? grad_scale, Tensor? found_inf, Tensor? grad_norm"

class Request {
  InterpreterLock lock_;  // first, so that it is released after the tensors

 public:
  // `Source` is Arguments or Loan.
  template <class Source>
  explicit Request(Source& arguments)
      : params(arguments.tensors()),
        grads(arguments.tensors()),
        states(arguments.tensors()),
        steps(arguments.tensors()),
        group_sizes(arguments.integers()),
        group_settings(arguments.integers()),
        lrs(arguments.reals()),
        settings(arguments.reals()),
        flags(arguments.integers()),
        seeds(arguments.integers()),
        number_tensors(arguments.tensors()),
        number_places(arguments.integers()),
        noise_ids(arguments.integers()),
        masks(arguments.tensors()),
        grad_scale(arguments.optional_tensor()),
        found_inf(arguments.optional_tensor()),
        grad_norm(arguments.optional_tensor()) {}

  // torch would otherwise take the lock for each tensor that only Python still refers to.
  ~Request() {
    if (!params.is_lent()) lock_.take();
  }

  // For each parameter: the rule's states, their scales, the residual and the row counters, as far
  // as its flags call for them; and a counter in `steps`, unless the step is given.
  const TensorList params, grads, states, steps;
  // For each group: how many parameters it has, its row of settings, and its learning rate.
  const std::vector<int64_t> group_sizes, group_settings;
  const std::vector<double> lrs;
  // For each row of settings: kSettingCount numbers, its flags and its seed.
  const std::vector<double> settings;
  const std::vector<int64_t> flags, seeds;
  // Tensors that stand in for the numbers at these places of `lrs` followed by `settings`.
  const TensorList number_tensors;
  const std::vector<int64_t> number_places;
  // What tells a parameter's noise from the others'. Empty for its index.
  const std::vector<int64_t> noise_ids;
  // For the row traversal: none, one for all parameters, or one for each.
  const TensorList masks;
  const TensorList grad_scale, found_inf, grad_norm;

  // Checks that the lists fit together, and reads the tensors that hold numbers.
  void validate(uint32_t allowed_flags);

  Number lr_for(const NumberReader& reader, size_t group) const;
  Settings settings_for(const NumberReader& reader, size_t group) const;
  Controls controls_for(const NumberReader& reader) const;

  // All tensors that hold numbers.
  const std::vector<Tensor>& numbers() const { return numbers_; }

 private:
  Label number_label(size_t place) const;
  const Tensor* add_number(const TensorList& list, size_t index, Label label);

  std::vector<Tensor> numbers_;
  std::vector<const Tensor*> tensor_at_;  // by place
  const Tensor *grad_scale_ = nullptr, *found_inf_ = nullptr, *grad_norm_ = nullptr;
};

void expect_length(const char* name, size_t length, size_t wanted);

}  // namespace fused_optim::ops
