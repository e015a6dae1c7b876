"""Makes an optimizer's state from the checked entries of a checkpoint."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._rules import AVERAGE, BLOCK_LAYOUT, RESIDUAL, STEP
from .._torch_internals import local
from .._types import Entry
from .conversion import Conversion
from .graphs import GraphMemory, graph_refusal
from .loans import may_borrow
from .saved_entries import Reading
from .storage import address_of, addresses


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
    param, entry, layout = reading.param, reading.entry, reading.layout
    own = addresses([old])

    def may_keep(tensor: Tensor) -> bool:
        # Where there is an old state, copies take its place one by one, and cost no memory.
        return address_of(tensor) in own or (reading.is_ours and not own and may_borrow(tensor))

    if STEP not in entry:  # at most a wrapper's entries and a residual
        # A graph cannot make its state anew.
        converted = {**layout.create(param), **entry} if RESIDUAL in entry or is_captured else entry
    else:
        converted = Conversion(param, layout, may_keep).convert(entry, reading.keeps_float32)
        # The model's weights may be loaded later, so a new average starts with the next step.
        if AVERAGE not in entry:
            converted.pop(AVERAGE, None)
    device = local(param).device
    return {
        key: value if key in layout.rule.state_keys else _on_device(value, device)
        for key, value in converted.items()
    }


def refuse_what_graphs_miss(
    readings: list[Reading], state: dict[Any, Any], graphs: GraphMemory
) -> None:
    """A captured step sees only what is loaded into the very tensors that it knows."""
    for reading in (reading for reading in readings if reading.param in graphs):
        old = state.get(reading.param, {})
        new = _convert(reading, old, is_captured=True)
        for key in {*old, *new}.intersection(reading.layout.rule.state_keys):
            is_alike = _has_room(old.get(key), new.get(key))
            if not is_alike or (key == BLOCK_LAYOUT and not old[key].equal(new[key])):
                raise graph_refusal(f"checkpoint: its {key!r} differs in form, or is missing")


def make_state(
    readings: list[Reading], old_state: dict[Any, Any], graphs: GraphMemory
) -> dict[Any, Any]:
    """Empties `old_state` as it goes."""
    state = {}
    for reading in readings:
        old, is_captured = old_state.pop(reading.param, {}), reading.param in graphs
        entry = _convert(reading, old, is_captured)
        # Pinning is slow, and may fail.
        if is_captured or reading.layout.is_offloaded(reading.param):
            _reuse_memory(entry, old)
        entry = reading.layout.settled(entry, reading.param)
        if entry:
            state[reading.param] = entry
    return state
