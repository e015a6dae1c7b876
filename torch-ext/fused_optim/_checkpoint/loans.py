"""Checkpoints that share memory with the live state, and must keep their values all the same.

A GPU has no room for a second copy of the state, nor has the host for a second pinned one. But a
checkpoint is usually dropped before the next step. One that is still held then moves to the CPU.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor

from .._state import pinned
from .._state.storage import address_of
from .._torch_internals import local

# By address, the memory that some optimizer has put in a `state_dict`, and may still be stepping.
_live: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def is_scarce(tensor: Tensor) -> bool:
    """Whether it is worth sharing. Other memory is copied at once."""
    return not local(tensor).is_cpu or pinned.is_ours(tensor)


def mark_as_live(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if is_scarce(tensor) and (address := address_of(tensor)):
            _live[address] = local(tensor).untyped_storage()


def may_borrow(tensor: Tensor) -> bool:
    return is_scarce(tensor) and address_of(tensor) not in _live and not tensor.is_inference()


class Loans:
    def __init__(self) -> None:
        self._shared: list[weakref.ref[Tensor]] = []
        _all_loans.add(self)

    def add(self, tensors: Iterable[Tensor]) -> None:
        self._shared += [weakref.ref(local(tensor)) for tensor in tensors]

    def end(self, but: Collection[Tensor] = ()) -> None:
        """It comes before anything that writes to the state, or lets others do so."""
        if not self._shared:
            return
        held = [tensor for shared in self._shared if (tensor := shared()) is not None]
        staying = {id(local(tensor)) for tensor in but}
        for tensor in held:
            if id(tensor) not in staying:
                tensor.data = tensor.to("cpu", copy=True)
        self._shared = [weakref.ref(tensor) for tensor in held if id(tensor) in staying]

    def end_on_host(self) -> None:
        held = [tensor for shared in self._shared if (tensor := shared()) is not None]
        self.end(but=[tensor for tensor in held if not tensor.is_cpu])


def _end_host_loans() -> None:
    for loans in list(_all_loans):
        loans.end_on_host()


# A forked child shares pinned memory with its parent, and may be about to save a checkpoint in it.
# Were that memory private, each fork of a data loader would copy all of it.
_all_loans: weakref.WeakSet[Loans] = weakref.WeakSet()
os.register_at_fork(before=_end_host_loans)
