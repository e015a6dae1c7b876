"""What tracing and autograd need to know about the ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._ops import add_op_namespace_prefix, ops

_MUTATING_OPS = ("adam_step", "adan_step", "selective_adam_step", "convert_blocks")


def _refuse_meta(op: str, *arguments: Any) -> None:
    """One meta tensor sends the whole call here, and the others would silently not be stepped."""
    lists = (item if isinstance(item, (list, tuple)) else [item] for item in arguments)
    if any(isinstance(t, Tensor) and t.device.type == "meta" for items in lists for t in items):
        # The real op refuses it by name.
        cpu = torch.DispatchKeySet(torch.DispatchKey.CPU)
        getattr(ops, op).default.redispatch(cpu, *arguments)


def _grad_norm(grads: Sequence[Tensor], grad_scale: Tensor | None) -> Tensor:
    _refuse_meta("grad_norm", grads, grad_scale)
    is_double = any(grad.dtype in (torch.float64, torch.complex128) for grad in grads)
    dtype = torch.float64 if is_double else torch.float32
    return torch.empty((), dtype=dtype, device=grads[0].device if grads else "cpu")


def _register(library: torch.library.Library) -> None:
    torch.library.register_fake(add_op_namespace_prefix("grad_norm"), _grad_norm, lib=library)
    for op in _MUTATING_OPS:
        torch.library.register_fake(
            add_op_namespace_prefix(op),
            lambda *arguments, op=op: _refuse_meta(op, *arguments),
            lib=library,
        )
    # Nothing here is differentiable, and autograd's fallback would visit every tensor to say so.
    for op in (*_MUTATING_OPS, "grad_norm"):
        library.impl(op, torch.library.fallthrough_kernel, "Autograd")


# A second copy of the same build shares the first one's ops.
if not torch._C._dispatch_has_kernel_for_dispatch_key(add_op_namespace_prefix("grad_norm"), "Meta"):
    _library = torch.library.Library(add_op_namespace_prefix("").rstrip(":"), "FRAGMENT")
    _register(_library)
