"""Brings the state of a parameter from checkpoint format 1 to format 2. No value changes."""

from __future__ import annotations

import re

import torch
from torch import Tensor

from .. import _dtensor
from .._rules import BLOCK_LAYOUT, RESIDUAL, Rule
from .._torch_internals import local, spec_of
from .._types import Entry
from . import blocks, master


def _has_int16_residual(entry: Entry) -> bool:
    return getattr(entry.get(RESIDUAL), "dtype", None) == torch.int16


def is_format_1(entry: Entry) -> bool:
    """The formats differ only in residuals and 8-bit moments."""
    return isinstance(entry.get(BLOCK_LAYOUT), str) or _has_int16_residual(entry)


def _sharding_text(param: Tensor) -> str:
    spec = spec_of(param)
    parts = [(spec.placements[d], spec.mesh.size(d)) for d in _dtensor.sharded_dims(spec)]
    return ",".join(f"{p.dim}:{count}:{getattr(p, 'split_factor', 1)}" for p, count in parts)


def _upgrade_blocks(entry: Entry, param: Tensor, rule: Rule) -> None:
    match = re.fullmatch(r"order=([\d,]*);shards=(.*)", entry[BLOCK_LAYOUT])
    if not match:
        raise ValueError(f"{BLOCK_LAYOUT}: expected a layout, got {entry[BLOCK_LAYOUT]!r}")
    if match[2] != _sharding_text(param):
        raise ValueError(
            "8-bit states of format 1 load only on the sharding that saved them: expected "
            f"shards={_sharding_text(param)!r}, got shards={match[2]!r}"
        )
    elements = local(param).numel()
    entry[BLOCK_LAYOUT] = blocks.new_layout([int(d) for d in match[1].split(",") if d], elements)
    for state in rule.moments:
        if state.key in entry:
            entry[state.codes] = entry.pop(state.key)
        # Every shard had as many scales as the largest.
        if spec_of(entry.get(state.scales)) is not None:
            entry[state.scales] = local(entry[state.scales])[: blocks.block_count(elements)]


def upgrade(entry: Entry, param: Tensor, rule: Rule) -> Entry:
    upgraded = dict(entry)
    if isinstance(entry.get(BLOCK_LAYOUT), str):
        _upgrade_blocks(upgraded, param, rule)
    if _has_int16_residual(entry):
        residual = entry[RESIDUAL]
        upgraded[RESIDUAL] = master.like_residual(residual, master.as_bytes(local(residual)))
    return upgraded
