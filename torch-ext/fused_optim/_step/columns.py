"""Steps a request that has columns: those of a function, of DTensors, or under torch.compile."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch.autograd.graph import increment_version

from .. import _dtensor
from .._rules import RULES, STEP
from .._torch_internals import is_watched, local_tensors
from . import dispatch
from .request import HAS_SUBCLASS, Columns, Request


def has_dtensors(request: Request, *columns: Sequence[Any]) -> bool:
    masks = request.mask if isinstance(request.mask, list) else [request.mask]
    return _dtensor.has_dtensors(set(map(type, chain(masks, *columns))))


def with_state_columns(rule: str, columns: Columns) -> Columns:
    """With a column for each state in place of the one of entries."""
    if "entry" not in columns:
        return columns
    entries = columns["entry"]
    present = {key: True for entry in entries for key in entry}
    keys = [key for key in RULES[rule].state_keys if key in present or key == STEP]
    states = {key: [entry.get(key) for entry in entries] for key in keys}
    return {"param": columns["param"], "grad": columns["grad"], **states}


def check_placements(request: Request, columns: Columns) -> None:
    _dtensor.refuse_partial(columns["param"], request.name_tensor)
    rule = RULES[request.rule]
    needs = (rule.needs_whole_rows(group) for group in request.groups)
    each = (need for need, group in zip(needs, request.groups) for _ in group["params"])
    by_rows = [param if need else None for need, param in zip(each, columns["param"])]
    _dtensor.expect_whole_rows(by_rows, request.name_tensor)
    for key in rule.sharded_keys:
        if key in columns:
            _dtensor.expect_placed_alike(key, columns[key], columns["param"], request.name_tensor)


def _localize(request: Request, columns: Columns) -> Columns:
    """The gradients are already placed like their parameters."""
    if "entry" not in columns:
        check_placements(request, columns)
    # With entries, the library takes the shards itself.
    shards = {
        key: own if "entry" in columns else local_tensors(own) for key, own in columns.items()
    }
    if "entry" not in columns:  # or else they are needed only when the library validates
        shards["noise_id"] = _dtensor.noise_ids(columns["param"])
    if RULES[request.rule].by_rows:
        shards["mask"] = _dtensor.local_masks(
            columns["param"], request.mask_of_each(), request.name_tensor
        )
    return shards


def _has_subclasses(columns: Columns) -> bool:
    return not set(map(type, chain(columns["param"], columns["grad"]))) <= _dtensor.PLAIN_TYPES


def step_columns(request: Request, columns: Columns, is_sharded: bool) -> int:
    request.grad_scale = _dtensor.whole(request.grad_scale)
    request.found_inf = _dtensor.whole(request.found_inf)
    if not is_watched():
        request.columns = _localize(request, columns) if is_sharded else columns
        # With entries, the library looks for subclasses too, and then declines.
        is_plain = "entry" in columns or not _has_subclasses(request.columns)
        if is_plain and request.run() != HAS_SUBCLASS:
            return request.outcome
    columns = with_state_columns(request.rule, columns)
    dispatch.step(request, _localize(request, columns) if is_sharded else columns)
    if is_sharded and not torch.compiler.is_compiling():
        increment_version([param for param in columns["param"] if param is not None])
    return request.outcome
