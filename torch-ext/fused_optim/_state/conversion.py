"""Checks a parameter's state in whatever form it comes, and converts it to a group's layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _dtensor
from .._rules import AVERAGE, BLOCK_LAYOUT, BLOCK_SIZE, RESIDUAL, STEP, Rule, State
from .._torch_internals import local, spec_of
from .._types import Entry
from . import blocks, format_1, master, saved_scales
from .layout import Layout, for_each_row, new_counter, row_square_dtype, widened


def _is_there(entry: Entry, key: str) -> bool:
    return entry.get(key) is not None


def is_packed(entry: Entry) -> bool:
    return _is_there(entry, BLOCK_LAYOUT)


def has_saved_scales(entry: Entry) -> bool:
    """Live ones are flat."""
    return is_packed(entry) and any(
        getattr(value, "ndim", 0) > 1 for key, value in entry.items() if key.endswith("_scale")
    )


def moments_in(entry: Entry, rule: Rule) -> list[State]:
    return [s for s in rule.moments if _is_there(entry, s.codes if is_packed(entry) else s.key)]


def _has_one_per_row(value: Any, param: Tensor) -> bool:
    """For a real vector, that is the same as one for each element."""
    return isinstance(value, Tensor) and value.shape == param.shape[:1] and not value.is_complex()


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


def _check_scales(entry: Entry, state: State, param: Tensor, order: list[int]) -> None:
    scales = _expect_dense(state.scales, entry.get(state.scales))
    if scales.dim() == 1:  # as they are in a live state
        shard = local(param)
        _expect_like(entry, state.scales, shard, [blocks.block_count(shard.numel())], torch.float32)
    else:
        _expect_like(entry, state.scales, param, scales.shape, torch.float32)
        try:
            saved_scales.runs_of(scales, param, order)
        except ValueError as error:
            raise ValueError(f"{state.scales}: {error}") from None
    _expect_no_negatives(state.scales, scales)


def _own_part(key: str, value: Any, param: Tensor, rule: Rule, order: list[int]) -> Any:
    """A sharded parameter takes its part of a whole state."""
    if not isinstance(value, Tensor) or spec_of(value) is not None:
        return value
    if any(key == state.scales for state in rule.moments) and value.dim() > 1:
        return saved_scales.own_part(value, param, order)
    is_whole = key in rule.sharded_keys and value.shape[: param.dim()] == param.shape[: value.dim()]
    return (
        _dtensor.own_part(value, param)
        if is_whole and value.dim() >= min(param.dim(), 1)
        else value
    )


def step_in(entry: Entry) -> float:
    value = entry[STEP]
    is_number = isinstance(value, (int, float)) or (
        isinstance(value, Tensor) and value.numel() == 1
    )
    if not is_number or not 0 <= float(value) < math.inf:
        raise ValueError(f"{STEP}: expected a number >= 0, got {value!r}")
    return float(value)


def checked(entry: Entry, param: Tensor, rule: Rule) -> Entry:
    """The entry in today's format. It refuses one that `convert` could misread."""
    entry = format_1.upgrade(entry, param, rule)
    packed = is_packed(entry) or any(state.codes in entry for state in rule.moments)
    required = [STEP, *[BLOCK_LAYOUT] * packed]
    required += [s.codes if packed else s.key for s in rule.moments if not s.only_with]
    if not all(_is_there(entry, key) for key in required):
        raise ValueError(f"expected the state {required}, got {list(entry)}")
    step_in(entry)

    order = blocks.order_in(entry[BLOCK_LAYOUT], param) if packed else []
    if spec_of(param) is not None:
        entry = {key: _own_part(key, value, param, rule, order) for key, value in entry.items()}
    for state in moments_in(entry, rule):
        if packed:
            _expect_like(entry, state.codes, param, param.shape, torch.int8)
            _check_scales(entry, state, param, order)
            if _is_there(entry, state.key) and entry[state.key].numel() > 0:
                raise ValueError(f"{state.key}: expected none beside 8-bit states, got a tensor")
        else:
            is_per_row = state.per_row_with and _has_one_per_row(entry[state.key], param)
            like = (param.real, param.shape[:1]) if is_per_row else (param, param.shape)
            _expect_like(entry, state.key, *like, None)
            if state.is_squared:
                _expect_no_negatives(state.key, entry[state.key])
    if _is_there(entry, RESIDUAL):
        _expect_like(entry, RESIDUAL, param, (*param.shape, 2), torch.uint8)
    if _is_there(entry, AVERAGE):
        _expect_like(entry, AVERAGE, param, param.shape, None)
    for state in rule.states:
        if state.counts_rows and _is_there(entry, state.key):
            _expect_like(entry, state.key, param.real, param.shape[:1], None)
            _expect_no_negatives(state.key, entry[state.key])
    return entry


