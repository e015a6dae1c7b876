#include <torch/csrc/stable/library.h>

#include "host/entry_points.h"
#include "registration.h"

namespace {

void entry_point(StableIValue* stack, uint64_t, uint64_t) {
  const auto name = torch::stable::detail::to<std::string>(stack[0]);
  stack[0] = torch::stable::detail::from(fused_optim::host::entry_point_address(name));
}

}  // namespace

STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, library) {
  // An eager step calls the library directly, at an address that this op gives.
  library.def("entry_point(str name) -> int");

  // What torch.compile and modes see. _step/dispatch.py leads both to the same entry points.
  library.def(
      "step(Tensor(a!)[] tensors, Tensor[] read_only, float[] numbers, int[] integers, "
      "str structure) -> ()");
  library.def("grad_norm(Tensor[] grads, Tensor? grad_scale) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, library) {
  library.impl("entry_point", entry_point);
}

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
