"""Checks the state of each parameter in a checkpoint, before any of it is loaded."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._rules import AVERAGE, RESIDUAL, RULES, Rule
from .._state.checks import checked, has_own_state, is_packed, moments_in, step_in
from .._state.schema import Schema, is_16_bit
from .._torch_internals import local
from .._types import Entry, Group
from .groups import NO_WARMUP, SavedGroup

# A wrapper's entries are carried along, but these show that the state is another optimizer's.
_KNOWN_STATES = {
    *("mu_product", "exp_inf", "acc_delta", "row_var", "col_var"),
    *("state1", "__bnb_optimizer_quant_state__", "momentum_buffer::quantized"),
    *(key for rule in RULES.values() for state in rule.states for key in (state.key, state.codes)),
}
_NOT_FINITE_CODE = -128


class LostInTemplate(ValueError):
    """A distributed checkpoint fills the tensors of the optimizer that is to load it. It casts to
    their dtypes, and drops whatever that optimizer has no tensor for."""

    def __init__(self, what: str, option: str) -> None:
        super().__init__(f"expected {what}; load it into an optimizer built with {option}")


class Source(NamedTuple):
    """What a group's entries are read by."""

    saved: SavedGroup
    schema: Schema  # of the group as it will be
    given: Group
    is_template: bool  # whether a distributed checkpoint may have filled this optimizer's tensors


class Reading(NamedTuple):
    """The checked state of one parameter."""

    param: Tensor
    entry: Entry
    schema: Schema
    keeps_float32: bool
    is_ours: bool


def by_position(state: dict[Any, Any], groups: Sequence[Group], rule: Rule) -> dict[Any, Any]:
    """The state under the keys that the groups list. JSON makes strings of those."""
    listed = {str(key): key for group in groups for key in group.get("params", ())}
    found = {listed.get(k, k) if isinstance(k, str) else k: entry for k, entry in state.items()}
    for key, entry in found.items():
        # A parameter that has left its group may have left its state behind, under itself.
        is_stray = isinstance(key, (int, str)) and str(key) not in listed
        if is_stray and isinstance(entry, dict) and has_own_state(entry, rule):
            raise ValueError(f"checkpoint: expected a state's key in a group, got {key!r}")
    return found


def refuse_missing(
    saved: SavedGroup, entries: Iterable[Any], params: Sequence[Tensor], rule: Rule
) -> None:
    """Refuses a group that has not arrived as it was saved."""
    own = [(entry, param) for entry, param in zip(entries, params) if has_own_state(entry, rule)]
    for option in set(saved.contents) - {AVERAGE, RESIDUAL, NO_WARMUP} - set(saved.options):
        raise LostInTemplate(f"the option {option}", option)
    if saved.version < 2:  # release 1 did not convert its states when an option changed
        return
    schema = Schema(rule, saved.options)
    averages = [AVERAGE in entry for entry, _ in own]
    is_due = AVERAGE in saved.contents or any(averages)
    # While it is paused, a parameter's first step makes no average.
    if is_due and not (all(averages) if schema.averages else any(averages)):
        raise LostInTemplate(f"an average, {AVERAGE!r}, for each parameter", "ema_decay")
    residuals = [RESIDUAL in entry for entry, param in own if schema.has_residual(param)]
    if (RESIDUAL in saved.contents or any(residuals)) and not all(residuals):
        raise LostInTemplate("a residual for each parameter", "master_weights=True")


def without_stand_ins(entry: Entry, schema: Schema) -> Entry:
    """A checkpoint has zeros in place of a first moment that the run does without."""
    unused = (s.key for s in schema.rule.moments if s.or_present and s not in schema.used)
    zeros = [
        key for key in unused if torch.is_tensor(entry.get(key)) and not local(entry[key]).any()
    ]
    return {key: value for key, value in entry.items() if key not in zeros}


