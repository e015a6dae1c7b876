"""Lends an op its arguments, which spares plain tensors the dispatcher's boxing.

csrc/ops/loan.cpp is the other half. docs/architecture.md says what this assumes.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from ._ops import ops


class _Plain(NamedTuple):
    """What tells a tensor that the dispatcher would only pass on."""

    keys_word: int
    tensor_type: int
    parameter_type: int
    cpu_keys: int
    cuda_keys: int


@cache
def _key_bits(*names: str) -> int:
    bits = 0
    for name in names:
        bits |= torch.DispatchKeySet(getattr(torch.DispatchKey, name)).raw_repr()
    return bits


@cache
def _plain() -> _Plain | None:
    """None if this torch lays out its tensors in another way."""
    empty = partial(torch.empty, 1, dtype=torch.float32, device="cpu")
    samples = [empty(), torch.nn.Parameter(empty()), torch.inference_mode()(empty)()]
    keys = [torch._C._dispatch_keys(sample).raw_repr() for sample in samples]
    word = ops.find_dispatch_keys(samples, list(map(id, samples)), keys)
    cpu, cuda = (
        _key_bits(backend, "ADInplaceOrView", f"Autograd{backend}", f"Autocast{backend}")
        for backend in ("CPU", "CUDA")
    )
    return _Plain(word, id(Tensor), id(torch.nn.Parameter), cpu, cuda) if word >= 0 else None


def _is_watched() -> bool:
    """Whether a mode, a tracer or a transform wants to see this thread's ops."""
    return (
        torch.compiler.is_compiling()
        # Only under a mode does None have a __torch_function__.
        or has_torch_function_unary(None)
        or torch._C._dispatch_tls_local_include_set().raw_repr()
        != _key_bits("BackendSelect", "ADInplaceOrView")
    )


def call_lent(op: Any, lists: Iterable[Sequence[Any]], optionals: Iterable[Tensor | None]) -> Any:
    """`op(*lists, *optionals)`, or True if that has no result. None if it must be dispatched."""
    try:
        plain = None if _is_watched() else _plain()
    except AttributeError:  # a later torch may drop a private name
        return None
    if plain is None:
        return None
    # Copies, which keep the tensors alive whatever other threads do to the lists.
    loan = (plain, *map(tuple, lists), *[() if t is None else (t,) for t in optionals])
    return op.overloadpacket.lent(id(loan))
