"""A group's options: the checks when it is added or loaded, and their plain form."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._rules import RULES, Option, Rule, is_on
from ._types import Group

# Scripts and torch's own tests look for torch's words.
_TORCH_NAMES = {"lr": "learning rate", "eps": "epsilon value"}

# The keys that some class here, or its counterpart in timm, honours.
_KNOWN_KEYS = {"decoupled_decay", *(key for rule in RULES.values() for key in rule.group_keys)}
_KNOWN_KEYS -= {"alpha", "r"}  # a program may well mean something else by these
_FOREIGN_KEYS = {name: _KNOWN_KEYS - set(rule.group_keys) for name, rule in RULES.items()}
# Under these values, and otherwise under None, False and 0, such a key asks for nothing.
_HARMLESS = {
    "bias_correction": (None, True, "global"),
    "decouple": (None, True, False),
    "grad_averaging": (None, True),
    "second_moment": (None, "per_element"),
}


def plain(value: Any) -> Any:
    """Python's own numbers and containers in place of numpy's or a config's. Tensors stay."""
    if (
        value is None
        or isinstance(value, (Tensor, bool, str, bytes))
        or type(value) in (int, float)
    ):
        return value
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        items = [plain(item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value.tolist() if hasattr(value, "tolist") else value


def state_dtype_of(group: Mapping[str, Any]) -> torch.dtype | None:
    """A checked group may have it by name."""
    dtype = group.get("state_dtype")
    return getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype


def needs_norm(group: Mapping[str, Any]) -> bool:
    return is_on(group.get("max_grad_norm")) or is_on(group.get("skip_nonfinite"))


def _check_range(group: Group, option: Option, lowest: float) -> None:
    value, name = plain(group.get(option.key)), option.key
    torch_name = _TORCH_NAMES.get(name, f"{name} value")
    if option.element >= 0:
        if not isinstance(value, (list, tuple, Tensor)) or len(value) <= option.element:
            return
        value, name = value[option.element], f"{name}[{option.element}]"
        torch_name = f"{option.key.removesuffix('s')} parameter at index {option.element}"
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"Tensor {name} must be 1-element")
    if isinstance(value, (int, float, Tensor)) and (not value >= lowest or value >= option.beyond):
        expected = option.range_in_words if lowest == option.lowest else "a finite number >= 0"
        raise ValueError(f"Invalid {torch_name}: {value}; expected {expected}")


def unhonoured_keys(rule: Rule, group: Group) -> list[str]:
    """Those under which the group asks for what only another class does."""

    def is_harmless(key: str, value: Any) -> bool:
        # timm's schedulers keep a number under `lr_scale`, and apply it themselves.
        return not isinstance(value, Tensor) and (
            key == "lr_scale" or value in _HARMLESS.get(key, (None, False))
        )

    foreign = _FOREIGN_KEYS[rule.name]
    return [key for key in group if key in foreign and not is_harmless(key, plain(group[key]))]


def has_foreign_keys(rule: Rule, group: Group) -> bool:
    """Even harmless ones. It refuses the others."""
    if _FOREIGN_KEYS[rule.name].isdisjoint(group):
        return False
    for key in unhonoured_keys(rule, group):
        raise ValueError(f"{key} is not built for {rule.name}, and would have no effect; remove it")
    return True


def check_seed(seed: Any) -> None:
    if not hasattr(seed, "__index__") or not -(2**63) <= plain(seed) < 2**64:
        raise ValueError(f"seed: expected an int of 64 bits, got {seed!r}")


def check_group(rule: Rule, group: Group, is_new: bool) -> None:
    """As in torch, only a new group must have an lr >= 0. A scheduler's may end just below."""
    for option in (*rule.options, *rule.otherwise.options):
        if "number" in option.type:
            _check_range(group, option, 0 if is_new and option.key == "lr" else option.lowest)
    check_seed(group.get("seed", 0))
    has_foreign_keys(rule, group)
    if isinstance(group.get("ema_decay"), bool):
        raise ValueError(
            f"ema_decay: expected a number in [0, 1] or None, got {group['ema_decay']}"
        )
    if group.get("differentiable"):
        raise ValueError("differentiable=True is not supported: the kernels record no graph")
    _native.check_group(rule.name, group)
    if rule.switch:  # the options that the group does not use are checked too
        _native.check_group(rule.name, {**group, rule.switch: rule.of(group) is not rule})
