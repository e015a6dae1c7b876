"""8-bit moments: a code for each element, and a scale for each block of a rank's own elements.

A rule that goes by rows begins a new block in each row, so its scales have rows too.
"""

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


def row_scales_shape(param: Tensor) -> tuple[int, int]:
    return param.shape[:1].numel(), block_count(param.shape[1:].numel())


def _width(rule: Rule, shape: torch.Size) -> int:
    """After so many elements a new block begins."""
    return shape[rule.by_rows :].numel()


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def new_layout(order: Sequence[int], elements: int) -> Tensor:
    """Strides do not survive every copy of a tensor, so the state records what its blocks are:
    the dimensions from outermost to innermost, and the number of elements."""
    return torch.tensor([*order, elements], dtype=torch.int64, device="cpu")


def order_in_memory(tensor: Tensor) -> list[int]:
    """Of its dimensions, the outermost first."""
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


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


def order_of(entry: Entry, param: Tensor, rule: Rule) -> list[int]:
    return list(range(param.dim())) if rule.by_rows else order_in(entry[BLOCK_LAYOUT], param)


def assemble(
    rule: Rule, param: Tensor, order: list[int], parts: dict[State, tuple[Tensor, Tensor]]
) -> Entry:
    """An entry with this rank's codes and scales."""
    entry = {} if rule.by_rows else {BLOCK_LAYOUT: new_layout(order, local(param).numel())}
    for state, (codes, scales) in parts.items():
        entry[state.codes] = _dtensor.like(param, codes)
        entry[state.scales] = (
            _dtensor.like(param, scales, row_scales_shape(param)) if rule.by_rows else scales
        )
    return entry


def empty_codes(param: Tensor, order: Sequence[int], device: torch.device | str) -> Tensor:
    return torch.empty_permuted(local(param).shape, [*order], dtype=torch.int8, device=device)


def create(
    rule: Rule, param: Tensor, moments: Sequence[State], device: torch.device, is_row_major: bool
) -> Entry:
    """Zero moments. Unless `is_row_major`, their blocks follow the parameter's memory."""
    shard, order = local(param), list(range(param.dim()))
    if shard is param and not (shard.is_contiguous() or is_row_major):
        order = order_in_memory(shard)
    shape = row_scales_shape(shard) if rule.by_rows else [block_count(shard.numel())]
    parts = {
        state: (
            empty_codes(param, order, device).zero_(),
            torch.zeros(shape, dtype=torch.float32, device=device),
        )
        for state in moments
    }
    return assemble(rule, param, order, parts) if moments else {}


def _empties(count: int, length: int, dtype: torch.dtype) -> list[Tensor]:
    return [torch.empty(length, dtype=dtype, device="cpu") for _ in range(count)]


def _flat(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # `to` would keep a tensor's subclass, which the library cannot read.
    return torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor)


def pack(rule: Rule, param: Tensor, values: dict[State, Tensor], entry: Entry) -> Entry:
    """Fills the new 8-bit moments of `entry` with the local `values`, rounded to nearest."""
    order, shape = order_of(entry, param, rule), local(param).shape
    flat = [_flat(value.permute(order), torch.float32) for value in values.values()]
    homes = [local(entry[state.scales]) for state in values]
    codes = _empties(len(flat), shape.numel(), torch.int8)
    scales = _empties(len(flat), homes[0].numel(), torch.float32)
    _native.convert_blocks(
        rule.name, rule.bits_of(values), flat, codes, scales, BLOCK_SIZE, _width(rule, shape), True
    )
    for state, home, own_codes, own_scales in zip(values, homes, codes, scales):
        local(entry[state.codes]).permute(order).copy_(own_codes.view(flat[0].shape))
        home.copy_(own_scales.view(home.shape))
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
    width = _width(rule, flat[0].shape)
    _native.convert_blocks(
        rule.name, rule.bits_of(moments), values, flat, scales, block_size, width, False
    )
    return [value.view(flat[0].shape).permute(inverse(order)) for value in values]
