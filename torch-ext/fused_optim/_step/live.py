"""Steps an optimizer. Nothing is kept between steps: users may swap any tensor or option."""

from __future__ import annotations

from collections.abc import Container, Sequence
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .. import _dtensor
from .._muon.members import sharding_of
from .._options import needs_norm
from .._record import Record
from .._rules import AVERAGE, RULES
from .._state.fitting import Fitter, has_own_state
from .._torch_internals import grads_of, is_fake, is_watched, local_tensors
from .._types import Entry, Group, Number
from .columns import check_placements, has_dtensors, step_columns, with_state_columns
from .norm import distributed_norm, local_norm
from .request import Columns, Request
from .rows import visible_part


def parameter_name(groups: Sequence[Group], position: int) -> str:
    """By its name, if the optimizer was given `named_parameters()`."""
    for number, group in enumerate(groups):
        if position < len(group["params"]):
            names = group.get("param_names", ())
            known = repr(names[position]) if position < len(names) else position
            return f"parameter {known} of group {group.get('name', number)!r}"
        position -= len(group["params"])
    raise IndexError(position)


class LiveRequest(Request):
    record: Record
    # Entries that were made or converted for this step. A refused step leaves no trace of them.
    new_entries: dict[Tensor, Entry] | None = None
    # The columns with their DTensors, if there are any.
    sharded: Columns | None = None

    def name_tensor(self, key: str, position: int) -> str:
        name = parameter_name(self.groups, position)
        return name if key == "param" else f"{key} of {name}"

    def name_option(self, key: str, group: int) -> str:
        return f"{key} of group {group}"

    def check(self) -> None:
        if self.sharded and self.columns:
            check_placements(self, with_state_columns(self.rule, self.sharded))
            self.columns["noise_id"] = _dtensor.noise_ids(self.sharded["param"])

    def commit(self, params: Sequence[Tensor], norm: Number | None) -> None:
        increment_version(params)
        if norm is not None:
            self.record.grad_norm = self.grad_norm = norm
        if not self.new_entries:
            return
        before = {param: self.state.get(param) for param in self.new_entries}
        try:
            self.state.update(self.new_entries)
        except BaseException:  # Ctrl-C, and then the step does not run
            for param, entry in before.items():
                self.state.pop(param, None)
                self.state.update({param: entry} if entry else {})
            raise


def _entries_of(params: Sequence[Tensor], state: dict[Tensor, Entry]) -> list[Entry]:
    # A tensor's hash is a Python call, and the state is usually in the parameters' order.
    is_eager = not torch.compiler.is_compiling()
    if is_eager and len(state) == len(params) and all(map(is_, state, params)):
        return list(state.values())
    return [state.get(param, {}) for param in params]


def _columns(
    params: list[Any], grads: list[Any], entries: list[Entry], due: Container[int]
) -> Columns:
    if [grad for grad in grads if grad is None]:  # quicker than any()
        # An average goes on without a gradient.
        are_in = [
            grad is not None or (AVERAGE in entry and position in due)
            for position, (grad, entry) in enumerate(zip(grads, entries))
        ]
        params = [param if is_in else None for param, is_in in zip(params, are_in)]
        entries = [entry if is_in else {} for entry, is_in in zip(entries, are_in)]
    return {"param": params, "grad": grads, "entry": entries}


def _norm(request: Request, params: list[Tensor], grads: list[Any], is_sharded: bool) -> Tensor:
    if RULES[request.rule].by_rows:
        masks = _dtensor.local_masks(params, request.mask_of_each(), request.name_tensor)
        with torch.no_grad():
            grads = list(map(visible_part, local_tensors(grads), masks))
    if is_sharded:
        return distributed_norm(grads, params, request.grad_scale, request.name_tensor)
    return local_norm(grads, request.grad_scale, request.name_tensor)


def step_gathered(request: LiveRequest, fitter: Fitter) -> None:
    """For what the library does not step by itself: new state, DTensors, and watched steps."""
    params = list(chain.from_iterable([group["params"] for group in request.groups]))
    due = range(len(params)) if request.only is None else set(request.only)
    grads = grads_of(params)
    if request.only is not None:
        grads = [grad if position in due else None for position, grad in enumerate(grads)]
    is_sharded = has_dtensors(request, params)
    if is_sharded:
        grads = _dtensor.align_grads(params, grads, request.name_tensor)
    if is_sharded and RULES[request.rule].has_two_passes:
        # The collectives follow from the parameters, so a rank that lacks a gradient takes part.
        request.shardings = [
            sharding_of(param)
            if position in due and (grad is not None or param.requires_grad)
            else None
            for position, (param, grad) in enumerate(zip(params, grads))
        ]
    measures = request.grad_norm is None and any(map(needs_norm, request.groups))
    if measures and (is_sharded or is_watched()):
        request.grad_norm = _norm(request, params, grads, is_sharded)

    def step_with(state: dict[Tensor, Entry]) -> None:
        columns = _columns(params, grads, _entries_of(params, state), due)
        request.sharded = columns if is_sharded else None
        step_columns(request, columns, is_sharded)

    if torch.compiler.is_compiling():
        step_with(request.state)
        if request.grad_norm is not None:
            request.record.grad_norm = request.grad_norm
        return
    if is_watched() and any(map(is_fake, params)):  # no kernel will run, and ask for its state
        request.state.update(fitter.for_step(request.groups, request.state, request.name_tensor))
    try:
        return step_with(request.state)
    except RuntimeError as error:
        refusal = error
    # Nothing was written. It may only be that a state is missing, or that an option has changed.
    request.new_entries = fitter.for_step(request.groups, request.state, request.name_tensor)
    if not request.new_entries:
        raise refusal
    del refusal
    step_with({**request.state, **request.new_entries})


def rehearse(request: LiveRequest) -> None:
    """Validates a step of every trainable parameter that has a state, and writes nothing."""
    params = list(chain.from_iterable([group["params"] for group in request.groups]))
    rule, entries = RULES[request.rule], _entries_of(params, request.state)
    ready = [
        p if p.requires_grad and has_own_state(e, rule) else None for p, e in zip(params, entries)
    ]
    request.columns, request.rehearses = _columns(params, ready, entries, range(len(params))), True
    if has_dtensors(request, params):
        request.sharded = request.columns
        if rule.has_two_passes:
            request.shardings = [None if p is None else sharding_of(p) for p in ready]
    request.run()
