"""What tracing and autograd need to know about the ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._ops import add_op_namespace_prefix

_STEP_OPS = ("adam_step", "adan_step", "selective_adam_step")


def _refuse_meta(names: Sequence[str], arguments: Sequence[Any]) -> None:
    # One meta tensor sends the whole call here, and the real ones would silently not be stepped.
    for name, argument in zip(names, arguments):
        is_list = isinstance(argument, (list, tuple))
        for index, item in enumerate(argument if is_list else [argument]):
            if isinstance(item, Tensor) and item.device.type == "meta":
                label = f"{name}[{index}]" if is_list else name
                raise RuntimeError(f"{label}: expected a CPU or CUDA tensor, got device meta")


def _grad_norm(grads: Sequence[Tensor], grad_scale: Tensor | None) -> Tensor:
    _refuse_meta(["grads", "grad_scale"], [grads, grad_scale])
    is_double = any(grad.dtype in (torch.float64, torch.complex128) for grad in grads)
    dtype = torch.float64 if is_double else torch.float32
    return torch.empty((), dtype=dtype, device=grads[0].device if grads else "cpu")


def _register(library: torch.library.Library) -> None:
    torch.library.register_fake(add_op_namespace_prefix("grad_norm"), _grad_norm, lib=library)
    for op in (*_STEP_OPS, "convert_blocks"):
        schema = getattr(getattr(torch.ops, library.ns), op).default._schema
        names = [argument.name for argument in schema.arguments]
        torch.library.register_fake(
            add_op_namespace_prefix(op),
            lambda *arguments, names=names: _refuse_meta(names, arguments),
            lib=library,
        )
    # Nothing here is differentiable, and autograd's fallback would visit every tensor to say so.
    for op in (*_STEP_OPS, "convert_blocks", "grad_norm"):
        library.impl(op, torch.library.fallthrough_kernel, "Autograd")


# A second copy of the same build shares the first one's ops.
if not torch._C._dispatch_has_kernel_for_dispatch_key(add_op_namespace_prefix("grad_norm"), "Meta"):
    _library = torch.library.Library(add_op_namespace_prefix("").rstrip(":"), "FRAGMENT")
    _register(_library)
