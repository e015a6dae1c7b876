"""Checks a parameter's state, live or from a checkpoint, against its rule's table."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _dtensor
from .._rules import BLOCK_LAYOUT, CODES, RESIDUAL, STEP, Rule, State
from .._torch_internals import local, spec_of
from .._types import Entry
from . import blocks, runs


def has_own_state(entry: Mapping[str, object] | None, rule: Rule) -> bool:
    """A wrapper may have put its own entries there before the first step."""
    return entry is not None and any(entry.get(key) is not None for key in rule.state_keys)


def is_packed(entry: Entry) -> bool:
    return entry.get(BLOCK_LAYOUT) is not None or not CODES.isdisjoint(entry)


def has_runs(entry: Entry) -> bool:
    """Whether its 8-bit scales are a checkpoint's. Live ones are flat."""
    scales = (value for key, value in entry.items() if key.endswith("_scale"))
    return BLOCK_LAYOUT in entry and any(getattr(value, "ndim", 0) > 1 for value in scales)


def key_in(entry: Entry, state: State) -> str:
    return state.codes if state.is_moment and is_packed(entry) else state.key


def moments_in(entry: Entry, rule: Rule) -> list[State]:
    return [state for state in rule.moments if entry.get(key_in(entry, state)) is not None]


def has_one_per_row(value: Any, param: Tensor) -> bool:
    """For a real vector, that is the same as one for each element."""
    return isinstance(value, Tensor) and value.shape == param.shape[:1] and not value.is_complex()


def step_in(entry: Entry) -> float:
    value = entry[STEP]
    is_number = isinstance(value, (int, float)) or (
        isinstance(value, Tensor) and value.numel() == 1
    )
    if not is_number or not 0 <= float(value) < math.inf:
        raise ValueError(f"{STEP}: expected a number >= 0, got {value!r}")
    return float(value)


def _expect_dense(key: str, value: object) -> Tensor:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta:
        raise ValueError(f"{key}: expected a dense tensor with data, got {type(value).__name__}")
    return value


def _expect_like(
    entry: Entry, key: str, param: Tensor, shape: Sequence[int], dtype: torch.dtype | None
) -> None:
    """Without `dtype`, any floats of the parameter's kind will do."""
    value = _expect_dense(key, entry[key])
    if value.shape != tuple(shape):
        raise ValueError(f"{key}: expected shape {list(shape)}, got {list(value.shape)}")
    if not _dtensor.placed_alike(value, param):
        expected, got = _dtensor.describe(param), _dtensor.describe(value)
        raise ValueError(f"{key}: expected {expected}, got {got}")
    is_float = value.is_complex() if param.is_complex() else value.is_floating_point()
    if value.dtype != dtype if dtype else not is_float:
        raise ValueError(f"{key}: expected dtype {dtype or param.dtype}, got {value.dtype}")


def _expect_no_negatives(key: str, value: Tensor) -> None:
    numbers = local(value).detach()
    if ((torch.view_as_real(numbers) if numbers.is_complex() else numbers) < 0).any():
        raise ValueError(f"{key}: expected no negative values, got some")


def _check_packed(entry: Entry, state: State, param: Tensor, rule: Rule, order: list[int]) -> None:
    _expect_like(entry, state.codes, param, param.shape, torch.int8)
    scales = _expect_dense(state.scales, entry.get(state.scales))
    if rule.by_rows:
        _expect_like(entry, state.scales, param, blocks.row_scales_shape(param), torch.float32)
    elif scales.dim() == 1:  # as they are in a live state
        shard = local(param)
        _expect_like(entry, state.scales, shard, [blocks.block_count(shard.numel())], torch.float32)
    else:
        _expect_like(entry, state.scales, param, scales.shape, torch.float32)
        runs.runs_of(scales, param, order, state.scales)
    _expect_no_negatives(state.scales, scales)
    if entry.get(state.key) is not None and entry[state.key].numel() > 0:
        raise ValueError(f"{state.key}: expected none beside 8-bit states, got a tensor")


def _check_values(entry: Entry, state: State, param: Tensor) -> None:
    like = param if state.extent == "element" else param.real
    like = like if state.is_sharded else local(like)
    dtype = torch.uint8 if state.key == RESIDUAL else None
    # Only the group tells how many long sides there are.
    is_any_length = state.extent == "long side"
    shape = (
        [torch.as_tensor(entry[state.key]).numel()] if is_any_length else state.shape_for(param, {})
    )
    _expect_like(entry, state.key, like, shape, dtype)
    if state.kind in ("squared", "count", "factored"):
        _expect_no_negatives(state.key, entry[state.key])


def _own_part(key: str, value: Any, param: Tensor, rule: Rule, order: list[int]) -> Any:
    """A sharded parameter takes its part of a whole state."""
    if not isinstance(value, Tensor) or spec_of(value) is not None:
        return value
    if any(key == state.scales for state in rule.moments) and value.dim() > 1:
        return (
            _dtensor.own_part(value, param) if rule.by_rows else runs.own_part(value, param, order)
        )
    is_whole = key in rule.sharded_keys and value.shape[: param.dim()] == param.shape[: value.dim()]
    return (
        _dtensor.own_part(value, param)
        if is_whole and value.dim() >= min(param.dim(), 1)
        else value
    )


def checked(entry: Entry, param: Tensor, rule: Rule) -> Entry:
    """The entry, with this rank's part of each state. It refuses one that could be misread."""
    packed = is_packed(entry)
    kept = [state for state in rule.states if state.is_kept_for(param)]
    always = [state for state in kept if state.option is None]
    # Of a state with two extents, the last that is there.
    either = [state for state in kept if rule.has_two_extents(state)]
    always += [s for s in either if entry.get(key_in(entry, s)) is not None][-1:] or either[:1]
    required = [STEP, *[BLOCK_LAYOUT] * (packed and not rule.by_rows)]
    required += {key_in(entry, state): True for state in always}
    if any(entry.get(key) is None for key in required):
        raise ValueError(f"expected the state {required}, got {list(entry)}")
    step_in(entry)

    order = blocks.order_of(entry, param, rule) if packed else []
    if spec_of(param) is not None:
        entry = {key: _own_part(key, value, param, rule, order) for key, value in entry.items()}
    for state in (own for own in kept if entry.get(key_in(entry, own)) is not None):
        if packed and state.is_moment:
            _check_packed(entry, state, param, rule, order)
        elif not rule.has_two_extents(state) or (
            (state.extent == "row") == has_one_per_row(entry.get(state.key), param)
        ):
            _check_values(entry, state, param)
    return entry
