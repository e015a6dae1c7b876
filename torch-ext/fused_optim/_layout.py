"""Which tensors make up a parameter's state under a group's options, and how they start."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _blocks, _dtensor
from ._settings import BFLOAT16_STATES, INT8_STATES, MASTER_WEIGHTS, STOCHASTIC, flag

PRECISION_DEFAULTS = {"rounding": "nearest", "master_weights": False, "state_dtype": None}
STATE_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}


def precision_flags(group: Mapping[str, Any]) -> int:
    rounding, dtype = group["rounding"], group["state_dtype"]
    if rounding not in ("nearest", "stochastic"):
        raise ValueError(f"rounding: expected 'nearest' or 'stochastic', got {rounding!r}")
    if dtype not in (None, torch.float32, torch.bfloat16, torch.int8):
        raise ValueError(
            "state_dtype: expected None, torch.float32, torch.bfloat16 or torch.int8, "
            f"got {dtype!r}"
        )
    return (
        flag(STOCHASTIC, rounding == "stochastic")
        | flag(MASTER_WEIGHTS, group.get("master_weights"))
        | flag(BFLOAT16_STATES, dtype == torch.bfloat16)
        | flag(INT8_STATES, dtype == torch.int8)
    )


class Layout(NamedTuple):
    moments: tuple[str, ...]
    state_dtype: torch.dtype | None
    master_weights: bool = False
    per_row: bool = False

    @property
    def packed(self) -> bool:
        return self.state_dtype == torch.int8

    def has_residual(self, param: Tensor) -> bool:
        return self.master_weights and param.dtype == torch.bfloat16

    def keys(self, residual: bool) -> tuple[str, ...]:
        """All but "step", in the order in which the ops take them."""
        keys = self.moments
        if self.packed:
            keys += tuple(_blocks.scale_key(key) for key in self.moments)
        return keys + (("residual",) if residual else ()) + (("row_step",) if self.per_row else ())

    def moment_dtype(self, param: Tensor) -> torch.dtype:
        dtype = self.state_dtype
        if dtype is None:
            return torch.float32 if self.has_residual(param) else param.dtype
        if dtype == torch.float32 and param.dtype in (torch.complex32, torch.complex64):
            return torch.complex64
        if param.dtype in (torch.float32, torch.bfloat16) or (param.dtype, dtype) == (
            torch.float16,
            torch.float32,
        ):
            return dtype
        raise ValueError(f"state_dtype={dtype} is not built for parameters of dtype {param.dtype}")

    def create(self, param: Tensor) -> dict[str, Any]:
        shard, dtype = _dtensor.local(param), self.moment_dtype(param)
        entry: dict[str, Any] = {"step": torch.zeros((), dtype=torch.float32, device=shard.device)}
        if self.packed:
            entry.update(_blocks.create(param, self.moments))
        else:
            entry.update({key: zeros_like(param, dtype) for key in self.moments})
        if self.has_residual(param):
            entry["residual"] = zeros_like(param, torch.int16)
        if self.per_row:
            rows = torch.zeros(shard.shape[:1], dtype=torch.float32, device=shard.device)
            entry["row_step"] = _dtensor.like(param, rows, param.shape[:1])
        return entry


def zeros_like(param: Tensor, dtype: torch.dtype) -> Tensor:
    return _dtensor.like(param, torch.zeros_like(_dtensor.local(param), dtype=dtype))
