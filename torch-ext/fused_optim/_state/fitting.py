"""Makes missing state, and brings live state in line with options that have changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._options import check_group
from .._rules import AVERAGE, BLOCK_LAYOUT, RESIDUAL, STEP, Rule, State
from .._torch_internals import is_fake
from .._types import Entry, Group
from . import pinned
from .checks import checked, has_own_state, has_runs, is_packed, key_in
from .conversion import Conversion
from .graphs import GraphMemory, graph_refusal
from .schema import Schema, explaining_shortage, is_16_bit, pinned_bytes

# A parameter's position among all, itself, its group, and that group's schema.
Member = tuple[int, Tensor, Group, Schema]


def parameter_name(groups: Sequence[Group], position: int) -> str:
    """By its name, if the optimizer was given `named_parameters()`."""
    for number, group in enumerate(groups):
        if position < len(group["params"]):
            names = group.get("param_names", ())
            known = repr(names[position]) if position < len(names) else position
            return f"parameter {known} of group {group.get('name', number)!r}"
        position -= len(group["params"])
    raise IndexError(position)


def _state_fits(state: State, entry: Entry, param: Tensor, schema: Schema) -> bool:
    value = entry.get(key_in(entry, state))
    if value is None or (state.is_moment and is_packed(entry)):
        return value is not None and schema.is_packed
    dtype, dims = getattr(value, "dtype", param.dtype), getattr(value, "ndim", 0)
    if schema.rule.has_two_extents(state):
        first = getattr(entry.get(schema.rule.moments[0].key), "dtype", dtype)
        if dims > 1 if state.extent == "row" else dims < param.dim() or dtype != first:
            return False
    wanted = schema.dtype(state, param, dtype)
    # A moment's dtype that no option explains is left for the step to refuse.
    is_explained = is_16_bit(dtype) or wanted != param.dtype or schema.state_dtype
    return dtype == wanted or (state.is_moment and not is_explained)


def _fits(entry: Entry, param: Tensor, schema: Schema) -> bool:
    """Whether the entry has the schema's keys and dtypes. The step checks the rest."""
    layout: Any = entry.get(BLOCK_LAYOUT)
    has_live_blocks = schema.rule.by_rows or (
        getattr(layout, "is_cpu", False)
        and not has_runs(entry)
        and (
            schema.takes_any_order
            or is_fake(layout)
            or schema.takes_order(layout[:-1].tolist(), param)
        )
    )
    return (
        entry.get(STEP) is not None
        and (schema.master_weights or RESIDUAL not in entry)
        and (has_live_blocks or not is_packed(entry))
        and all(_state_fits(s, entry, param, schema) for s in schema.states_for(param, entry))
        and not schema.misplaced(entry, param)
    )


def _was_widened(entry: Entry, param: Tensor, schema: Schema) -> bool:
    """Whether only the parameter has changed, as when a 16-bit model is evaluated in float32."""
    dtypes = (torch.bfloat16, torch.float16) if schema.state_dtype is None else ()
    earlier = (torch.empty(param.shape, dtype=dtype, device="meta") for dtype in dtypes)
    return not is_16_bit(param.dtype) and any(_fits(entry, own, schema) for own in earlier)


class Fitter(NamedTuple):
    """An optimizer's groups and state."""

    rule: Rule
    groups: list[Group]
    state: dict[Tensor, Entry]
    # Gives an entry from another library, or of an earlier format, today's keys.
    adopt: Callable[[Entry, Tensor, Group], Entry]
    graphs: GraphMemory

    def members(self) -> Iterator[Member]:
        position = -1
        for group in self.groups:
            schema = Schema(self.rule, group)
            for param in group["params"]:
                yield (position := position + 1), param, group, schema

    def schema_of(self, param: Tensor) -> Schema:
        for group in self.groups:
            if any(param is member for member in group["params"]):
                return Schema(self.rule, group)
        raise ValueError("param: expected a parameter of this optimizer, got another tensor")

    def for_step(self) -> dict[Tensor, Entry]:
        """New entries for the parameters in the step whose state is missing or does not fit."""
        return self._new_entries(lambda p: p.grad is not None or AVERAGE in self.state.get(p, {}))

    def make(self, is_wanted: Callable[[Tensor], bool]) -> list[Tensor]:
        """Gives a state to the wanted parameters that have none yet, and returns those."""
        made = self._new_entries(
            lambda param: is_wanted(param) and not has_own_state(self.state.get(param), self.rule)
        )
        self.state.update(made)
        return list(made)

    def forget(self, params: list[Tensor]) -> None:
        """Takes their states back. A wrapper's entries stay."""
        for param in params:
            entry = self.state.pop(param, {})
            if rest := {k: v for k, v in entry.items() if k not in self.rule.state_keys}:
                self.state[param] = rest

    def in_place(self) -> None:
        """Converts the state that there is, one parameter at a time."""
        with explaining_shortage(self.rule, self.groups):
            for member in self._unfit(lambda p: has_own_state(self.state.get(p), self.rule)):
                _, param, _, schema = member
                if not _was_widened(self.state[param], param, schema):
                    self.state[param] = self._fit(*member)

    def _unfit(self, is_due: Callable[[Tensor], bool]) -> Iterator[Member]:
        for member in self.members():
            _, param, _, schema = member
            if is_due(param) and not _fits(self.state.get(param, {}), param, schema):
                yield member

    def _new_entries(self, is_due: Callable[[Tensor], bool]) -> dict[Tensor, Entry]:
        unfit = list(self._unfit(is_due))
        if unfit and pinned.is_capturing():
            raise RuntimeError(
                "a CUDA graph would make new state at every replay: take one step before capturing"
            )
        for position, param, _, schema in unfit:
            entry = self.state.get(param, {})
            # Code that rebuilds the state may have lost a count, and a guess would be wrong.
            lost = [s.key for s in schema.used if s.kind == "count" and s.key not in entry]
            if lost and has_own_state(entry, self.rule):
                subject = parameter_name(self.groups, position)
                raise ValueError(f"{subject}: expected the state {lost[0]!r}, got {list(entry)}")
        new = [
            {**g, "params": [p]} for _, p, g, own in unfit if own.offloads and not self.state.get(p)
        ]
        with explaining_shortage(self.rule, self.groups):
            if new:
                pinned.expect_available(pinned_bytes(self.rule, new))
            return {member[1]: self._fit(*member) for member in unfit}

    @torch.no_grad()
    def _fit(self, position: int, param: Tensor, group: Group, schema: Schema) -> Entry:
        entry = self.state.get(param, {})
        if param in self.graphs:
            raise graph_refusal(f"{parameter_name(self.groups, position)} needs another state")
        try:
            if not has_own_state(entry, self.rule):
                return {**entry, **schema.create(param)}
            check_group(self.rule, group, is_new=False)
            pinned.wait_for_steps()
            entry = checked(self.adopt(entry, param, group), param, schema.rule)
            return schema.settled(Conversion(param, schema).convert(entry), param)
        except ValueError as error:
            raise ValueError(f"{parameter_name(self.groups, position)}: {error}") from None
