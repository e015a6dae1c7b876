"""A parameter group in a checkpoint, and which options win when it is loaded."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from torch import Tensor

from .._options import plain, state_dtype_of, unhonoured_keys
from .._rules import Rule, is_on
from .._types import Group

VERSION_KEY, FORMAT_VERSION = "format_version", 3
NO_WARMUP = "no_ema_warmup"

# If a constructor is given one of these, it stays through a load. The others only stay on.
_STORAGE = {"rounding": "stochastic", "master_weights": False, "state_dtype": None}
_ADDITIONS = {"max_grad_norm": None, "skip_nonfinite": False, "ema_decay": None}
# A flattened distributed checkpoint needs every key of the live group, but neither stores nor looks
# for an empty dict. So these can be set for a checkpoint that was saved before they were.
_NOT_STORED = ("offload", "offload_gradients", "ema_warmup")

# Tensors that only some groups have, and that no constructor takes.
_OF_ROWS = ("mask", "lr_scale")


class SavedGroup(NamedTuple):
    options: Group
    version: int  # 0 for another library's
    # The states and options that it was saved with, of those that not every group has.
    contents: Collection[str]


def _is_set(key: str, value: Any) -> bool:
    return value is not None if key == "ema_decay" else is_on(value)


def given_options(group: Group, gave_rounding: bool, signature: inspect.Signature) -> Group:
    """What is on by the class's default, as Lamb's clipping is, was not given."""
    keys = [key for key in (*_STORAGE, *_ADDITIONS) if key != "rounding" or gave_rounding]
    defaults = {key: parameter.default for key, parameter in signature.parameters.items()}
    return {
        key: value
        for key in keys
        if _is_set(key, value := group.get(key))
        and (isinstance(value, Tensor) or key == "rounding" or value != defaults.get(key))
    }


def _saved_value(value: Any, is_ours: bool) -> Any:
    """Under a program's own keys, only numpy's numbers and a config's containers are replaced."""
    package = type(value).__module__.partition(".")[0]
    stays = package in ("builtins", "collections", "torch") or isinstance(value, tuple)
    is_array = getattr(value, "ndim", 0) > 0
    return value if not is_ours and (stays or is_array) else plain(value)


def save(group: Group, rule: Rule, optional: Group, states: Sequence[str]) -> Group:
    """`optional` has the defaults of the keys that not every group has, and `states` are such."""
    saved = {key: _saved_value(value, key in rule.group_keys) for key, value in group.items()}
    saved.update({key: float(group[key]) for key in rule.shared_keys})
    # Loading writes into the live tensor.
    for key in (own for own in ("lr", *_OF_ROWS) if isinstance(saved.get(own), Tensor)):
        saved[key] = saved[key].detach().clone()
    contents = [
        key
        for key, default in optional.items()
        if key not in _NOT_STORED
        and (isinstance(value := saved.get(key, default), Tensor) or value != default)
    ]
    contents += [k for k in _OF_ROWS if isinstance(saved.get(k), Tensor) or saved.get(k) is True]
    contents += [*states, *[NO_WARMUP] * (not saved.get("ema_warmup", True))]
    # A distributed checkpoint skips what the optimizer that loads it lacks, but always brings this.
    saved[VERSION_KEY] = ";".join([str(FORMAT_VERSION), *contents]) if contents else FORMAT_VERSION
    return {**saved, **{key: {} for key in _NOT_STORED if key in saved}}


def _version_and_contents(saved: Group) -> tuple[int, list[str]]:
    if VERSION_KEY not in saved:
        return 0, []
    version, *contents = str(plain(saved[VERSION_KEY])).split(";")
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ValueError(
            f"{VERSION_KEY}: expected 1 to {FORMAT_VERSION}, got {saved[VERSION_KEY]!r}; "
            "a newer fused-optim may have saved this checkpoint"
        )
    if int(version) < 3:  # its averages had no warm-up
        contents = [NO_WARMUP] * (saved.get("ema_decay") is not None)
    return int(version), contents


def read(saved: Group, current: Group, rule: Rule, required: Sequence[str]) -> SavedGroup:
    """The saved options alone, checked for what any optimizer here needs."""
    version, contents = _version_and_contents(saved)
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
    # Releases 1 and 2 ignored other classes' keys, so their runs go on without them.
    ignored = unhonoured_keys(rule, saved) if version in (1, 2) else []
    left_out = ("params", *_NOT_STORED, *ignored)
    options = deepcopy({key: value for key, value in saved.items() if key not in left_out})
    if dtype := state_dtype_of(options):
        options["state_dtype"] = dtype
    if NO_WARMUP in contents or "ema_decay" in contents:
        options["ema_warmup"] = NO_WARMUP not in contents
    return SavedGroup(options, version, contents)


def merge(saved: Group, current: Group, given: Group, defaults: Group) -> Group:
    """The checkpoint's options win, as in torch, except over those that are `given`."""
    keys = [key for key in (*defaults, "param_names", *_OF_ROWS, *_NOT_STORED) if key in current]
    # What the run has turned on since the checkpoint goes off again.
    kept = {key: {**current, **_STORAGE, **_ADDITIONS}[key] for key in keys}
    staying = {k: v for k, v in given.items() if k in _STORAGE or not _is_set(k, saved.get(k))}
    group = {**kept, **saved, **staying, "params": current["params"], VERSION_KEY: FORMAT_VERSION}
    if group.get("ema_warmup"):
        del group["ema_warmup"]
    return group


def refuse_other_members(saved: Sequence[Group], current: Sequence[Group]) -> None:
    """States go to parameters by their position. Names that are wholly others tell nothing."""
    if len(saved) != len(current):
        raise ValueError(
            "loaded state dict has a different number of parameter groups: "
            f"expected {len(current)}, got {len(saved)}"
        )
    was, now = (
        [n for own in groups for n in own.get("param_names", ())] for groups in (saved, current)
    )
    known = set(was) if len(was) == len(now) else set()
    for old, new in zip(was, now):
        if old != new and new in known:
            raise ValueError(
                f"checkpoint: expected the parameters in this optimizer's order, got {old!r} in "
                f"the place of {new!r}"
            )


def reuse_tensors(new_groups: list[Group], old_groups: list[Group]) -> None:
    """A tensor option stays the same tensor: programs, schedulers and graphs hold on to it."""
    written: dict[int, Tensor] = {}
    for new, old in zip(new_groups, old_groups):
        for key in (own for own in ("lr", *_OF_ROWS) if isinstance(old.get(own), Tensor)):
            held, value = old[key], new[key]
            value = held.new_full(held.shape, float(value)) if key == "lr" else value
            if not isinstance(value, Tensor) or (value.shape, value.dtype) != (
                held.shape,
                held.dtype,
            ):
                continue
            # Groups that shared a tensor part if their saved values differ.
            value = value.to(held.device)
            shares = written.setdefault(id(held), value).equal(value)
            new[key] = value if not shares else held if held.equal(value) else held.copy_(value)