def _refuse_losses(entry: Entry, param: Tensor, source: Source) -> None:
    """The saved group tells what the entry had when it was saved."""
    saved, rule = source.saved, source.schema.rule
    was, now = Schema(rule, saved.options), Schema(rule, source.given)
    found = [s for s in moments_in(entry, rule) if s in was.used or not rule.has_two_extents(s)]
    is_ours = saved.version > 0
    own = [s for s in was.used if s.key not in (RESIDUAL, AVERAGE) and s.is_kept_for(param)]
    lost = [state for state in own if not {state.key, state.codes} & entry.keys()]
    for state in own:
        shape = list(state.shape_for(param, saved.options))
        if state.extent == "long side" and state not in lost and [*entry[state.key].shape] != shape:
            raise ValueError(
                f"{state.key}: expected shape {shape}, got {[*entry[state.key].shape]}"
            )
    if was.is_packed and (found or lost) and not is_packed(entry) and not now.is_packed:
        raise LostInTemplate("8-bit states with their scales", "state_dtype=torch.int8")
    if is_ours and now.is_packed and lost and lost == was.moments:
        raise LostInTemplate("states in the form that was saved", "the state_dtype that saved it")
    if was.has_residual(param) and RESIDUAL not in entry and not now.master_weights:
        raise LostInTemplate("a residual", "master_weights=True")
    for state in (own for own in lost if own.or_present and not source.is_template):
        raise ValueError(f"expected the state {state.key!r}, got {list(entry)}")
    # Release 1 did not convert the states when an option changed, so its files may disagree.
    if saved.version < 2 and not source.is_template:
        return
    was_wide = any(was.dtype(state, param) == torch.float32 for state in found)
    is_narrow = not is_packed(entry) and any(is_16_bit(entry[s.key].dtype) for s in found)
    asked = source.schema.state_dtype
    if (
        was_wide
        and is_narrow
        and is_16_bit(param.dtype)
        and asked not in (torch.bfloat16, torch.int8)
    ):
        raise LostInTemplate("float32 states", "state_dtype=torch.float32")
    if is_ours and lost and (option := lost[-1].option) and option in saved.options:
        raise LostInTemplate(f"the state {lost[-1].key!r}", f"{option}={saved.options[option]!r}")


def _refuse_nan(entry: Entry, rule: Rule) -> None:
    """The weights would be NaN one step later."""
    for key in (s.key for s in rule.states if s.kind in ("factored", "scalar") and s.key in entry):
        if entry[key].isnan().any():
            raise ValueError(f"{key}: expected no NaN, got some; the run had diverged")
    for state in moments_in(entry, rule):
        has_nan = local(entry[state.scales if is_packed(entry) else state.key]).isnan().any()
        if is_packed(entry) and state.kind != "squared":
            has_nan |= (local(entry[state.codes]) == _NOT_FINITE_CODE).any()
        if has_nan:
            raise ValueError(f"{state.key}: expected no NaN, got some; the run had diverged")


def _was_float16(entry: Entry, source: Source) -> bool:
    """Whether a template's float32 moments have been filled with float16 ones."""
    moments = [local(entry[s.key]) for s in source.schema.rule.moments if s.key in entry]
    is_real = all(moment.dtype == torch.float32 for moment in moments)
    return source.is_template and is_real and all(m.equal(m.half().float()) for m in moments)


def read_entry(entry: Entry, param: Tensor, source: Source, live: Entry) -> Reading:
    schema, is_ours, rule = source.schema, source.saved.version > 0, source.schema.rule
    if foreign := sorted(_KNOWN_STATES.intersection(entry).difference(rule.state_keys)):
        raise ValueError(f"expected no state {foreign}; is it from another optimizer?")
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
            _refuse_losses(entry, param, source)
        entry = checked(entry, param, rule)
        _refuse_nan(entry, rule)
        schema.refuse_what_is_not_built(param)
    # A checkpoint without a residual says nothing against one that `set_master_weight` has made.
    keeps_residual = RESIDUAL in live and RESIDUAL not in entry and schema.has_residual(param)
    if keeps_residual and (not is_ours or step_in(live) == 0):
        entry = {**entry, RESIDUAL: live[RESIDUAL]}
    keeps_float32 = not (param.dtype == torch.float16 and _was_float16(entry, source))
    return Reading(param, entry, schema, keeps_float32, is_ours)
