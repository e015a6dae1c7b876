"""Keeps the rounding noise fresh for the functions that have no step counter.

The noise follows from the step, and their caller may always give the same one. So the library
counts, for each parameter, how often in a row that has happened. A caller that does count its steps
never repeats one, and its noise depends on nothing that is kept here.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .._state.pinned import is_capturing
from .._state.schema import is_16_bit
from .._state.storage import address_of

# By storage and offset, because `param.data` is a new tensor at every step.
_counts: WeakKeyDictionary[Any, dict[int, Tensor]] = WeakKeyDictionary()


def repeats_of(param: Tensor, *moments: Tensor) -> Tensor | None:
    """None if nothing is rounded, or if the library is going to refuse the parameter."""
    if not any(is_16_bit(tensor.dtype) for tensor in (param, *moments)) or not address_of(param):
        return None
    own, offset = _counts.setdefault(param.untyped_storage(), {}), int(param.storage_offset())
    if offset not in own:
        if is_capturing():
            raise RuntimeError(
                "a CUDA graph would start the rounding noise anew at every replay: "
                "take one step before capturing"
            )
        own[offset] = torch.zeros(2, dtype=torch.float64, device=param.device)
    return own[offset]
