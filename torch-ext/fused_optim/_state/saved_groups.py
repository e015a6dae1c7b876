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
# Marks a group that was built like the one that is to load it, and then changed its options.
_SAME_SCRIPT = "same_script"

# The options that a constructor's choice keeps on when a checkpoint is loaded, and their defaults.
_PRECISION = {"rounding": "nearest", "master_weights": False, "state_dtype": None}
_STICKY = {**_PRECISION, "max_grad_norm": None, "skip_nonfinite": False, "ema_decay": None}


def _is_set(key: str, value: Any) -> bool:
    return value is not None if key == "ema_decay" else is_on(value) and value != _STICKY[key]


def sticky_options(group: Mapping[str, Any]) -> Group:
    """Those that are set."""
    return {key: group[key] for key in _STICKY if _is_set(key, group.get(key))}


def _summary(group: Mapping[str, Any]) -> Group:
    """A limit or a decay only counts as on, because the checkpoint's value wins anyway."""
    options = sticky_options(group)
    return {key: plain(value) if key in _PRECISION else True for key, value in options.items()}


def _precision(group: Mapping[str, Any]) -> Group:
    return {key: value for key, value in _summary(group).items() if key in _PRECISION}


def _version_of_changed_group(built_with: Group) -> str:
    return ";".join([str(FORMAT_VERSION), *(f"{k}={v}" for k, v in _summary(built_with).items())])


def _saved_value(value: Any, is_ours: bool) -> Any:
    """Under a program's own keys, only numpy's numbers and a config's containers are replaced."""
    package = type(value).__module__.partition(".")[0]
    stays = package in ("builtins", "collections", "torch") or isinstance(value, tuple)
    is_array = getattr(value, "ndim", 0) > 0
    return value if not is_ours and (stays or is_array) else plain(value)


def save(group: Group, built_with: Group, our_keys: Sequence[str]) -> Group:
    saved = {key: _saved_value(value, key in our_keys) for key, value in group.items()}
    # Loading writes into the live tensor.
    if isinstance(saved["lr"], Tensor):
        saved["lr"] = saved["lr"].detach().clone()
    # Where the state lies is not the checkpoint's business. A flattened distributed checkpoint
    # needs every key of the live group, but neither stores nor looks for an empty dict.
    if "offload" in saved:
        saved["offload"] = {}
    saved[VERSION_KEY] = FORMAT_VERSION
    if built_with.keys() - sticky_options(group) or asks_for_another_precision(group, built_with):
        # A distributed checkpoint carries only keys that every group has, and splits containers.
        saved[VERSION_KEY] = _version_of_changed_group(built_with)
    return saved


def read(saved: Group, current: Group, built_with: Group, required: Sequence[str]) -> Group:
    """The saved options alone, checked for what any optimizer here needs."""
    version = saved.get(VERSION_KEY, FORMAT_VERSION)
    is_same_script = version == _version_of_changed_group(built_with)
    if isinstance(version, str) and version.startswith(f"{FORMAT_VERSION};"):
        version = FORMAT_VERSION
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
    group = deepcopy(
        {key: value for key, value in saved.items() if key not in ("params", "offload")}
    )
    if VERSION_KEY in group:
        group[VERSION_KEY] = version
    if is_same_script:
        group[_SAME_SCRIPT] = True
    if dtype := state_dtype_of(group):
        group["state_dtype"] = dtype
    return group


def asks_for_another_precision(saved: Group, asked: Group) -> bool:
    return _precision(asked) not in ({}, _precision(saved)) and _SAME_SCRIPT not in saved


def merge(saved: Group, current: Group, asked: Group, defaults: Group) -> Group:
    """The checkpoint's options win, as in torch, but the sticky ones that are `asked` stay set."""
    keys = [
        key
        for key in (*defaults, "param_names", "offload")
        if key in current and key != "ema_decay"
    ]
    kept = {key: _STICKY[key] if key in sticky_options(current) else current[key] for key in keys}
    group = {**kept, **saved, "params": current["params"], VERSION_KEY: FORMAT_VERSION}
    if group.pop(_SAME_SCRIPT, False):
        return group
    for key, value in asked.items():
        if key in _PRECISION or not _is_set(key, saved.get(key)):
            group[key] = value
    # A precision that names no state_dtype has its usual states, unless those would be narrower.
    is_narrow = state_dtype_of(saved) in (torch.bfloat16, torch.int8)
    if is_narrow and asks_for_another_precision(saved, asked):
        group["state_dtype"] = asked.get("state_dtype")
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
