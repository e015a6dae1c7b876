"""Reads a checkpoint in two passes: one that checks all of it, and one that makes the state."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._options import state_dtype_of
from .._rules import AVERAGE, RESIDUAL, RULES, STEP, Rule
from .._torch_internals import local
from .._types import Entry, Group
from . import saved_groups
from .conversion import Conversion, checked, is_packed, moments_in, step_in
from .fitting import has_own_state
from .layout import Layout, is_16_bit
from .storage import address_of, addresses, shares_memory, unwrapped

# A wrapper's entries are carried along, but these show that the state is another optimizer's.
_KNOWN_STATES = {
    *("mu_product", "exp_inf", "square_avg", "acc_delta", "row_var", "col_var"),
    *("state1", "__bnb_optimizer_quant_state__", "momentum_buffer::quantized"),
    *(key for rule in RULES.values() for state in rule.states for key in (state.key, state.codes)),
}


class LostInTemplate(ValueError):
    """A distributed checkpoint fills the tensors of the optimizer that is to load it. It casts to
    their dtypes, and drops whatever that optimizer has no tensor for."""


def _refuse_losses(
    entry: Entry, param: Tensor, rule: Rule, saved: Group, merged: Group, asked: Group, live: Entry
) -> None:
    """The saved group tells what the entry had when it was saved."""
    was, now = Layout(rule, saved), Layout(rule, asked)
    found = moments_in(entry, rule)
    # Release 1 did not convert the states when an option changed, so its files may disagree.
    is_binding = saved.get(saved_groups.VERSION_KEY, 0) > 1 or shares_memory(entry, live)

    def refuse(what: str, option: str) -> LostInTemplate:
        return LostInTemplate(f"expected {what}; load it into an optimizer built with {option}")

    is_ours = saved_groups.VERSION_KEY in saved
    lost = [s for s in rule.states if s.is_used_by(saved) and not {s.key, s.codes} & entry.keys()]
    if was.is_packed and (found or lost) and not is_packed(entry) and not now.is_packed:
        raise refuse("8-bit states with their scales", "state_dtype=torch.int8")
    if is_ours and now.is_packed and lost and lost == was.moments:
        raise refuse("states in the form that was saved", "the state_dtype that saved it")
    if was.has_residual(param) and RESIDUAL not in entry and not now.master_weights:
        raise refuse("a residual", "master_weights=True")
    if not is_binding:
        return
    was_wide = was.state_dtype == torch.float32 or (not was.state_dtype and was.has_residual(param))
    is_narrow = not is_packed(entry) and any(is_16_bit(entry[s.key].dtype) for s in found)
    if was_wide and is_narrow and state_dtype_of(merged) not in (torch.bfloat16, torch.int8):
        raise refuse("float32 states", "state_dtype=torch.float32")
    if is_ours and lost and (option := lost[-1].only_with):
        raise refuse(f"the state {lost[-1].key!r}", f"{option}={saved[option]!r}")


class Reading(NamedTuple):
    """The checked state of one parameter."""

    param: Tensor
    entry: Entry
    layout: Layout
    keeps_float32: bool
    is_ours: bool


def read_entry(
    entry: Entry, param: Tensor, rule: Rule, groups: tuple[Group, Group, Group], live: Entry
) -> Reading:
    """`groups` are the saved one, the merged one, and the options that are asked for."""
    saved, merged, asked = groups
    layout, is_ours = Layout(rule, merged), saved_groups.VERSION_KEY in saved
    rule = layout.rule
    if foreign := sorted(_KNOWN_STATES.intersection(entry).difference(rule.state_keys)):
        raise ValueError(f"expected no state {foreign}; is it from another optimizer?")
    entry = {k: unwrapped(v) if k in rule.state_keys else v for k, v in entry.items()}
    if param.dtype != torch.bfloat16 and getattr(entry.get(RESIDUAL), "dtype", None) == param.dtype:
        # torch's optimizer has carried it along, and cast it.
        entry = {key: value for key, value in entry.items() if key != RESIDUAL}
    if has_own_state(entry, rule):
        if (is_packed(entry) or RESIDUAL in entry) and not is_ours:
            raise ValueError(
                "format_version: expected one in the group of a packed state, got none"
            )
        # First, because codes that were cast to floats fail the other checks with a worse message.
        if all(isinstance(entry.get(s.key, param), Tensor) for s in rule.moments):
            _refuse_losses(entry, param, rule, saved, merged, asked, live)
        entry = checked(entry, param, rule)
        layout.moment_dtype(param)
    # A checkpoint without a residual says nothing against one that `set_master_weight` has made.
    keeps_residual = RESIDUAL in live and RESIDUAL not in entry and layout.has_residual(param)
    if keeps_residual and (not is_ours or step_in(live) == 0):
        entry = {**entry, RESIDUAL: live[RESIDUAL]}
    keeps_float32 = not saved_groups.asks_for_another_precision(saved, asked)
    return Reading(param, entry, layout, keeps_float32, is_ours)


def _on_device(value: Any, device: torch.device) -> Any:
    """A wrapper's entry follows its parameter, as in torch, but keeps its dtype."""
    if isinstance(value, dict):
        return {key: _on_device(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_on_device(item, device) for item in value)
    return (
        value.to(device) if isinstance(value, Tensor) and local(value).device != device else value
    )


def _reuse_memory(new: Entry, old: Entry) -> None:
    """Moves new values into the old tensors where they fit, so that captured graphs see them."""
    for key, value in new.items():
        held = old.get(key)
        if isinstance(value, Tensor) and isinstance(held, Tensor):
            source, target = local(value), local(held)
            forms = [(t.shape, t.stride(), t.dtype, t.device) for t in (source, target)]
            if forms[0] == forms[1]:
                target.copy_(source)
                new[key] = held


def _convert(reading: Reading, old: Entry, in_use: set[int]) -> Entry:
    param, entry, layout = reading.param, reading.entry, reading.layout
    own = addresses([old])

    def may_keep(tensor: Tensor) -> bool:
        # Where there is an old state, copies take its place one by one, and cost no memory.
        address = address_of(tensor)
        is_free = reading.is_ours and not own and address not in in_use
        return address in own or (is_free and not tensor.is_inference())

    if STEP not in entry:  # at most a wrapper's entries and a residual
        converted = {**layout.create(param), **entry} if RESIDUAL in entry else dict(entry)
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


def make_state(
    readings: list[Reading], old_state: dict[Any, Any], others: Iterable[Any], in_place: bool
) -> dict[Any, Any]:
    """Empties `old_state` as it goes. No memory is taken from the states of `others`."""
    in_use = addresses(entry for other in others for entry in other.state.values())
    state = {}
    for reading in readings:
        old = old_state.pop(reading.param, {})
        entry = _convert(reading, old, in_use)
        # Pinning is slow, and may fail.
        if in_place or reading.layout.is_offloaded(reading.param):
            _reuse_memory(entry, old)
        entry = reading.layout.settled(entry, reading.param)
        if entry:
            state[reading.param] = entry
    return state


def borrowed_tensors(
    given: Iterable[Any], taken: set[int], rule: Rule
) -> list[weakref.ref[Tensor]]:
    """The tensors in a checkpoint's entries whose memory is among `taken`."""
    entries = (entry for entry in given if isinstance(entry, dict))
    values = (entry[key] for entry in entries for key in rule.state_keys if key in entry)
    return [weakref.ref(local(value)) for value in values if addresses([{"": value}]) & taken]


def release(borrowed: list[weakref.ref[Tensor]]) -> None:
    """A checkpoint that its owner still holds gets its own memory, where there is most of it."""
    while borrowed:
        if (tensor := borrowed.pop()()) is not None:
            tensor.data = tensor.to("cpu", copy=True)
