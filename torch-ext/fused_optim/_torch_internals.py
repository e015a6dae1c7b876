"""Every private name of torch that the package uses, each with its reason.

csrc/host/torch_internals.cpp does the same for the library.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import has_torch_function_unary

# The tests have run on each of these. Any other goes through torch's shim, which is slower.
_VERSIONS_WITH_KNOWN_LAYOUT = ("2.10", "2.11", "2.12", "2.13", "2.14", "2.15", "2.16")

# Nothing public tells whether torch.compile is in use without importing it, which takes a second.
COMPILER_MODULE = "torch._dynamo"

never_compiled = functools.cache(torch.compiler.disable)

# torch is removing its tracer piece by piece.
is_jit_tracing = getattr(torch.jit, "is_tracing", lambda: False)


class TensorLayout(NamedTuple):
    """What the library needs to find a tensor's handle and dispatch keys, and to check both."""

    sample: Tensor
    sample_impl: int
    sample_storage: int
    sample_keys: int
    lazy_keys: int
    normal_keys: int  # an inference tensor has none of these


class TorchFacts(NamedTuple):
    header_bytes: int
    tensor_type: type
    parameter_type: type
    new_scalar: Any
    layout: TensorLayout | None


def _new_scalar(like: Tensor | None, is_double: bool) -> Tensor:
    dtype = torch.float64 if is_double else torch.float32
    return torch.empty((), dtype=dtype, device="cpu" if like is None else like.device)


def _key_bits(*names: str) -> int:
    return sum(torch.DispatchKeySet(getattr(torch.DispatchKey, name)).raw_repr() for name in names)


def torch_facts() -> TorchFacts:
    layout = None
    if ".".join(torch.__version__.split(".")[:2]) in _VERSIONS_WITH_KNOWN_LAYOUT:
        sample = torch.empty(3, 7, device="cpu")
        layout = TensorLayout(
            sample,
            sample._cdata,
            sample.untyped_storage()._cdata,
            torch._C._dispatch_keys(sample).raw_repr(),
            _key_bits("Negative", "Conjugate", "ZeroTensor"),
            _key_bits("ADInplaceOrView"),
        )
    return TorchFacts(object.__basicsize__, Tensor, torch.nn.Parameter, _new_scalar, layout)


def is_watched() -> bool:
    """Whether a compiler, a tracer, a mode or a transform wants to see this thread's ops."""
    return (
        torch.compiler.is_compiling()
        # Only under a mode does None have a __torch_function__.
        or has_torch_function_unary(None)
        # Nothing public tells of these two.
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or is_jit_tracing()
    )


def varies_between_calls(number: float) -> bool:
    """Whether torch.compile has seen it change, and now treats it as an input."""
    if not torch.compiler.is_compiling():
        return False
    return not torch.fx.experimental.symbolic_shapes.has_static_value(number)


def is_fake(tensor: Tensor) -> bool:
    """Nothing public tells a tensor of FakeTensorMode."""
    return isinstance(local(tensor), torch._subclasses.FakeTensor)


def outside_modes() -> Any:
    """Inside, a new tensor is a real one. Nothing public suspends FakeTensorMode."""
    return torch.utils._python_dispatch._disable_current_modes()


def has_kernel(op_name: str, dispatch_key: str) -> bool:
    """torch has no public way to ask, and warns of a second registration."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op_name, dispatch_key)


def version_of(tensor: Tensor) -> int:
    """Nothing public tells whether a tensor has been written to."""
    return tensor._version


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """In a few launches. Nothing public does that for tensors of any dtype and device."""
    torch._foreach_copy_(list(targets), list(sources))


def sparse_parts(grad: Tensor) -> tuple[Tensor, Tensor]:
    """The public accessors refuse a tensor with duplicates."""
    return grad._indices(), grad._values()


def grads_of(params: Sequence[Tensor]) -> list[Any]:
    if torch.compiler.is_compiling():
        return [param.grad for param in params]
    # torch would search every DTensor for a __torch_function__, which doubles the time.
    with torch._C.DisableTorchFunctionSubclass():
        return [param.grad for param in params]


# A DTensor's public accessors go through autograd or properties, and take longer than its step.
def spec_of(tensor: object) -> Any:
    """The mesh and placements of a DTensor, and None for anything else."""
    return getattr(tensor, "_spec", None)


def specs_of(tensors: Sequence[Any]) -> list[Any]:
    if torch.compiler.is_compiling():  # torch 2.10 cannot trace the exception
        return [spec_of(tensor) for tensor in tensors]
    try:
        return [tensor._spec for tensor in tensors]
    except AttributeError:
        return list(map(spec_of, tensors))


def local(tensor: Tensor) -> Tensor:
    """A DTensor's shard, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def local_tensors(tensors: Sequence[Any]) -> list[Any]:
    return [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]


def wrap_shard(shard: Tensor, spec: Any, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """DTensor.from_local would move a shard that is offloaded to the mesh's device."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    meta = TensorMeta(torch.Size(shape), tuple(strides), shard.dtype)
    return DTensor(shard, DTensorSpec(spec.mesh, spec.placements, meta), requires_grad=False)


def process_group_named(name: str) -> Any:
    """An op can carry only a group's name. torch's own collective ops find it this way too."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def backward_id() -> int:
    """Of the backward that is running, or -1. torch's own checkpoint and FSDP2 ask the same way."""
    return torch._C._current_graph_task_id()


def is_in_compiled_autograd() -> bool:
    """It also runs hooks uncompiled, where `is_compiling` is false."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(module and module.in_compiled_autograd_region)


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """DDP and FSDP2 have no other way either."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def autograd_identity(param: Tensor) -> int:
    """It changes when `Module.to` swaps the parameter's insides, and nothing public tells that."""
    return param._cdata


def revive_hooks(param: Tensor) -> None:
    """After a swap the parameter still lists its hooks, but autograd has lost the list."""
    param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks
    if param._backward_hooks is not None:
        param._backward_hooks = param._backward_hooks


def fsdp_modules() -> list[Any]:
    """Nothing public leads from a sharded parameter to the module that may hold a whole copy."""
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    return [module for module in _module_state_mapping if isinstance(module, FSDPModule)]


def is_managed_by_fsdp1(param: Tensor) -> bool:
    """These marks are all that tells its flat shards from ordinary parameters."""
    return getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False)


class TorchOptimizer(Optimizer):
    """The private parts of `torch.optim.Optimizer`'s protocol, under names of our own."""

    def _fit_states(self) -> None:
        raise NotImplementedError

    def _init_group(self) -> None:
        # torch.compile runs a method of this name instead of tracing it, so state is made once.
        self._fit_states()

    def _fit_states_while_compiling(self) -> None:
        self._init_group()

    def _follow_grad_scaler(self, always: bool = False) -> None:
        # GradScaler then passes `grad_scale` and `found_inf`, and does not wait for the GPU.
        self._step_supports_amp_scaling = always or bool(self.defaults.get("fused"))

    def _load_hooks(self) -> tuple[list[Any], list[Any]]:
        # torch's load_state_dict casts every state to its parameter's dtype, so ours replaces it.
        return (
            list(self._optimizer_load_state_dict_pre_hooks.values()),
            list(self._optimizer_load_state_dict_post_hooks.values()),
        )


# torch wraps this in a guard that imports its compiler, which takes longer than loading and
# stepping this package.
add_param_group = inspect.unwrap(Optimizer.add_param_group)
