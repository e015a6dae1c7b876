"""8-bit states on the Python side: their tensors, and conversion to and from float32."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _dtensor
from ._ops import ops

BLOCK_SIZE = 128
LAYOUT_KEY = "block_layout"


def scale_key(key: str) -> str:
    return f"{key}_scale"


def _block_count(elements: int) -> int:
    return -(-elements // BLOCK_SIZE)


def create(param: Tensor, keys: Sequence[str], order: list[int] | None = None) -> dict[str, Any]:
    """Zero states whose blocks run through the dimensions in `order`, by default the parameter's.

    Strides and sharding do not survive every way of saving, so the state records both.
    """
    shard = _dtensor.local(param)
    if order is None:
        order = list(range(shard.dim()))
        if shard is param and not shard.is_contiguous():
            order.sort(key=shard.stride, reverse=True)
    layout = f"order={','.join(map(str, order))};shards={_dtensor.sharding_text(param)}"
    entry: dict[str, Any] = {LAYOUT_KEY: layout}
    blocks = _block_count(_dtensor.largest_shard(param))
    for key in keys:
        codes = torch.empty_permuted(shard.shape, order, dtype=torch.int8, device=shard.device)
        scales = torch.zeros(blocks, dtype=torch.float32, device=shard.device)
        entry[key] = _dtensor.like(param, codes.zero_())
        entry[scale_key(key)] = _dtensor.per_shard(param, scales)
    return entry


def order_in(layout: object, param: Tensor) -> list[int]:
    """The order of dimensions in a recorded layout. Refuses one that is not for this parameter."""
    match = re.fullmatch(r"order=([\d,]*);shards=(.*)", str(layout))
    order = [int(d) for d in match[1].split(",") if d] if match else []
    if not match or sorted(order) != list(range(param.dim())):
        raise ValueError(
            f"{LAYOUT_KEY}: expected a layout for {param.dim()} dimensions, got {layout!r}"
        )
    if match[2] != _dtensor.sharding_text(param):
        raise ValueError(
            f"8-bit states load only on the sharding that saved them: expected "
            f"shards={_dtensor.sharding_text(param)!r}, got shards={match[2]!r}"
        )
    return order


def _convert(
    keys: Sequence[str],
    values: list[Tensor],
    codes: list[Tensor],
    scales: list[Tensor],
    packs: bool,
) -> None:
    ops.convert_blocks(values, codes, scales, [int(key.endswith("_sq")) for key in keys], packs)


def _empties(count: int, length: int, dtype: torch.dtype) -> list[Tensor]:
    return [torch.empty(length, dtype=dtype, device="cpu") for _ in range(count)]


def pack(values: dict[str, Tensor], entry: dict[str, Any], order: list[int]) -> None:
    """Rounds local `values` into the codes and scales of `entry`."""
    flat = [
        value.permute(order).to("cpu", torch.float32, copy=True).contiguous()
        for value in values.values()
    ]
    codes = _empties(len(flat), flat[0].numel(), torch.int8)
    scales = _empties(len(flat), _block_count(flat[0].numel()), torch.float32)
    _convert(list(values), flat, codes, scales, packs=True)
    for key, own_codes, own_scales in zip(values, codes, scales):
        _dtensor.local(entry[key]).permute(order).copy_(own_codes.view(flat[0].shape))
        _dtensor.local(entry[scale_key(key)])[: len(own_scales)].copy_(own_scales)


def unpack(entry: dict[str, Any], keys: Sequence[str], order: list[int]) -> dict[str, Tensor]:
    """The local float32 values of `entry`, on the CPU."""
    codes = [_dtensor.local(entry[key]).permute(order).cpu().contiguous() for key in keys]
    blocks = _block_count(codes[0].numel())
    scales = [_dtensor.local(entry[scale_key(key)])[:blocks].cpu() for key in keys]
    values = _empties(len(keys), codes[0].numel(), torch.float32)
    _convert(keys, values, codes, scales, packs=False)
    inverse = [order.index(d) for d in range(len(order))]
    return {key: value.view(codes[0].shape).permute(inverse) for key, value in zip(keys, values)}
