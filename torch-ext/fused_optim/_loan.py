"""Lends plain tensors to an op, which spares them the dispatcher's boxing.

csrc/ops/loan.cpp is the other half. docs/architecture.md says what this assumes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from ._ops import ops

# An op takes its id(). It keeps the tensors alive, and must itself outlive the call.
Loan = tuple[tuple[Tensor, ...], ...]

_are_plain = ops.are_plain.default
_PLAIN_TYPES = (id(Tensor), id(torch.nn.Parameter))


class _PlainKeys(NamedTuple):
    """The dispatch keys under which the dispatcher only passes a call on."""

    of_thread: int
    of_tensors: tuple[int, ...]


def _key_bits(*names: str) -> int:
    bits = 0
    for name in names:
        bits |= torch.DispatchKeySet(getattr(torch.DispatchKey, name)).raw_repr()
    return bits


@cache
def _plain_keys() -> _PlainKeys:
    return _PlainKeys(
        _key_bits("BackendSelect", "ADInplaceOrView"),
        tuple(
            _key_bits(backend, "ADInplaceOrView", f"Autograd{backend}", f"Autocast{backend}")
            for backend in ("CPU", "CUDA")
        ),
    )


@cache
def _keys_word() -> int:
    """Where a tensor holds its dispatch keys; -1 if this torch lays tensors out in another way."""
    empty = partial(torch.empty, 1, dtype=torch.float32, device="cpu")
    samples = (empty(), torch.nn.Parameter(empty()), torch.inference_mode()(empty)())
    keys = [torch._C._dispatch_keys(sample).raw_repr() for sample in samples]
    return int(ops.find_dispatch_keys(samples, id(samples), keys))


def lend(*lists: Sequence[Tensor]) -> Loan | None:
    """None if the dispatcher has work to do: for a tensor that is not plain, a mode or a tracer."""
    # An object that is no tensor has a __torch_function__ only under a mode.
    if torch.compiler.is_compiling() or has_torch_function_unary(None):
        return None
    try:
        plain = _plain_keys()
        if torch._C._dispatch_tls_local_include_set().raw_repr() != plain.of_thread:
            return None
        word = _keys_word()
    except AttributeError:  # a later torch may drop these private names
        return None
    loan = tuple(map(tuple, lists))
    return loan if word >= 0 and _are_plain(id(loan), word, _PLAIN_TYPES, plain.of_tensors) else None
