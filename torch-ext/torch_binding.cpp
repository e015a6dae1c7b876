#include <torch/csrc/stable/library.h>

#include "ops/ops.h"
#include "registration.h"

STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, library) {
  library.def("adam_step(" FUSED_OPTIM_STEP_ARGUMENTS ") -> ()");
  library.def("adan_step(" FUSED_OPTIM_STEP_ARGUMENTS ") -> ()");
  library.def("selective_adam_step(" FUSED_OPTIM_STEP_ARGUMENTS ") -> ()");
  library.def("grad_norm(Tensor[] grads, Tensor? grad_scale) -> Tensor");
  library.def(
      "convert_blocks(Tensor(a!)[] values, Tensor(b!)[] codes, Tensor(c!)[] scales, int[] squares, "
      "bool packs) -> ()");
  library.def("cpu_instruction_set() -> str");

  library.def("adam_step.lent(int loan) -> bool?");
  library.def("adan_step.lent(int loan) -> bool?");
  library.def("selective_adam_step.lent(int loan) -> bool?");
  library.def("grad_norm.lent(int loan) -> Tensor?");
  library.def("find_dispatch_keys(Tensor[] samples, int[] objects, int[] keys) -> int");
}

// One kernel for all devices: a call may mix them, and the ops refuse the others by name.
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, library) {
  using namespace fused_optim::ops;
  library.impl("adam_step", adam_step);
  library.impl("adan_step", adan_step);
  library.impl("selective_adam_step", selective_adam_step);
  library.impl("grad_norm", grad_norm);
  library.impl("convert_blocks", convert_blocks);
  library.impl("cpu_instruction_set", cpu_instruction_set);

  library.impl("adam_step.lent", adam_step_lent);
  library.impl("adan_step.lent", adan_step_lent);
  library.impl("selective_adam_step.lent", selective_adam_step_lent);
  library.impl("grad_norm.lent", grad_norm_lent);
  library.impl("find_dispatch_keys", find_dispatch_keys);
}

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
