#include <torch/csrc/stable/library.h>

#include "ops/ops.h"
#include "registration.h"

STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, library) {
  library.def("adam_step(" FUSED_OPTIM_STEP_ARGUMENTS ") -> ()");
  library.def("adan_step(" FUSED_OPTIM_STEP_ARGUMENTS ") -> ()");
  library.def("selective_adam_step(" FUSED_OPTIM_STEP_ARGUMENTS ") -> ()");
  library.def("grad_norm(Tensor[] grads, Tensor? grad_scale, int loan=0) -> Tensor");
  library.def("find_dispatch_keys(Tensor[] samples, int objects, int[] keys) -> int");
  library.def("are_plain(int loan, int keys_word, int[] types, int[] keys) -> bool");
  library.def(
      "convert_blocks(Tensor(a!)[] values, Tensor(b!)[] codes, Tensor(c!)[] scales, int[] squares, "
      "bool packs) -> ()");
  library.def("cpu_instruction_set() -> str");
}

// One kernel for all devices: a call may mix them, and the ops refuse the others by name.
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, library) {
  using namespace fused_optim::ops;
  library.impl("adam_step", adam_step);
  library.impl("adan_step", adan_step);
  library.impl("selective_adam_step", selective_adam_step);
  library.impl("grad_norm", grad_norm);
  library.impl("find_dispatch_keys", find_dispatch_keys);
  library.impl("are_plain", are_plain);
  library.impl("convert_blocks", convert_blocks);
  library.impl("cpu_instruction_set", cpu_instruction_set);
}

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
