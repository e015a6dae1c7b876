"""Turns what torch's `state_dict` gives into a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from .. import _dtensor
from .._rules import AVERAGE, BLOCK_LAYOUT, RESIDUAL, Rule, State
from .._state import pinned, runs
from .._state.checks import checked, is_packed, moments_in
from .._state.schema import Schema, is_16_bit, widened
from .._state.storage import address_of, addresses, tensors_in
from .._torch_internals import local
from .._types import Entry, Group
from . import groups, loans


def _contiguous(value: Any) -> Any:
    """safetensors takes no other."""
    if not isinstance(value, Tensor) or local(value).is_contiguous():
        return value
    return _dtensor.like(value, local(value).contiguous(), value.shape)


def _save_entry(entry: Entry, param: Tensor, schema: Schema) -> Entry:
    rule = schema.rule
    saved = {k: _contiguous(v) if k in rule.state_keys else v for k, v in entry.items()}
    if is_packed(entry):
        # Once spread over runs, scales that belong to other codes could not be told from good ones.
        checked(entry, param, rule)
        return runs.by_runs(saved, param, rule)
    # torch's optimizers need a first moment even where it has no effect.
    for state in (own for own in rule.moments if own.or_present and own.key not in entry):
        for other in (s for s in schema.moments if s.key in entry):
            return {**saved, state.key: torch.zeros_like(saved[other.key])}
    # As in torch, a checkpoint has the live entry itself where it can.
    return entry if all(map(is_, saved.values(), entry.values())) else saved


def _has_widened_moments(pairs: list[tuple[Tensor, Entry]], schema: Schema) -> bool:
    """Whether all moments are float32 though no option says so, as after densification."""
    dtypes = [
        (param, getattr(entry[state.key], "dtype", None))
        for param, entry in pairs
        for state in moments_in(entry, schema.rule)
        if state in schema.moments or not schema.rule.has_two_extents(state)
    ]
    all_wide = all(dtype == widened(param) for param, dtype in dtypes)
    return all_wide and any(is_16_bit(schema.dtype(schema.rule.moments[0], p)) for p, _ in dtypes)


def mark_packed_buffers(checkpoint: dict[str, Any], buffer: State) -> None:
    """torch's SGD and Muon would take a buffer that they cannot find for a new one. They fail on an
    empty one, except SGD with fused=True, which checks nothing."""
    for group in checkpoint["param_groups"]:
        for entry in (checkpoint["state"].get(key, {}) for key in group["params"]):
            if buffer.codes in entry:
                entry[buffer.key] = torch.empty(0, device=entry[BLOCK_LAYOUT].device)
                group["fused"] = None


@torch.no_grad()
def save(
    packed: dict[str, Any],
    rule: Rule,
    live_groups: Sequence[Group],
    optional: Group,
    lender: loans.Loans | None,
) -> dict[str, Any]:
    """`packed` has the live entries and groups, with numbers in place of the parameters."""
    state, saved = dict(packed["state"]), []
    for group, live in zip(packed["param_groups"], live_groups):
        members = [
            (key, param) for key, param in zip(group["params"], live["params"]) if key in state
        ]
        states = [own for own in (AVERAGE, RESIDUAL) if any(own in state[k] for k, _ in members)]
        saved.append(groups.save(group, rule, optional, states))
        schema = Schema(rule, live)
        # A distributed checkpoint casts what it loads, and only the group can tell of that.
        pairs = [(param, state[key]) for key, param in members]
        if schema.state_dtype is None and _has_widened_moments(pairs, schema):
            saved[-1]["state_dtype"] = "float32"
        state.update({key: _save_entry(state[key], param, schema) for key, param in members})
    state = _as_snapshot(state, packed["state"], rule, lender)
    return {**packed, "state": state, "param_groups": saved}


def _as_snapshot(
    saved: dict[Any, Any], live: dict[Any, Any], rule: Rule, lender: loans.Loans | None
) -> dict[Any, Any]:
    """A state that keeps its values while the run goes on, if not all of it would follow the run.

    So does an offloaded one, because `.cpu()` is the usual way to copy the state of a GPU.
    """
    is_live = all(saved[key] is entry for key, entry in live.items())
    if is_live and not any(map(pinned.is_ours, tensors_in(live.values()))):
        return saved
    in_use = addresses(live.values())

    def kept(value: Any) -> Any:
        if not isinstance(value, Tensor) or address_of(value) not in in_use:
            return value
        shard = local(value).detach()
        if lender and loans.is_scarce(shard):
            lender.add([shard])
        else:
            shard = shard.to("cpu", copy=True)
        return _dtensor.like(value, shard, value.shape)

    return {
        number: {key: kept(v) if key in rule.state_keys else v for key, v in entry.items()}
        if isinstance(entry, dict)
        else entry
        for number, entry in saved.items()
    }