class Conversion:
    """Makes the tensors of one parameter's state. It changes none that it is given."""

    def __init__(self, param: Tensor, layout: Layout, may_keep: Callable[[Tensor], bool]) -> None:
        """A tensor that has the right form is used as it is, if `may_keep` agrees."""
        self.param, self.shard, self.layout, self.may_keep = param, local(param), layout, may_keep
        self.device = layout.device_for(param)

    def convert(self, entry: Entry, keeps_float32: bool = True) -> Entry:
        """`entry` is `checked`. What the layout needs and it lacks starts afresh. Nothing is
        pinned yet."""
        param, layout, rule = self.param, self.layout, self.layout.rule
        found = moments_in(entry, rule)
        # The counter tells a rule whether its moments are new.
        step = step_in(entry) if found or not layout.moments else 0
        result = {STEP: new_counter(param, step), **self._moments(entry, found, keeps_float32)}

        # A model may be in float32 for a moment, and its residuals are still good afterwards.
        if layout.has_residual(param) or (layout.master_weights and _is_there(entry, RESIDUAL)):
            result[RESIDUAL] = self._residual(entry.get(RESIDUAL))
        if _is_there(entry, AVERAGE):
            result[AVERAGE] = self._like_param(local(entry[AVERAGE]), widened(param))
        elif layout.averages:
            result[AVERAGE] = master.exact_weight(param, entry.get(RESIDUAL), self.device)
        for state in rule.states:
            if state.counts_rows and _is_there(entry, state.key):
                form = torch.empty(self.shard.shape[:1], dtype=torch.float32, device="meta")
                rows = self._in_form(local(entry[state.key]), form)
                result[state.key] = _dtensor.like(param, rows, param.shape[:1])
            elif state == layout.row_steps:
                result[state.key] = for_each_row(param, step)
        return {**result, **{k: v for k, v in entry.items() if k not in rule.state_keys}}

    def _in_form(self, value: Tensor, form: Tensor) -> Tensor:
        """`value` on the state's device, with the dtype and strides of the meta `form`."""
        wanted = form.dtype, form.stride(), self.device
        if (value.dtype, value.stride(), value.device) == wanted and self.may_keep(value):
            return value.detach()
        return torch.empty_like(form, device=self.device).copy_(value.detach())

    def _like_param(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        form = torch.empty_like(self.shard, dtype=dtype, device="meta")
        return _dtensor.like(self.param, self._in_form(value, form))

    def _residual(self, pairs: Tensor | None) -> Tensor:
        if pairs is None:
            return master.new_residual(self.param, self.device)
        form = master.as_bytes(torch.empty_like(self.shard, dtype=torch.int16, device="meta"))
        return master.like_residual(self.param, self._in_form(local(pairs), form))

    def _moments(self, entry: Entry, found: list[State], keeps_float32: bool) -> Entry:
        param, layout = self.param, self.layout
        # A moment whose option is off for now is kept.
        wanted = max(found, layout.moments, key=len)
        if not (is_packed(entry) and found):
            values = {state: local(entry[state.key]) for state in found}
        else:
            order = blocks.order_in(entry[BLOCK_LAYOUT], param)
            codes = [local(entry[state.codes]) for state in found]
            scales, block_size = self._scales([entry[state.scales] for state in found], order)
            if layout.is_packed and found == wanted and block_size == BLOCK_SIZE:
                return self._same_blocks(found, codes, scales, order)
            values = dict(zip(found, blocks.unpack(layout.rule, codes, scales, order, block_size)))
            keeps_float32 = False

        zero = torch.zeros((), dtype=param.dtype, device="cpu").expand(self.shard.shape)
        values = {state: values.get(state, zero) for state in wanted}
        if layout.is_packed and values:
            return blocks.pack(layout.rule, param, values, self.device)
        # The first moment tells the dtype of the others, which may have been per row.
        found_dtype = next((value.dtype for value in values.values() if keeps_float32), None)
        return {
            state.key: self._moment(state, value, found_dtype, keeps_float32)
            for state, value in values.items()
        }

    def _moment(
        self, state: State, value: Tensor, first: torch.dtype | None, keeps_float32: bool
    ) -> Tensor:
        param, shard = self.param, self.shard
        was_per_row = bool(state.per_row_with) and _has_one_per_row(value, shard)
        if state == self.layout.row_squares:
            form = torch.empty(shard.shape[:1], dtype=row_square_dtype(param), device="meta")
            if not was_per_row:
                parts = torch.view_as_real(value) if value.is_complex() else value
                value = parts.flatten(min(shard.dim(), 1)).mean(-1, dtype=form.dtype)
            return _dtensor.like(param, self._in_form(value, form), param.shape[:1])
        found = first if was_per_row else value.dtype if keeps_float32 else None
        if was_per_row:
            value = value[(..., *[None] * (shard.dim() - value.dim()))].expand(shard.shape)
            value = value * (1 + 1j) if shard.is_complex() else value
        return self._narrowed(state, value, self.layout.moment_dtype(param, found))

    def _narrowed(self, state: State, value: Tensor, dtype: torch.dtype) -> Tensor:
        """As in the kernels, a squared moment that is not zero never becomes zero."""
        if state.is_squared and value.dtype != dtype and not value.is_complex():
            limits = torch.finfo(dtype)
            value = torch.where(value > 0, value.clamp(min=limits.tiny * limits.eps), value)
        return self._like_param(value, dtype)

    def _scales(self, given: list[Tensor], order: list[int]) -> tuple[list[Any], int]:
        """Scales for this rank's blocks if the given ones have any; else for single elements."""
        own = [
            s if s.dim() == 1 else saved_scales.for_own_blocks(s, self.param, order) for s in given
        ]
        if all(scales is not None for scales in own):
            return own, BLOCK_SIZE
        return [saved_scales.for_each_element(s, self.param, order) for s in given], 1

    def _same_blocks(
        self, moments: list[State], codes: list[Tensor], scales: list[Tensor], order: list[int]
    ) -> Entry:
        entry = {BLOCK_LAYOUT: blocks.new_layout(order, self.shard.numel())}
        for state, own_codes, own_scales in zip(moments, codes, scales):
            shard = self._in_form(own_codes, blocks.empty_codes(self.param, order, "meta"))
            entry[state.codes] = _dtensor.like(self.param, shard)
            form = torch.empty(own_scales.shape, dtype=torch.float32, device="meta")
            entry[state.scales] = self._in_form(own_scales, form)
        return entry
