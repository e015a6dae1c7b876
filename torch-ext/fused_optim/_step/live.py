"""Steps an optimizer. Nothing is kept between steps: users may swap any tensor or option."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .. import _dtensor
from .._checkpoint.record import Record
from .._checkpoint.template import Template
from .._options import has_foreign_keys, needs_norm, plain
from .._rules import AVERAGE, RULES, Rule
from .._state import pinned
from .._state.checks import has_own_state, has_runs
from .._state.fitting import Fitter, parameter_name
from .._state.shared import shared_scalars
from .._torch_internals import (
    grads_of,
    is_fake,
    is_managed_by_fsdp1,
    is_watched,
    local,
    local_tensors,
)
from .._types import Entry, Group, Number
from .columns import check_placements, has_dtensors, step_columns, with_state_columns
from .functional import refuse_negative
from .norm import distributed_norm, grad_norm, local_norm
from .request import NEEDS_STATE, STEPPED, Columns, Request
from .selection import visible_part
from .skips import new_counts


def _skips_nonfinite(groups: Sequence[Group]) -> bool:
    return any([group.get("skip_nonfinite") for group in groups])


class LiveRequest(Request):
    record: Record
    # Entries that were made or converted for this step. A refused step leaves no trace of them.
    new_entries: dict[Tensor, Entry] | None = None
    # The columns with their DTensors, if there are any.
    sharded: Columns | None = None

    def of(self, record: Record, norm: Number | None) -> LiveRequest:
        self.record, self.may_fit = record, True
        if record.skips is not None and _skips_nonfinite(self.groups):
            self.skip_counts = record.skips
        if record.shared is not None:
            self.shared = record.shared.values
        if norm is not None:
            self.grad_norm = norm = _dtensor.whole(plain(norm))
            refuse_negative("grad_norm", norm)
            if isinstance(norm, (int, float)):
                self.grad_norm = torch.tensor(norm, dtype=torch.float64, device="cpu")
        return self

    def name_tensor(self, key: str, position: int) -> str:
        name = parameter_name(self.groups, position)
        return name if key == "param" else f"{key} of {name}"

    def name_option(self, key: str, group: int) -> str:
        return f"{key} of group {group}"

    def check(self) -> None:
        if self.sharded and self.columns:
            check_placements(self, with_state_columns(self.rule, self.sharded))
            self.columns["noise_id"] = _dtensor.noise_ids(self.sharded["param"])

    def commit(self, params: Sequence[Tensor], norm: Any) -> None:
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
    if (rule := RULES[request.rule]).takes_sparse:
        masks = request.mask_of_each()
        masks = _dtensor.local_masks(params, masks, request.name_tensor) if rule.by_rows else masks
        with torch.no_grad():
            grads = list(map(visible_part, local_tensors(grads), masks))
    if is_sharded:
        return distributed_norm(grads, params, request.grad_scale, request.name_tensor)
    return local_norm(grads, request.grad_scale, request.name_tensor)


def _shardings(request: Request, params: Iterable[Any]) -> list[Any] | None:
    """Of the parameters that are not None, if their rule needs all of them."""
    rule = RULES[request.rule]
    needs = [rule.needs_whole_tensors(group) for group in request.groups]
    if not any(needs):
        return None
    each = [need for need, group in zip(needs, request.groups) for _ in group["params"]]
    return [_dtensor.sharding_of(param) if need else None for need, param in zip(each, params)]


def step_gathered(request: LiveRequest, fitter: Fitter | None) -> None:
    """For what the library does not step by itself: new state, DTensors, and watched steps.

    Under torch.compile there is no `fitter`, because the state has been made before.
    """
    params = request.live_params()
    due = range(len(params)) if request.only is None else set(request.only)
    grads = grads_of(params)
    if request.only is not None:
        grads = [grad if position in due else None for position, grad in enumerate(grads)]
    is_sharded = has_dtensors(request, params)
    if is_sharded:
        grads = _dtensor.align_grads(params, grads, request.name_tensor)
    if is_sharded and RULES[request.rule].first_stage != "apply":
        # The collectives follow from the parameters, so a rank that lacks a gradient takes part.
        taking_part = (
            param if position in due and (grad is not None or param.requires_grad) else None
            for position, (param, grad) in enumerate(zip(params, grads))
        )
        request.shardings = _shardings(request, taking_part)
    measures = request.grad_norm is None and any(map(needs_norm, request.groups))
    if measures and (is_sharded or is_watched()):
        request.grad_norm = _norm(request, params, grads, is_sharded)

    def step_with(state: dict[Tensor, Entry]) -> int:
        columns = _columns(params, grads, _entries_of(params, state), due)
        request.sharded = columns if is_sharded else None
        return step_columns(request, columns, is_sharded)

    if fitter is None:
        step_with(request.state)
        if request.grad_norm is not None:
            request.record.grad_norm = request.grad_norm
        return
    if is_watched() and any(map(is_fake, params)):  # no kernel will run, and ask for its state
        request.state.update(fitter.for_step())
    if step_with(request.state) == NEEDS_STATE:
        request.new_entries, request.may_fit = fitter.for_step(), False
        step_with({**request.state, **request.new_entries})


def has_sparse_gradients(rule: Rule, groups: Sequence[Group]) -> bool:
    """torch.compile breaks its graph at those, and torch 2.10 then loses the recorded norm."""
    grads = [
        param.grad for group in (groups if rule.takes_sparse else []) for param in group["params"]
    ]
    return any([grad is not None and grad.is_sparse for grad in grads])


def share_scalars(fitter: Fitter, record: Record) -> None:
    if keys := fitter.rule.shared_keys:
        record.shared = shared_scalars(record.shared, keys, fitter.groups)


def prepare(fitter: Fitter, record: Record) -> bool:
    """Readies the record for a step. True if the groups may have other keys than at the last."""
    if fitter.state is record.own_state:
        record.loans.end()
    elif any(map(has_runs, fitter.state.values())):
        raise RuntimeError(
            "8-bit states cannot be stepped inside a state_dict, whose scales have another form; "
            "use load_state_dict"
        )
    # Looking at every key of many groups would take a fifth of a step.
    keys = sum(map(len, fitter.groups))
    if has_other_keys := record.checked_keys != keys:
        foreign = [has_foreign_keys(fitter.rule, group) for group in fitter.groups]
        record.checked_keys = 0 if any(foreign) else keys
    share_scalars(fitter, record)
    if record.skips is None and _skips_nonfinite(fitter.groups):
        params = (param for group in fitter.groups for param in group["params"])
        record.skips = new_counts(local(next(params, torch.empty(0))).device)
    return has_other_keys


def _refuse_what_fsdp1_breaks(fitter: Fitter, measures: bool) -> None:
    for _, param, group, schema in fitter.members():
        if not is_managed_by_fsdp1(param):
            continue
        if schema.is_packed or schema.has_residual(param):
            option = "state_dtype=torch.int8" if schema.is_packed else "master_weights=True"
            raise ValueError(f"{option} is not built for FSDP1, which cannot save it; use FSDP2")
        if fitter.rule.needs_whole_tensors(group):
            raise ValueError("FSDP1 flattens the tensors that this rule sums over; use FSDP2")
        if measures and needs_norm(group) and torch.distributed.get_world_size() > 1:
            raise ValueError(
                "max_grad_norm and skip_nonfinite would see one rank's part of the gradients "
                "under FSDP1; pass step(grad_norm=...), or use its own clip_grad_norm_"
            )


def _template_after(request: LiveRequest) -> Template | None:
    """A first step at a rate of 0 may be the one that torch.distributed.checkpoint takes."""
    if not all(getattr(g["lr"], "is_cpu", True) and g["lr"] == 0 for g in request.groups):
        return None
    grads = [local(grad) for grad in grads_of(request.live_params()) if grad is not None]
    return (
        None if any(g.is_sparse for g in grads) else Template(RULES[request.rule], grad_norm(grads))
    )


def step(request: LiveRequest, fitter: Fitter) -> None:
    record = request.record
    is_first = not (record.has_stepped or fitter.state)
    if not record.has_stepped:
        _refuse_what_fsdp1_breaks(fitter, measures=request.grad_norm is None)
    if is_watched() or request.run() != STEPPED:
        step_gathered(request, fitter)
    if pinned.is_capturing():
        record.graphs.hold(request.live_params(), fitter.state, request.grad_scale is not None)
    record.has_stepped, record.template = True, _template_after(request) if is_first else None


def _validate(request: LiveRequest, may_fit: bool) -> int:
    params, rule = request.live_params(), RULES[request.rule]
    entries = _entries_of(params, request.state)
    ready = [
        p if p.requires_grad and has_own_state(e, rule) else None for p, e in zip(params, entries)
    ]
    request.columns = _columns(params, ready, entries, range(len(params)))
    request.rehearses, request.may_fit = True, may_fit
    if has_dtensors(request, params):
        request.sharded, request.shardings = request.columns, _shardings(request, ready)
    return request.run()


def rehearse(request: LiveRequest, fitter: Fitter, makes_state: bool) -> list[Tensor]:
    """Validates a step before its gradients exist. Returns the parameters that it gave a state."""
    request.record.refuse_while_blocked()
    if _validate(request, may_fit=True) == NEEDS_STATE:
        fitter.in_place()
        _validate(request, may_fit=False)
    made = fitter.make(lambda param: param.requires_grad) if makes_state else []
    try:
        if made:
            _validate(request, may_fit=False)
    except BaseException:
        fitter.forget(made)
        raise
    return made
