"""8-bit moments: a code for each element, and a scale for each block of a rank's own elements."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _dtensor, _native
from .._rules import BLOCK_LAYOUT, BLOCK_SIZE, Rule, State
from .._torch_internals import local
from .._types import Entry


def block_count(elements: int) -> int:
    return -(-elements // BLOCK_SIZE)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def new_layout(order: Sequence[int], elements: int) -> Tensor:
    """Strides do not survive every copy of a tensor, so the state records what its blocks are:
    the dimensions from outermost to innermost, and the number of elements."""
    return torch.tensor([*order, elements], dtype=torch.int64, device="cpu")


def order_in(layout: object, param: Tensor) -> list[int]:
    is_integers = isinstance(layout, Tensor) and layout.dtype == torch.int64 and layout.dim() == 1
    numbers: list[int] = layout.tolist() if isinstance(layout, Tensor) and is_integers else []
    if not numbers or sorted(numbers[:-1]) != list(range(param.dim())):
        raise ValueError(f"{BLOCK_LAYOUT}: expected one for {param.dim()} dimensions, got {layout}")
    if numbers[-1] not in (param.numel(), local(param).numel()):
        raise ValueError(
            f"{BLOCK_LAYOUT}: expected blocks of {param.numel()} elements, got {numbers[-1]}"
        )
    return numbers[:-1]


def empty_codes(param: Tensor, order: Sequence[int], device: torch.device | str) -> Tensor:
    return torch.empty_permuted(local(param).shape, [*order], dtype=torch.int8, device=device)


def create(rule: Rule, param: Tensor, moments: Sequence[State], device: torch.device) -> Entry:
    """Zero moments, whose blocks follow the parameter's memory."""
    if not moments:
        return {}
    shard, order = local(param), list(range(param.dim()))
    if shard is param and not (shard.is_contiguous() or rule.factored_moments):
        order.sort(key=shard.stride, reverse=True)
    entry, blocks = {BLOCK_LAYOUT: new_layout(order, shard.numel())}, block_count(shard.numel())
    for state in moments:
        entry[state.codes] = _dtensor.like(param, empty_codes(param, order, device).zero_())
        entry[state.scales] = torch.zeros(blocks, dtype=torch.float32, device=device)
    return entry


def _empties(count: int, length: int, dtype: torch.dtype) -> list[Tensor]:
    return [torch.empty(length, dtype=dtype, device="cpu") for _ in range(count)]


def _flat(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # `to` would keep a tensor's subclass, which the library cannot read.
    return torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor)


def pack(rule: Rule, param: Tensor, values: dict[State, Tensor], device: torch.device) -> Entry:
    """New 8-bit moments with the local `values`, rounded to nearest."""
    entry = create(rule, param, list(values), device)
    order, elements = order_in(entry[BLOCK_LAYOUT], param), local(param).numel()
    flat = [_flat(value.permute(order), torch.float32) for value in values.values()]
    codes = _empties(len(flat), elements, torch.int8)
    scales = _empties(len(flat), block_count(elements), torch.float32)
    _native.convert_blocks(rule.name, rule.bits_of(values), flat, codes, scales, BLOCK_SIZE, True)
    for state, own_codes, own_scales in zip(values, codes, scales):
        local(entry[state.codes]).permute(order).copy_(own_codes.view(flat[0].shape))
        entry[state.scales].copy_(own_scales)
    return entry


def unpack(
    rule: Rule,
    moments: list[State],
    codes: list[Tensor],
    scales: list[Tensor],
    order: list[int],
    block_size: int,
) -> list[Tensor]:
    """The float32 values of local codes, on the CPU."""
    flat = [_flat(own.permute(order), torch.int8) for own in codes]
    values = _empties(len(flat), flat[0].numel(), torch.float32)
    scales = [_flat(own, torch.float32) for own in scales]
    _native.convert_blocks(
        rule.name, rule.bits_of(moments), values, flat, scales, block_size, False
    )
    return [value.view(flat[0].shape).permute(inverse(order)) for value in values]
