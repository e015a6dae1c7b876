"""What the optimizers that step every element share: clipping and master weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import _dtensor
from ._checks import expect_betas
from ._hooks import hooked_on_demand
from ._layout import Layout, precision_flags
from ._optimizer import Closure, FusedOptimizer, evaluate
from ._settings import MAXIMIZE, SKIP_NONFINITE, Settings, flag, signed_seed

DENSE_KEYS = (
    "betas",
    "eps",
    "weight_decay",
    "maximize",
    "max_grad_norm",
    "skip_nonfinite",
    "rounding",
    "master_weights",
    "state_dtype",
    "seed",
)


class DenseOptimizer(FusedOptimizer):
    @hooked_on_demand
    def step(self, closure: Closure | None = None) -> Any:
        """Steps every parameter that has a gradient, and returns the closure's loss."""
        loss = evaluate(closure)
        self._step()
        return loss

    def _dense_settings(self, group: Mapping[str, Any], flags: int) -> Settings:
        betas = (*expect_betas(group["betas"], self._beta_count), 0.0)
        limit = group["max_grad_norm"] or 0.0
        return Settings(
            flags
            | flag(MAXIMIZE, group["maximize"])
            | flag(SKIP_NONFINITE, group["skip_nonfinite"])
            | precision_flags(group),
            signed_seed(group["seed"]),
            betas[0],
            betas[1],
            betas[2],
            group["eps"],
            group["weight_decay"],
            # An infinite limit measures the norm without clipping.
            1e300 if limit == math.inf else limit,
        )

    def master_weight(self, param: Tensor) -> Tensor:
        """A float32 copy of `param`, exact if it is bfloat16 with `master_weights=True`."""
        self._layout_of(param)
        weight = _dtensor.local(param).detach().to(torch.float32, copy=True)
        residual = self.state.get(param, {}).get("residual")
        if residual is not None:
            magnitude = (weight.abs().view(torch.int32) + _dtensor.local(residual)).clamp_(min=0)
            weight = magnitude.view(torch.float32).copysign_(weight)
        return _dtensor.like(param, weight)

    @torch.no_grad()
    def set_master_weight(self, param: Tensor, value: Tensor) -> None:
        """Sets `param` to the float32 `value`, without loss. Its moments stay as they are."""
        layout = self._layout_of(param)
        if param.dtype != torch.float32 and not layout.has_residual(param):
            raise ValueError(
                f"param: expected float32, or bfloat16 with master_weights=True, got {param.dtype}"
            )
        if value.shape != param.shape or not _dtensor.placed_alike(value, param):
            expected, got = (
                f"{_dtensor.describe(t)} of shape {list(t.shape)}" for t in (param, value)
            )
            raise ValueError(f"value: expected {expected}, got {got}")
        weight = _dtensor.local(value).to(torch.float32)
        if layout.has_residual(param):
            entry = self.state.get(param) or layout.create(param)
            # The split of MasterBFloat16 in csrc/core/storage.h.
            bits = weight.view(torch.int32).masked_fill(weight.isnan(), 0x7FC00000)
            _dtensor.local(entry["residual"]).copy_(bits.to(torch.int16))
            weight = ((bits + 0x8000) >> 16).to(torch.int16).view(torch.bfloat16)
            self.state[param] = entry
        _dtensor.local(param).copy_(weight)
        torch.autograd.graph.increment_version(param)

    def _layout_of(self, param: Tensor) -> Layout:
        for group in self.param_groups:
            if any(param is member for member in group["params"]):
                return self._layout(group)
        raise ValueError("param: expected a parameter of this optimizer, got another tensor")
