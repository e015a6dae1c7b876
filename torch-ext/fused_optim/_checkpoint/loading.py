"""Loads a checkpoint in two passes: one that checks all of it, and one that makes the state."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._rules import AVERAGE, BLOCK_LAYOUT, RESIDUAL, STEP
from .._state.conversion import Conversion
from .._state.fitting import Fitter, parameter_name
from .._state.graphs import graph_refusal
from .._state.schema import Schema, explaining_shortage
from .._state.storage import address_of, addresses, tensors_in, unwrapped
from .._torch_internals import local
from .._types import Entry, Group
from . import entries, groups
from .entries import LostInTemplate, Reading, Source
from .loans import may_borrow
from .record import HALF_LOADED, Record


class Dialect(NamedTuple):
    """What a class says of its groups."""

    required_keys: list[str]
    defaults: Group
    accept: Callable[[Group, int], None]  # edits and checks the group with that number


def _read(
    checkpoint: dict[str, Any], fitter: Fitter, dialect: Dialect, record: Record
) -> tuple[list[Group], list[Reading], dict[Any, Any]]:
    """The new groups, each parameter's state, and the entries that belong to no parameter."""
    if not {"state", "param_groups"} <= set(checkpoint):
        raise ValueError(
            f"checkpoint: expected the keys 'state' and 'param_groups', got {list(checkpoint)}"
        )
    rule, raw_groups, template = fitter.rule, checkpoint["param_groups"], record.template
    groups.refuse_other_members(raw_groups, fitter.groups)
    whole = entries.by_position(checkpoint["state"], raw_groups, rule)
    is_in_place = not addresses(whole.values()).isdisjoint(addresses(fitter.state.values()))
    is_template = is_in_place or bool(template and template.is_behind(whole))
    state = dict(template.loaded_part(whole) if template else whole)
    loaded, readings = list[Group](), list[Reading]()
    # A program may have appended a group by hand.
    for raw, current, given in zip(raw_groups, fitter.groups, chain(record.given, repeat({}))):
        subject = own_name = f"group {len(loaded)}"
        try:
            saved = groups.read(raw, current, rule, dialect.required_keys)
            group = groups.merge(saved.options, current, given, dialect.defaults)
            dialect.accept(group, len(loaded))
            source = Source(saved, Schema(rule, group), given, is_template)
            for key, param in zip(raw["params"], group["params"]):
                subject, entry = parameter_name(fitter.groups, len(readings)), state.pop(key, None)
                own = {
                    k: unwrapped(v) if k in rule.state_keys else v for k, v in (entry or {}).items()
                }
                own = fitter.adopt(own, param, saved.options) if own else own
                own = entries.without_stand_ins(own, source.schema)
                readings.append(entries.read_entry(own, param, source, fitter.state.get(param, {})))
            subject = own_name
            entries.refuse_missing(saved, map(whole.get, raw["params"]), group["params"], rule)
            loaded.append(group)
        except (TypeError, ValueError) as error:
            if isinstance(error, LostInTemplate) and is_template:
                record.refusal = HALF_LOADED
            raise ValueError(f"checkpoint, {subject}: {error}") from None
    return loaded, readings, state


def _on_device(value: Any, device: torch.device) -> Any:
    """A wrapper's entry follows its parameter, as in torch, but keeps its dtype."""
    if isinstance(value, dict):
        return {key: _on_device(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_on_device(item, device) for item in value)
    return (
        value.to(device) if isinstance(value, Tensor) and local(value).device != device else value
    )


def _has_room(held: Any, value: Any) -> bool:
    if not (isinstance(value, Tensor) and isinstance(held, Tensor)):
        return False
    forms = [(t.shape, t.stride(), t.dtype, t.device) for t in (local(value), local(held))]
    return forms[0] == forms[1]


def _reuse_memory(new: Entry, old: Entry) -> None:
    """Moves new values into the old tensors where they fit."""
    for key, value in new.items():
        if _has_room(old.get(key), value):
            local(old[key]).copy_(local(value))
            new[key] = old[key]


def _convert(reading: Reading, old: Entry, is_captured: bool) -> Entry:
    param, entry, schema = reading.param, reading.entry, reading.schema
    own = addresses([old])

    def may_keep(tensor: Tensor) -> bool:
        # Where there is an old state, copies take its place one by one, and cost no memory.
        return address_of(tensor) in own or (reading.is_ours and not own and may_borrow(tensor))

    if STEP not in entry:  # at most a wrapper's entries and a residual
        # A graph cannot make its state anew.
        converted = {**schema.create(param), **entry} if RESIDUAL in entry or is_captured else entry
    else:
        converted = Conversion(param, schema, may_keep).convert(entry, reading.keeps_float32)
        # The model's weights may be loaded later, so a new average starts with the next step.
        if AVERAGE not in entry:
            converted.pop(AVERAGE, None)
    device = local(param).device
    return {
        key: value if key in schema.rule.state_keys else _on_device(value, device)
        for key, value in converted.items()
    }


def _refuse_what_a_graph_misses(reading: Reading, old: Entry) -> None:
    """A captured step sees only what is loaded into the very tensors that it knows."""
    new = _convert(reading, old, is_captured=True)
    for key in {*old, *new}.intersection(reading.schema.rule.state_keys):
        is_alike = _has_room(old.get(key), new.get(key))
        if not is_alike or (key == BLOCK_LAYOUT and not old[key].equal(new[key])):
            raise graph_refusal(f"checkpoint: its {key!r} differs in form, or is missing")


def _take(reading: Reading, fitter: Fitter) -> Entry:
    """It takes the place of the parameter's old state."""
    old, is_captured = fitter.state.pop(reading.param, {}), reading.param in fitter.graphs
    entry = _convert(reading, old, is_captured)
    # Pinning is slow, and may fail.
    if is_captured or reading.schema.is_offloaded(reading.param):
        _reuse_memory(entry, old)
    return reading.schema.settled(entry, reading.param)


def load(
    checkpoint: dict[str, Any], fitter: Fitter, dialect: Dialect, record: Record
) -> tuple[list[Group], dict[Any, Any]]:
    """The new groups and state. It empties the old state as it goes."""
    loaded, readings, unowned = _read(checkpoint, fitter, dialect, record)
    for reading in (own for own in readings if own.param in fitter.graphs):
        _refuse_what_a_graph_misses(reading, fitter.state.get(reading.param, {}))

    given, own = tensors_in(checkpoint["state"].values()), addresses(fitter.state.values())
    record.loans.end(but=given)
    # Running out of memory leaves neither the old state nor the new.
    record.refusal = HALF_LOADED if fitter.state else record.refusal
    with explaining_shortage(fitter.rule, loaded):
        state = {r.param: entry for r in readings if (entry := _take(r, fitter))}
    ours = ({k: e[k] for k in fitter.rule.state_keys if k in e} for e in state.values())
    taken = addresses(ours) - own
    record.loans.add(tensor for tensor in given if address_of(tensor) in taken)
    groups.reuse_tensors(loaded, fitter.groups)
    return loaded, {**state, **unowned}
