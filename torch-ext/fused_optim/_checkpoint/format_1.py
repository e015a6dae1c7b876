"""Brings the state of a parameter from checkpoint format 1 to format 2. No value changes."""

from __future__ import annotations

import itertools
import re

import torch
from torch import Tensor

from .. import _dtensor
from .._rules import BLOCK_LAYOUT, BLOCK_SIZE, RESIDUAL, Rule
from .._state import blocks, master
from .._torch_internals import local, spec_of
from .._types import Entry


def _scale_of_each_element(
    scales: Tensor, shape: torch.Size, order: list[int], cuts: list[_dtensor.Cut]
) -> Tensor:
    """From whole scales, in which every shard has as many as the largest."""
    result = torch.empty(shape, dtype=scales.dtype, device="cpu")
    coordinates = list(itertools.product(*(range(cut.shards) for cut in cuts)))
    for coordinate, own in zip(coordinates, scales.cpu().chunk(len(coordinates))):
        shard = _dtensor.shard_at(result, cuts, coordinate).permute(order)
        if len(own) < blocks.block_count(shard.numel()) or len(scales) % len(coordinates):
            raise ValueError(f"expected a scale for each block, got {len(scales)}")
        shard.copy_(own.repeat_interleave(BLOCK_SIZE)[: shard.numel()].view(shard.shape))
    return torch.atleast_1d(result).unsqueeze(-1)


def _upgrade_blocks(entry: Entry, param: Tensor, rule: Rule) -> None:
    match = re.fullmatch(r"order=([\d,]*);shards=((?:\d+:\d+:\d+,?)*)", entry[BLOCK_LAYOUT])
    if not match:
        raise ValueError(f"{BLOCK_LAYOUT}: expected a layout, got {entry[BLOCK_LAYOUT]!r}")
    cuts = [_dtensor.Cut(*map(int, cut.split(":"))) for cut in match[2].split(",") if cut]
    entry[BLOCK_LAYOUT] = blocks.new_layout(
        [int(d) for d in match[1].split(",") if d], param.numel()
    )
    order = blocks.order_in(entry[BLOCK_LAYOUT], param)
    for state in rule.moments:
        if state.key in entry:
            entry[state.codes] = entry.pop(state.key)
        scales = entry.get(state.scales)
        if not isinstance(scales, Tensor) or scales.dim() != 1:
            continue
        if spec_of(scales) is None and (cuts or spec_of(param) is not None):
            entry[state.scales] = _scale_of_each_element(scales, param.shape, order, cuts)
        elif cuts != _dtensor.cuts_of(param):
            raise ValueError(
                "sharded 8-bit states of format 1 load only on the sharding that saved them: "
                f"expected {_dtensor.cuts_of(param)}, got {cuts}"
            )
        elif spec_of(scales) is not None:
            entry[state.scales] = local(scales)[: blocks.block_count(local(param).numel())]


def upgrade(entry: Entry, param: Tensor, rule: Rule) -> Entry:
    upgraded = dict(entry)
    if isinstance(entry.get(BLOCK_LAYOUT), str):
        _upgrade_blocks(upgraded, param, rule)
    if getattr(entry.get(RESIDUAL), "dtype", None) == torch.int16:
        residual = entry[RESIDUAL]
        upgraded[RESIDUAL] = _dtensor.like(
            residual, master.as_bytes(local(residual)), (*residual.shape, 2)
        )
    return upgraded
