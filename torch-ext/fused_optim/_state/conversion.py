"""Converts a parameter's checked state to the forms that its group asks for."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._rules import BLOCK_SIZE, STEP, State
from .._torch_internals import local
from .._types import Entry
from . import blocks, runs
from .checks import has_one_per_row, is_packed, moments_in, step_in
from .schema import Schema, new_counter, placed


def _in_extent(state: State, value: Tensor, shard: Tensor, dtype: torch.dtype) -> Tensor:
    """A row's value is the mean of its elements', and theirs are the row's."""
    if (state.extent == "row") == has_one_per_row(value, shard):
        return value
    if state.extent == "row":
        parts = torch.view_as_real(value) if value.is_complex() else value
        return parts.flatten(min(shard.dim(), 1)).mean(-1, dtype=dtype)
    value = value[(..., *[None] * (shard.dim() - value.dim()))].expand(shard.shape)
    return value * (1 + 1j) if shard.is_complex() else value


class Conversion:
    """Makes the tensors of one parameter's state. It changes none that it is given."""

    def __init__(
        self, param: Tensor, schema: Schema, may_keep: Callable[[Tensor], bool] = lambda _: True
    ) -> None:
        """A tensor that has the right form is used as it is, if `may_keep` agrees."""
        self.param, self.schema, self.may_keep = param, schema, may_keep

    def convert(self, entry: Entry, keeps_float32: bool = True) -> Entry:
        """What the schema needs and the entry lacks starts afresh. Nothing is pinned yet."""
        param, schema, rule = self.param, self.schema, self.schema.rule
        found, wanted = moments_in(entry, rule), schema.states_for(param, entry)
        schema.refuse_what_is_not_built(param)
        moments = [state for state in wanted if state.is_moment]
        # The counter tells a rule whether its moments are new.
        result = {STEP: new_counter(param, step_in(entry) if found or not schema.moments else 0)}
        values = {s.key: local(entry[s.key]) for s in wanted if entry.get(s.key) is not None}

        if is_packed(entry) and found:
            order, block_size = blocks.order_of(entry, param, rule), BLOCK_SIZE
            codes = [local(entry[state.codes]) for state in found]
            scales = [entry[state.scales] for state in found]
            if not rule.by_rows:
                scales, block_size = runs.flat(scales, param, order)
            scales = list(map(local, scales))
            is_in_order = schema.takes_order(order, param)
            if schema.is_packed and found == moments and block_size == BLOCK_SIZE and is_in_order:
                result.update(self._same_blocks(found, codes, scales, order))
            else:
                decoded = blocks.unpack(rule, found, codes, scales, order, block_size)
                values.update({state.key: value for state, value in zip(found, decoded)})
            keeps_float32 = False
        # A moment may have been one for each row, under the same key.
        has_values = [*found, *(s for s in wanted if rule.has_two_extents(s) and s.key in values)]
        if schema.is_packed and moments and not is_packed(result):
            given = {
                state: _in_extent(state, values[state.key], local(param), torch.float32)
                if state in has_values
                else torch.full((), schema.start_of(state), device="cpu").expand(local(param).shape)
                for state in moments
            }
            result.update(blocks.pack(rule, param, given, schema.new_blocks(param, moments)))

        for state in (own for own in wanted if not (schema.is_packed and own.is_moment)):
            if state.key not in values or (state.is_moment and state not in has_values):
                shard = schema.first_value(state, param, entry)
            else:
                # The first moment tells the dtype of one that may have been per row.
                first = moments[0] if moments and rule.has_two_extents(state) else state
                model = values.get(first.key, values[state.key])
                shard = self._fitted(
                    state, values[state.key], model.dtype if keeps_float32 else None
                )
            result[state.key] = placed(state, param, shard)
        return {**result, **{k: v for k, v in entry.items() if k not in rule.state_keys}}

    def _fitted(self, state: State, value: Tensor, found: torch.dtype | None) -> Tensor:
        form = self.schema.form(state, self.param, found)
        if self.schema.rule.has_two_extents(state):
            value = _in_extent(state, value, local(self.param), form.dtype)
        # As in the kernels, a squared moment that is not zero never becomes zero.
        if state.kind == "squared" and value.dtype != form.dtype and not value.is_complex():
            limits = torch.finfo(form.dtype)
            value = torch.where(value > 0, value.clamp(min=limits.tiny * limits.eps), value)
        return self._in_form(value, form, state.extent)

    def _in_form(self, value: Tensor, form: Tensor, extent: str = "element") -> Tensor:
        """`value` on the state's device, with the dtype and strides of the meta `form`."""
        device = self.schema.device_for(self.param, extent)
        is_right = (value.dtype, value.stride(), value.device) == (
            form.dtype,
            form.stride(),
            device,
        )
        if is_right and self.may_keep(value):
            return value.detach()
        return torch.empty_like(form, device=device).copy_(value.detach())

    def _same_blocks(
        self, moments: list[State], codes: list[Tensor], scales: list[Tensor], order: list[int]
    ) -> Entry:
        of_codes = blocks.empty_codes(self.param, order, "meta")
        of_scales = torch.empty(scales[0].shape, dtype=torch.float32, device="meta")
        parts = {
            state: (self._in_form(own_codes, of_codes), self._in_form(own_scales, of_scales))
            for state, own_codes, own_scales in zip(moments, codes, scales)
        }
        return blocks.assemble(self.schema.rule, self.param, order, parts)
