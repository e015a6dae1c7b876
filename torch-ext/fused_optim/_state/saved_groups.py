"""A parameter group in a checkpoint, and which options win when it is loaded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from .._options import plain, state_dtype_of
from .._rules import is_on
from .._types import Group

VERSION_KEY, FORMAT_VERSION = "format_version", 2
# What a group was built with, if the run has changed any of that since.
BUILT_WITH = "built_with"

# The options that a constructor's choice keeps on when a checkpoint is loaded, and their defaults.
_PRECISION = {"rounding": "nearest", "master_weights": False, "state_dtype": None}
_STICKY = {**_PRECISION, "max_grad_norm": None, "skip_nonfinite": False, "ema_decay": None}


def _is_set(key: str, value: Any) -> bool:
    return value is not None if key == "ema_decay" else is_on(value) and value != _STICKY[key]


def sticky_options(group: Mapping[str, Any]) -> Group:
    """Those that are set, in a form that compares."""
    values = {key: plain(group[key]) for key in _STICKY if _is_set(key, group.get(key))}
    return {key: "tensor" if isinstance(v, Tensor) else v for key, v in values.items()}


def save(group: Group, built_with: Group) -> Group:
    saved = {key: plain(value) for key, value in group.items() if key != BUILT_WITH}
    # Loading writes into the live tensor.
    if isinstance(saved["lr"], Tensor):
        saved["lr"] = saved["lr"].detach().clone()
    if built_with and built_with != sticky_options(group):
        saved[BUILT_WITH] = built_with
    return {**saved, VERSION_KEY: FORMAT_VERSION}


def read(saved: Group, current: Group, required: Sequence[str]) -> Group:
    """The saved options alone, checked for what any optimizer here needs."""
    version = saved.get(VERSION_KEY, FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{VERSION_KEY}: expected 1 to {FORMAT_VERSION}, got {version!r}; "
            "a newer fused-optim may have saved this checkpoint"
        )
    missing = [key for key in ("params", *required) if key not in saved]
    if missing:
        raise ValueError(
            f"expected the keys {missing}, got {sorted(saved)}; is it from another optimizer?"
        )
    if len(saved["params"]) != len(current["params"]):
        raise ValueError(
            "loaded state dict contains a parameter group that doesn't match the size of "
            f"optimizer's group: expected {len(current['params'])} parameters, "
            f"got {len(saved['params'])}"
        )
    group = deepcopy({key: value for key, value in saved.items() if key != "params"})
    if dtype := state_dtype_of(group):
        group["state_dtype"] = dtype
    return group


def asks_for_another_precision(saved: Group, current: Group) -> bool:
    asked, found = (
        {key: value for key, value in sticky_options(group).items() if key in _PRECISION}
        for group in (current, saved)
    )
    return bool(asked) and asked != found and not _was_changed_by_the_run(saved, current)


def _was_changed_by_the_run(saved: Group, current: Group) -> bool:
    """Whether this optimizer was built like the saved one, which then changed its options."""
    return saved.get(BUILT_WITH) == sticky_options(current)


def merge(saved: Group, current: Group, defaults: Group) -> Group:
    """The checkpoint's options win, as in torch, but what this optimizer has set stays set."""
    kept = {key: current[key] for key in (*defaults, "param_names") if key in current}
    group = {**kept, **saved, "params": current["params"], VERSION_KEY: FORMAT_VERSION}
    group.pop(BUILT_WITH, None)
    if _was_changed_by_the_run(saved, current):
        return {key: value for key, value in group.items() if key in saved or key not in _STICKY}
    for key in sticky_options(current):
        if key in _PRECISION or not _is_set(key, saved.get(key)):
            group[key] = current[key]
    # A precision that names no state_dtype has its usual states, unless those would be narrower.
    is_narrow = state_dtype_of(saved) in (torch.bfloat16, torch.int8)
    if is_narrow and asks_for_another_precision(saved, current):
        group["state_dtype"] = current["state_dtype"]
    return group


def reuse_lr_tensors(new_groups: list[Group], old_groups: list[Group]) -> None:
    """A tensor lr stays the same tensor: schedulers and captured graphs hold on to it."""
    written: dict[int, float] = {}
    for new, old in zip(new_groups, old_groups):
        held, value = old["lr"], float(new["lr"])
        if isinstance(held, Tensor):
            # Groups that shared a tensor part if their saved rates differ.
            shares = written.setdefault(id(held), value) == value
            new["lr"] = (held if shares else held.clone()).fill_(value)
