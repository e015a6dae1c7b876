"""The ops through which torch.compile, modes and tensor subclasses see a step or a norm.

An op takes flat lists, so a request is taken apart into those and a JSON text of its structure.
The op's kernel puts it together again, and calls the same entry point as an eager step.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._ops import add_op_namespace_prefix, ops
from .._options import plain
from .._rules import BLOCK_LAYOUT, RULES, STEP
from .._torch_internals import has_kernel, is_jit_tracing, local, varies_between_calls
from .request import STEPPED, Columns, Request, name_in_lists

_step_op, _norm_op = ops.step.default, ops.grad_norm.default

# An op cannot carry the caller's names for its errors, its `commit`, or a result.
_eager_request: ContextVar[Request | None] = ContextVar("request", default=None)


class _Lists:
    """In the structure, "f" stands for the next item of a list, and "w3" for the next three.
    "n" is a number that travels as the next tensor of "r".
    """

    def __init__(self) -> None:
        self.items: dict[str, list[Any]] = {"w": [], "r": [], "f": [], "i": []}

    def take(self, kind: str, item: Any) -> str:
        self.items[kind].append(item)
        return f'"{kind}"'

    def text(self, value: Any, tensors: str = "r") -> str:
        """`tensors` is "w" for those that are written, and "r" for those that are only read."""
        if isinstance(value, Tensor):
            return self.take(tensors, local(value))
        if value is None or isinstance(value, bool):
            return "null" if value is None else "true" if value else "false"
        if isinstance(value, (int, float)) and varies_between_calls(value) and abs(value) < 2**53:
            # As an argument, each new value would be compiled anew.
            held = torch.ones((), dtype=torch.float64, device="cpu") * value
            self.items["r"].append(held)
            return '"n"'
        if isinstance(value, int):
            return self.take("i", value - 2**64 if value >= 2**63 else value)
        if isinstance(value, float):
            return self.take("f", value)
        if isinstance(value, dict):
            return _object({key: self.text(item) for key, item in value.items()})
        if not isinstance(value, (list, tuple)):
            return f'"={value}"'
        if tensors == "w" and all([isinstance(item, Tensor) for item in value]):
            self.items["w"].extend(value)
            return f'"w{len(value)}"'
        return "[" + ",".join([self.text(item, tensors) for item in value]) + "]"


def _object(fields: dict[str, str]) -> str:
    return "{" + ",".join([f'"{key}":{text}' for key, text in fields.items()]) + "}"


def _rebuild(node: Any, lists: dict[str, Iterator[Any]]) -> Any:
    if isinstance(node, dict):
        return {key: _rebuild(item, lists) for key, item in node.items()}
    if isinstance(node, list):
        return [_rebuild(item, lists) for item in node]
    if not isinstance(node, str):
        return node
    kind, rest = node[0], node[1:]
    if kind == "=":
        return rest
    if kind == "n":
        number = next(lists["r"]).item()
        return int(number) if number.is_integer() else number
    return list(islice(lists[kind], int(rest))) if rest else next(lists[kind])


def _refuse_jit_trace() -> None:
    if not torch.compiler.is_compiling() and is_jit_tracing():
        raise RuntimeError("torch.jit.trace cannot record fused-optim's kernels; use torch.compile")


def step(request: Request, columns: Columns) -> None:
    _refuse_jit_trace()
    keys = [*RULES[request.rule].group_keys, *([] if STEP in columns else [STEP])]
    groups = [
        {"params": len(group["params"]), **{key: plain(group[key]) for key in keys if key in group}}
        for group in request.groups
    ]
    read_only = ["mask", BLOCK_LAYOUT, *(["grad"] if request.grad_scale is None else [])]
    lists = _Lists()
    column_texts = {
        key: lists.text(column, "r" if key in read_only else "w") for key, column in columns.items()
    }
    fields = {
        "rule": request.rule,
        "groups": groups,
        "mask": None if "mask" in columns else request.mask,
        "grad_scale": plain(request.grad_scale),
        "found_inf": plain(request.found_inf),
        "grad_norm": plain(request.grad_norm),
        "narrow_states": request.narrow_states,
        "replicas": request.replicas,
        "shardings": request.shardings,
    }
    texts = {key: lists.text(value) for key, value in fields.items()}
    texts["skip_counts"] = lists.text(request.skip_counts, "w")
    texts["shared"] = lists.text(request.shared, "w")
    arguments = [*lists.items.values(), _object({"columns": _object(column_texts), **texts})]

    if torch.compiler.is_compiling():
        with torch.no_grad():
            _step_op(*arguments)
        return
    request.outcome, token = STEPPED, _eager_request.set(request)  # a fake kernel sets none
    try:
        _step_op(*arguments)
    finally:
        _eager_request.reset(token)


def norm(grads: Sequence[Tensor], grad_scale: Tensor | None) -> Tensor:
    _refuse_jit_trace()
    return _norm_op(grads, grad_scale)


def _step_kernel(*arguments: Any) -> None:
    *items, structure = arguments
    request = Request(**_rebuild(json.loads(structure), dict(zip("wrfi", map(iter, items)))))
    for group in request.groups:
        group["params"] = range(group["params"])
    caller = _eager_request.get()
    for name in ("name_tensor", "name_option", "commit", "may_fit") if caller else ():
        setattr(request, name, getattr(caller, name))
    (caller or request).outcome = request.run()


def _norm_kernel(grads: Sequence[Tensor], grad_scale: Tensor | None) -> Tensor:
    return _native.norm(grads, grad_scale, name_in_lists)


def _has_meta(tensors: Sequence[Tensor | None]) -> bool:
    """One meta tensor sends a whole call to the fake kernel. The real one refuses it by name."""
    return any(tensor is not None and tensor.device.type == "meta" for tensor in tensors)


def _fake_step(tensors: Sequence[Tensor], read_only: Sequence[Tensor], *rest: Any) -> None:
    if _has_meta([*tensors, *read_only]):
        _step_kernel(tensors, read_only, *rest)


def _fake_norm(grads: Sequence[Tensor], grad_scale: Tensor | None) -> Tensor:
    if _has_meta([*grads, grad_scale]):
        return _norm_kernel(grads, grad_scale)
    is_double = any(grad.dtype in (torch.float64, torch.complex128) for grad in grads)
    dtype = torch.float64 if is_double else torch.float32
    return torch.empty((), dtype=dtype, device=grads[0].device if grads else "cpu")


def _register(library: torch.library.Library, op: str, kernel: Any, fake: Any) -> None:
    library.impl(op, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(add_op_namespace_prefix(op), fake, lib=library)
    # Nothing here is differentiable, and the library deals with lazy tensors itself.
    for key in ("Autograd", "Conjugate", "Negative", "ZeroTensor"):
        library.impl(op, torch.library.fallthrough_kernel, key)


# A second copy of the same build shares the first one's ops.
if not has_kernel(add_op_namespace_prefix("step"), "Meta"):
    _library = torch.library.Library(add_op_namespace_prefix("").rstrip(":"), "FRAGMENT")
    _register(_library, "step", _step_kernel, _fake_step)
    _register(_library, "grad_norm", _norm_kernel, _fake_norm)
