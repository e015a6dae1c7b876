"""Where a state's memory is. A tensor subclass may wrap other tensors, and have none of its own."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _dtensor
from .._torch_internals import local


def address_of(tensor: Tensor) -> int:
    """Zero for a tensor without memory of its own."""
    try:
        storage = local(tensor).untyped_storage()
        # A fake tensor's is on the meta device, and warns if it is asked.
        return 0 if storage.device.type == "meta" else storage.data_ptr()
    except RuntimeError:
        return 0


def tensors_in(entries: Iterable[Any]) -> list[Tensor]:
    values = (value for entry in entries if isinstance(entry, dict) for value in entry.values())
    return [value for value in values if isinstance(value, Tensor)]


def addresses(entries: Iterable[Any]) -> set[int]:
    return set(map(address_of, tensors_in(entries))) - {0}


def unwrapped(value: Any) -> Any:
    """A plain copy of a wrapping tensor, such as torchao's 8-bit state. It may be four times as
    large, so it is on the CPU. Anything else stays as it is."""
    shard = local(value)
    is_dense = isinstance(shard, Tensor) and shard.layout == torch.strided and not shard.is_meta
    if not is_dense or type(shard) is Tensor or address_of(shard):
        return value
    copy = torch.empty(shard.shape, dtype=shard.dtype, device="cpu").copy_(shard)
    return _dtensor.like(value, copy, value.shape)
