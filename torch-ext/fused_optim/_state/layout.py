"""Which tensors make up a parameter's state under a group's options, and how they start."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import _dtensor
from .._options import state_dtype_of
from .._rules import AVERAGE, RESIDUAL, STEP, Rule
from .._torch_internals import is_fake, local
from .._types import Entry, Group
from . import blocks, master, pinned


def is_16_bit(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16, torch.complex32)


def widened(param: Tensor) -> torch.dtype:
    return torch.complex64 if param.is_complex() else torch.float32


def zeros_like(param: Tensor, dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    return _dtensor.like(param, torch.zeros_like(local(param), dtype=dtype, device=device))


def new_counter(param: Tensor, step: float) -> Tensor:
    return torch.full((), step, dtype=torch.float32, device=local(param).device)


def row_square_dtype(param: Tensor) -> torch.dtype:
    return torch.float64 if param.dtype in (torch.float64, torch.complex128) else torch.float32


def for_each_row(param: Tensor, value: float, dtype: torch.dtype = torch.float32) -> Tensor:
    shard = local(param)
    rows = torch.full(shard.shape[:1], value, dtype=dtype, device=shard.device)
    return _dtensor.like(param, rows, param.shape[:1])


class Layout:
    def __init__(self, rule: Rule, group: Mapping[str, Any]) -> None:
        self.rule = rule = rule.of(group)
        used = [state for state in rule.states if state.is_used_by(group)]
        self.moments = [state for state in used if not state.counts_rows]
        self.row_steps = next((state for state in used if state.counts_rows), None)
        self.row_squares = next((state for state in used if state.is_per_row(group)), None)
        self.state_dtype = state_dtype_of(group)
        self.is_packed = self.state_dtype == torch.int8
        self.master_weights = bool(group.get("master_weights"))
        self.is_stochastic = group.get("rounding") != "nearest"
        self.averages = group.get("ema_decay") is not None
        self.offloads = bool(group.get("offload"))

    def is_offloaded(self, param: Tensor) -> bool:
        return self.offloads and pinned.gpu_of(param) is not None

    def device_for(self, param: Tensor) -> torch.device:
        """Of the states that `offload` moves."""
        return torch.device("cpu") if self.is_offloaded(param) else local(param).device

    def misplaced(self, entry: Entry, param: Tensor) -> list[str]:
        """The keys of the tensors that are in pinned memory and should not be, or the reverse."""
        # The states of a model that was moved to the CPU may stay where they are.
        if pinned.gpu_of(param) is None:
            return []
        return [
            key
            for key in self.rule.offloaded_keys
            if isinstance(value := entry.get(key), Tensor)
            and value.layout == torch.strided
            and local(value).numel() > 0
            and pinned.is_ours(value) != self.offloads
        ]

    def settled(self, entry: Entry, param: Tensor) -> Entry:
        """An entry that was made on `device_for(param)`, in pinned memory if it is offloaded."""
        gpu = pinned.gpu_of(param)
        # A fake parameter is only there to be measured.
        if not self.offloads or gpu is None or is_fake(param):
            return entry
        return {**entry, **{k: pinned.copy_of(entry[k], gpu) for k in self.misplaced(entry, param)}}

    def on_device(self, entry: Entry, param: Tensor) -> Entry:
        """An offloaded entry beside its parameter, where collectives can reach it."""
        moved = {
            key: _dtensor.like(value, local(value).to(local(param).device), value.shape)
            for key, value in entry.items()
            if key in self.rule.offloaded_keys
        }
        return {**entry, **moved}

    def has_residual(self, param: Tensor) -> bool:
        return self.master_weights and param.dtype == torch.bfloat16

    def moment_dtype(self, param: Tensor, found: torch.dtype | None = None) -> torch.dtype:
        """If no dtype is asked for, float32 that is `found` beside 16-bit weights stays."""
        asked = self.state_dtype
        if asked is None:
            # float16 has too little range for a second moment.
            lacks_range = self.is_stochastic and param.dtype in (torch.float16, torch.complex32)
            was_wide = is_16_bit(param.dtype) and found == widened(param)
            is_wide = self.has_residual(param) or lacks_range or was_wide
            return widened(param) if is_wide else param.dtype
        if asked == torch.float32 and (is_16_bit(param.dtype) or param.dtype == widened(param)):
            return widened(param)
        if param.dtype in (torch.float32, torch.bfloat16):
            return asked
        raise ValueError(f"state_dtype={asked} is not built for parameters of dtype {param.dtype}")

    def create(self, param: Tensor) -> Entry:
        entry, dtype = {STEP: new_counter(param, 0)}, self.moment_dtype(param)
        device = self.device_for(param)
        if self.is_packed:
            entry.update(blocks.create(param, self.moments, device))
        else:
            entry.update(
                {
                    state.key: zeros_like(param, dtype, device)
                    for state in self.moments
                    if state != self.row_squares
                }
            )
        if self.row_squares:
            entry[self.row_squares.key] = for_each_row(param, 0, row_square_dtype(param))
        if self.has_residual(param):
            entry[RESIDUAL] = master.new_residual(param, device)
        if self.averages:
            entry[AVERAGE] = master.exact_weight(param, None, device)
        if self.row_steps:
            entry[self.row_steps.key] = for_each_row(param, 0)
        return self.settled(entry, param)


def pinned_bytes(rule: Rule, groups: Sequence[Group]) -> int:
    """What the offloaded states of all trainable parameters take."""
    total = 0
    for group in groups:
        layout = Layout(rule, group)
        for param in group["params"]:
            if (param.requires_grad or param.grad is not None) and layout.is_offloaded(param):
                entry = layout.create(torch.empty_like(local(param), device="meta"))
                total += sum(
                    entry[key].nbytes for key in layout.rule.offloaded_keys if key in entry
                )
    return total


@contextmanager
def explaining_shortage(rule: Rule, groups: Sequence[Group]) -> Iterator[None]:
    try:
        yield
    except pinned.Shortage as error:
        needed = pinned_bytes(rule, groups)
        raise RuntimeError(
            f"offload=True needs {needed / 2**30:.2f} GiB ({needed} bytes) of pinned host memory "
            f"for the state, and could not get it: {error}"
        ) from None
