"""The state of a parameter that is made of another's rows, as in densification."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _dtensor
from .._rules import BLOCK_LAYOUT, BLOCK_SIZE, RESIDUAL
from .._torch_internals import local, spec_of
from .._types import Entry
from . import blocks, runs
from .checks import checked, has_own_state, is_packed, key_in, moments_in
from .conversion import Conversion
from .fitting import Fitter
from .graphs import graph_refusal
from .schema import Schema, explaining_shortage


def _as_it_was(old: Tensor, entry: Entry, schema: Schema) -> Tensor:
    """`old`, or if its `data` has been resized, a stand-in with the shape that its state has."""
    with_rows = (s for s in schema.rule.states if s.extent in ("element", "matrix row", "vector"))
    states = (entry.get(key_in(entry, state)) for state in with_rows)
    shapes = [(*s.shape[: old.dim()], *old.shape[s.dim() :]) for s in states if s is not None]
    if not shapes or shapes[0] == old.shape or spec_of(old) is not None:
        return old
    return old.new_empty(()).expand(shapes[0])


def _checked_rows(rows: Any, old: Tensor, new: Tensor) -> Tensor:
    """`rows` as int64 on the parameters' device."""
    kinds = [(t.dim() > 0, t.shape[1:], t.dtype, local(t).device) for t in (old, new)]
    if kinds[0] != kinds[1] or old.dim() == 0 or (spec_of(old) is None) != (spec_of(new) is None):
        expected, got = (f"{list(t.shape)} of {t.dtype} on {t.device}" for t in (old, new))
        raise ValueError(f"new: expected rows like those of {expected}, got {got}")
    rows = torch.as_tensor(_dtensor.whole(rows), device=local(new).device)
    is_integer = rows.dtype in (torch.int8, torch.int16, torch.int32, torch.int64)
    if rows.shape != new.shape[:1] or not (is_integer or rows.numel() == 0):
        raise ValueError(
            f"rows: expected {len(new)} signed integers, one for each row of new, "
            f"got {rows.dtype} of shape {list(rows.shape)}"
        )
    rows = rows.long()
    if len(outside := rows[(rows < -1) | (rows >= len(old))]):
        raise ValueError(f"rows: expected -1 or a row below {len(old)}, got {int(outside[0])}")
    return rows


def _for_rows(flags: Tensor, like: Tensor) -> Tensor:
    return flags.view(-1, *[1] * (like.dim() - 1))


def _take(tensor: Tensor, rows: Tensor, start: float = 0) -> Tensor:
    """`start` is for row -1."""
    rows = rows.to(tensor.device)
    if len(tensor) == 0:
        return tensor.new_full((len(rows), *tensor.shape[1:]), start)
    return tensor[rows].masked_fill_(_for_rows(rows < 0, tensor), start)


def _take_packed(entry: Entry, old: Tensor, schema: Schema, rows: Tensor) -> Entry:
    """Rows of whole blocks keep their bits. Other rows are decoded, to be rounded once more."""
    moments, order = moments_in(entry, schema.rule), blocks.order_of(entry, old, schema.rule)
    codes, scales = [entry[s.codes] for s in moments], [entry[s.scales] for s in moments]
    if schema.rule.by_rows:
        return {key: _take(entry[key], rows) for s in moments for key in (s.codes, s.scales)}
    width = old.shape[1:].numel()
    if width % BLOCK_SIZE != 0 or order[0] != 0:
        values = blocks.unpack(schema.rule, moments, codes, scales, order, BLOCK_SIZE)
        return {state.key: _take(own, rows) for state, own in zip(moments, values)}
    taken = {BLOCK_LAYOUT: blocks.new_layout(order, len(rows) * width)}
    for state, own_codes, own_scales in zip(moments, codes, scales):
        taken[state.codes] = _take(own_codes, rows)
        taken[state.scales] = _take(own_scales.view(len(old), width // BLOCK_SIZE), rows).flatten()
    return taken


def _in_form(entry: Entry, param: Tensor, schema: Schema) -> Entry:
    return Conversion(param, schema).convert(checked(entry, param, schema.rule))


def _for_any_sharding(entry: Entry, param: Tensor, schema: Schema) -> Entry:
    rule = schema.rule
    return runs.by_runs(checked(entry, param, rule), param, rule) if is_packed(entry) else entry


def _state_for(
    new: Tensor, old: Tensor, entry: Entry, schema: Schema, rows: Tensor, has_old_weights: bool
) -> Entry:
    """`entry` is that of `old`, and stays as it is. Rows may change ranks, so all are gathered."""
    rule = schema.rule
    if spec_of(old) is not None:
        shards = _for_any_sharding(entry, old, schema)
        entry = {k: _dtensor.whole(v) if k in rule.state_keys else v for k, v in shards.items()}
    old, weights = _dtensor.whole(old), _dtensor.whole(new)
    entry = _in_form(entry, old, schema)

    packed = [BLOCK_LAYOUT, *(key for s in rule.moments for key in (s.codes, s.scales))]
    taken = {key: value for key, value in entry.items() if key not in packed}
    for state in schema.states_for(old, entry):
        has_no_rows = state.extent == "tensor" or (state.extent, old.dim()) == ("matrix column", 2)
        if has_no_rows or state.key not in entry:
            continue
        # Only the ratios of these count, and new ones beside old ones would be far too small.
        if state.extent == "long side":
            del taken[state.key]
            continue
        taken[state.key] = own = _take(entry[state.key], rows, schema.start_of(state))
        if state.start is None:
            own[(rows < 0).to(own.device)] = weights[rows < 0].to(own)
        # A residual belongs to its weight, which a split may have moved.
        if state.key == RESIDUAL and has_old_weights:
            own.masked_fill_((weights != _take(old, rows)).unsqueeze(-1).to(own.device), 0)
    if is_packed(entry):
        taken.update(_take_packed(entry, old, schema, rows))
    if spec_of(new) is not None:
        taken = _for_any_sharding(_in_form(taken, weights, schema), weights, schema)
    return _in_form(taken, new, schema)


@torch.no_grad()
def replace(fitter: Fitter, old: Tensor, new: Tensor, rows: Any) -> None:
    places = {id(p): (group, i) for group in fitter.groups for i, p in enumerate(group["params"])}
    if id(old) not in places:
        raise ValueError("old: expected a parameter of this optimizer, got another tensor")
    if not isinstance(new, Tensor) or not new.is_leaf or (new is not old and id(new) in places):
        raise ValueError("new: expected a leaf tensor that is not yet in this optimizer")
    if old in fitter.graphs:
        raise graph_refusal("replace_parameter makes a new state")
    (group, index), entry = places[id(old)], fitter.state.get(old, {})
    wanted = working = Schema(fitter.rule, group)
    if wanted.is_offloaded(old) and spec_of(old) is not None:  # collectives cannot reach it there
        working = Schema(fitter.rule, {**group, "offload": False})
        entry = {
            key: _dtensor.like(value, local(value).to(local(old).device), value.shape)
            if key in fitter.rule.offloaded_keys
            else value
            for key, value in entry.items()
        }
    before = _as_it_was(old, entry, working)
    rows = _checked_rows(rows, before, new)
    if has_own_state(entry, fitter.rule):
        entry = _state_for(
            new, before, fitter.adopt(entry, before, group), working, rows, new is not old
        )
        with explaining_shortage(fitter.rule, fitter.groups):
            entry = wanted.settled(Conversion(new, wanted).convert(entry), new)
    group["params"][index] = new
    fitter.state.pop(old, None)
    if entry:
        fitter.state[new] = entry
