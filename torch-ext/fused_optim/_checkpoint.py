"""Reads a state_dict into new groups and state, without touching the optimizer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from . import _blocks, _dtensor
from ._layout import PRECISION_DEFAULTS, STATE_DTYPES, Layout, zeros_like

FORMAT_VERSION = 1

Group = dict[str, Any]
Entry = dict[str, Any]


def plain_group(group: Group) -> Group:
    """With the dtype by name, and a tensor lr apart from the live one, which loading overwrites."""
    plain = dict(group)
    if isinstance(group.get("state_dtype"), torch.dtype):
        plain["state_dtype"] = str(group["state_dtype"]).removeprefix("torch.")
    if isinstance(group["lr"], Tensor):
        plain["lr"] = group["lr"].detach().clone()
    return plain


def same_precision(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    return all(
        a.get(key, default) == b.get(key, default) for key, default in PRECISION_DEFAULTS.items()
    )


def read_group(saved: Group, current: Group, required: tuple[str, ...]) -> Group:
    """The saved options alone, checked for what any optimizer here needs."""
    version = saved.get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise ValueError(
            f"format_version: expected {FORMAT_VERSION}, got {version!r}; "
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
    if isinstance(group.get("state_dtype"), str):
        group["state_dtype"] = STATE_DTYPES.get(group["state_dtype"], group["state_dtype"])
    return group


def merge_group(saved: Group, current: Group, defaults: Group) -> Group:
    """The checkpoint's options win, as in torch, except over a precision that was asked for."""
    kept = {key: current[key] for key in (*defaults, "param_names") if key in current}
    group = {**kept, **saved, "params": current["params"]}
    if not same_precision(current, PRECISION_DEFAULTS):
        group.update({key: current[key] for key in PRECISION_DEFAULTS if key in current})
    return group


def _expect_like(key: str, value: object, model: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Returns the local tensor. Without `dtype`, any floats of the model's kind will do."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta:
        raise ValueError(f"{key}: expected a dense tensor with data, got {type(value).__name__}")
    if value.shape != model.shape:
        raise ValueError(f"{key}: expected shape {list(model.shape)}, got {list(value.shape)}")
    if not _dtensor.placed_alike(value, model):
        raise ValueError(
            f"{key}: expected {_dtensor.describe(model)}, got {_dtensor.describe(value)}"
        )
    is_float = value.is_complex() if model.is_complex() else value.is_floating_point()
    if value.dtype != dtype if dtype else not is_float:
        raise ValueError(f"{key}: expected dtype {dtype or model.dtype}, got {value.dtype}")
    return _dtensor.local(value).detach()


def _read_step(value: Any) -> float:
    is_number = isinstance(value, (int, float)) or (
        isinstance(value, Tensor) and value.numel() == 1
    )
    if not is_number or not 0 <= float(value) < math.inf:
        raise ValueError(f"step: expected a number >= 0, got {value!r}")
    return float(value)


def _check_keys(saved: Entry, layout: Layout, versioned: bool) -> None:
    packed = _blocks.LAYOUT_KEY in saved
    required = {"step", *layout.moments}
    if packed:
        required |= {_blocks.LAYOUT_KEY, *map(_blocks.scale_key, layout.moments)}
    if not required <= set(saved) <= required | {"residual", "row_step"}:
        raise ValueError(f"expected the state {sorted(required)}, got {sorted(saved)}")
    if (packed or "residual" in saved) and not versioned:
        raise ValueError("format_version: expected one in the group of a packed state, got none")


def read_entry(
    saved: Entry, param: Tensor, layout: Layout, saved_group: Group, unchanged: bool
) -> Entry:
    """New tensors with the saved values. `unchanged`: the precision options are the same."""
    if saved_group.get("state_dtype") == torch.int8 and _blocks.LAYOUT_KEY not in saved:
        # A distributed checkpoint fills the new optimizer's tensors, and drops what that lacks.
        raise ValueError(
            "expected 8-bit states with their scales, got their codes alone; "
            "load it into an optimizer built with state_dtype=torch.int8"
        )
    _check_keys(saved, layout, "format_version" in saved_group)
    entry = layout.create(param)
    entry["step"].fill_(_read_step(saved["step"]))

    if _blocks.LAYOUT_KEY in saved:
        order = _blocks.order_in(saved[_blocks.LAYOUT_KEY], param)
        packed = _blocks.create(param, layout.moments, order)
        for key, tensor in packed.items():
            if key != _blocks.LAYOUT_KEY:
                _dtensor.local(tensor).copy_(_expect_like(key, saved[key], tensor, tensor.dtype))
        values = {} if layout.packed else _blocks.unpack(packed, layout.moments, order)
        entry.update(packed if layout.packed else {})
    else:
        values = {key: _expect_like(key, saved[key], param, None) for key in layout.moments}

    if values and layout.packed:
        _blocks.pack(values, entry, _blocks.order_in(entry[_blocks.LAYOUT_KEY], param))
    else:
        for key, value in values.items():
            # Densification code turns 16-bit states into float32 ones, and a resume must keep them.
            if unchanged and value.dtype == torch.float32 and param.element_size() == 2:
                entry[key] = zeros_like(param, value.dtype)
            _dtensor.local(entry[key]).copy_(value)

    for key, dtype in (("residual", torch.int16), ("row_step", None)):
        if key in entry and key in saved:
            _dtensor.local(entry[key]).copy_(_expect_like(key, saved[key], entry[key], dtype))
    if "row_step" in entry and "row_step" not in saved:
        _dtensor.local(entry["row_step"]).copy_(entry["step"])
    return entry


def reuse_memory(new: Entry, old: Entry) -> None:
    """Moves new values into the old tensors where they fit, so that captured graphs see them."""
    for key, value in new.items():
        held = old.get(key)
        if isinstance(value, Tensor) and isinstance(held, Tensor):
            source, target = _dtensor.local(value), _dtensor.local(held)
            forms = [(t.shape, t.stride(), t.dtype, t.device) for t in (source, target)]
            if forms[0] == forms[1]:
                target.copy_(source)
                new[key] = held


def reuse_lr_tensors(new_groups: list[Group], old_groups: list[Group]) -> None:
    """A tensor lr stays the same tensor: schedulers and captured graphs hold on to it."""
    written: dict[int, float] = {}
    for new, old in zip(new_groups, old_groups):
        held, value = old["lr"], float(new["lr"])
        if isinstance(held, Tensor):
            # Groups that shared a tensor part if their saved rates differ.
            shares = written.setdefault(id(held), value) == value
            new["lr"] = (held if shares else held.clone()).fill_(value)
