"""The scales of 8-bit moments in a checkpoint, where their shape must not depend on the sharding.

A live block is a stretch of one rank's elements, so it begins and ends anywhere. A checkpoint
cuts the parameter into *runs* that no usual sharding divides, and gives each run the scales of
the blocks that it touches. Whoever gets a run can decode it. docs/checkpoint-format.md has more.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _dtensor
from .._rules import BLOCK_LAYOUT, BLOCK_SIZE, Rule
from .._torch_internals import local
from .._types import Entry
from . import blocks

# A row has this many runs, for tensor parallelism over 2, 4 or 8 ranks.
_RUNS_IN_A_ROW = 8
# Up to this many elements, short runs are worth their bytes.
_SMALL = 2**18
# A tensor of three or more dimensions is a filter if its last one is narrower than this.
_FILTER_WIDTH = 32


class Runs(NamedTuple):
    row_dims: int  # the dimensions before these runs
    length: int

    @property
    def has_offsets(self) -> bool:
        """Whether a run can begin inside a block and end inside another."""
        return self.length % BLOCK_SIZE != 0 and BLOCK_SIZE % self.length != 0

    @property
    def scales(self) -> int:
        return blocks.block_count(self.length - self.has_offsets) + self.has_offsets

    def shape(self, shape: torch.Size) -> tuple[int, ...]:
        in_a_row = math.prod(shape[self.row_dims :]) // self.length
        return (*shape[: self.row_dims], in_a_row, self.has_offsets + self.scales)


def _single_elements(param: Tensor) -> Runs:
    return Runs(max(param.dim() - 1, 0), 1)


def _usual_runs(param: Tensor) -> Runs:
    if param.numel() == 0 or (param.dim() < 2 and param.numel() <= _SMALL):
        return _single_elements(param)
    width, is_small = param.shape[-1], param.numel() <= _SMALL
    if param.dim() > 2 and width < _FILTER_WIDTH:
        return Runs(1, math.prod(param.shape[1:]))
    if width % _RUNS_IN_A_ROW == 0 and (width >= BLOCK_SIZE or is_small):
        return Runs(param.dim() - 1, width // _RUNS_IN_A_ROW)
    return _single_elements(param) if is_small else Runs(param.dim() - 1, width)


def _are_whole(runs: Runs, param: Tensor, order: list[int]) -> bool:
    """Whether each run is consecutive in the blocks' order, and on one rank."""
    in_a_row = runs.shape(param.shape)[-2]
    is_sharded_between_runs = all(
        dim < runs.row_dims or (dim == runs.row_dims == param.dim() - 1 and in_a_row % shards == 0)
        for dim, shards in _dtensor.shards_by_dim(param).items()
    )
    return is_sharded_between_runs and order[: runs.row_dims] == list(range(runs.row_dims))


def _spread(scales: Tensor, runs: Runs, elements: int) -> Tensor:
    """A row for each run, in the blocks' order."""
    if runs.length % BLOCK_SIZE == 0:
        return scales.view(-1, runs.scales)
    starts = torch.arange(0, elements, runs.length, device=scales.device)[:, None]
    first, last = starts // BLOCK_SIZE, (starts + runs.length - 1) // BLOCK_SIZE
    rows = scales[torch.minimum(first + torch.arange(runs.scales, device=scales.device), last)]
    return torch.cat([(starts % BLOCK_SIZE).float(), rows], 1) if runs.has_offsets else rows


def _spread_over_runs(scales: Tensor, param: Tensor, order: list[int]) -> Tensor:
    runs, shard = _usual_runs(param), local(param)
    if not _are_whole(runs, param, order):
        runs = _single_elements(param)
    rows = _spread(scales, runs, shard.numel())
    if runs.length == 1:
        rows = rows.view([shard.shape[d] for d in order]).permute(blocks.inverse(order))
    saved = rows.contiguous().view(runs.shape(shard.shape))
    return _dtensor.like(param, saved, runs.shape(param.shape))


def runs_of(saved: Tensor, param: Tensor, order: list[int], key: str = "scales") -> Runs:
    """Refuses scales of another shape."""
    usual = _usual_runs(param)
    for runs in (_single_elements(param), usual):
        if saved.shape == runs.shape(param.shape) and (
            runs.length == 1 or _are_whole(runs, param, order)
        ):
            return runs
    expected = usual if _are_whole(usual, param, order) else _single_elements(param)
    shape = list(expected.shape(param.shape))
    raise ValueError(f"{key}: expected shape {shape}, got {list(saved.shape)}")


def _rows(saved: Tensor, runs: Runs, param: Tensor, order: list[int]) -> Tensor:
    if runs.length == 1:
        return local(saved).reshape(local(param).shape).permute(order).reshape(-1, 1)
    return local(saved).reshape(-1, saved.shape[-1])


def _for_own_blocks(saved: Tensor, param: Tensor, order: list[int]) -> Tensor | None:
    """A scale for each of this rank's blocks, or None if the saved blocks were others."""
    runs, elements = runs_of(saved, param, order), local(param).numel()
    rows = _rows(saved, runs, param, order)
    if runs.length % BLOCK_SIZE == 0:
        return rows.reshape(-1)
    block = torch.arange(blocks.block_count(elements), device=rows.device)
    run = block * BLOCK_SIZE // runs.length
    scales = rows[run, runs.has_offsets + block - run * runs.length // BLOCK_SIZE]
    again = _spread(scales, runs, elements)
    return scales if torch.equal(again.view(torch.int32), rows.view(torch.int32)) else None


def _for_each_element(saved: Tensor, param: Tensor, order: list[int]) -> Tensor:
    """In the blocks' order, on the CPU."""
    runs = runs_of(saved, param, order)
    rows = _rows(saved, runs, param, order).cpu()
    place = torch.arange(runs.length, device="cpu").expand(len(rows), -1)
    if runs.has_offsets:
        place, rows = place + rows[:, :1].long(), rows[:, 1:]
    return rows.gather(1, place // BLOCK_SIZE).flatten()


def own_part(saved: Tensor, param: Tensor, order: list[int]) -> Tensor:
    """This rank's part of the whole scales of a DTensor, however that is sharded."""
    whole = torch.empty(param.shape, device="meta")
    runs = runs_of(saved, whole, order)
    if runs.length > 1 and not _are_whole(runs, param, order):
        scales = _for_each_element(saved, whole, order).view([param.shape[d] for d in order])
        saved = scales.permute(blocks.inverse(order)).unsqueeze(-1)
    return _dtensor.own_part(saved, param)


def flat(given: list[Tensor], param: Tensor, order: list[int]) -> tuple[list[Any], int]:
    """Live scales, and how many elements share each: a block, or one if the blocks were others."""
    own = [s if s.dim() == 1 else _for_own_blocks(s, param, order) for s in given]
    if all(scales is not None for scales in own):
        return own, BLOCK_SIZE
    return [_for_each_element(scales, param, order) for scales in given], 1


def by_runs(entry: Entry, param: Tensor, rule: Rule) -> Entry:
    """A checked entry of 8-bit moments, with shapes that do not depend on the sharding."""
    if rule.by_rows:
        return entry
    order = blocks.order_in(entry[BLOCK_LAYOUT], param)
    keys = [state.scales for state in rule.moments if state.codes in entry]
    # torch broadcasts a state only if all its tensors are on one device.
    device = local(entry[keys[0]]).device
    scales = {key: _spread_over_runs(entry[key], param, order) for key in keys}
    return {**entry, **scales, BLOCK_LAYOUT: blocks.new_layout(order, param.numel()).to(device)}
