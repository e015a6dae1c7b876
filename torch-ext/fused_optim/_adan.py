"""Adan: adaptive Nesterov momentum (Xie et al., 2022)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from . import _dtensor
from ._checkpoint import Entry, Group
from ._dense import DENSE_KEYS, DenseOptimizer
from ._layout import Layout
from ._native import operands_from_lists, run_step
from ._ops import ops
from ._optimizer import Params
from ._settings import DECOUPLED_DECAY, MAXIMIZE, Number, Settings, flag, one_group

adan_step = ops.adan_step.default

MOMENTS = ("exp_avg", "exp_avg_sq", "exp_avg_diff", "neg_pre_grad")


def adan(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    exp_avg_diffs: Sequence[Tensor],
    neg_pre_grads: Sequence[Tensor],
    state_steps: Sequence[Tensor],
    *,
    beta1: float,
    beta2: float,
    beta3: float,
    lr: Number,
    weight_decay: float,
    eps: float,
    no_prox: bool = False,
    maximize: bool = False,
    grad_scale: Number | None = None,
    found_inf: Number | None = None,
) -> None:
    """One Adan step on all tensors, in place. All states start at zero.

    `state_steps`, `grad_scale` and `found_inf` are as in `fused_adamw`.
    """
    states = named_states([exp_avgs, exp_avg_sqs, exp_avg_diffs, neg_pre_grads])
    operands = operands_from_lists(params, grads, states, state_steps)
    flags = flag(DECOUPLED_DECAY, no_prox) | flag(MAXIMIZE, maximize)
    settings = Settings(flags, 0, beta1, beta2, beta3, eps, weight_decay)
    run_step(
        adan_step,
        operands,
        one_group(len(params), lr, settings),
        grad_scale=grad_scale,
        found_inf=found_inf,
    )


def named_states(lists: Sequence[Sequence[Tensor]]) -> dict[str, Sequence[Tensor]]:
    return {f"{key}s": tensors for key, tensors in zip(MOMENTS, lists)}


class Adan(DenseOptimizer):
    """Adan with the arguments of sail-sg's class. It also loads sail-sg's and timm's checkpoints.

    `no_prox` decays weights before the update, as AdamW does, and not by division after it. The
    keyword-only options are those of `Adam`.
    """

    _op = adan_step
    _beta_count = 3
    _option_keys = (*DENSE_KEYS, "no_prox")

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: tuple[Number, Number, Number] = (0.98, 0.92, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 0.0,
        no_prox: bool = False,
        foreach: bool | None = True,
        fused: bool | None = False,
        *,
        maximize: bool = False,
        capturable: bool = False,
        skip_nonfinite: bool = False,
        rounding: Literal["nearest", "stochastic"] = "nearest",
        master_weights: bool = False,
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": tuple(betas),
            "eps": eps,
            "weight_decay": weight_decay,
            "max_grad_norm": max_grad_norm,
            "no_prox": no_prox,
            "foreach": foreach,
            "fused": fused,
            "maximize": maximize,
            "capturable": capturable,
            "skip_nonfinite": skip_nonfinite,
            "rounding": rounding,
            "master_weights": master_weights,
            "state_dtype": state_dtype,
            "seed": seed,
        }
        super().__init__(params, defaults)

    @torch.no_grad()
    def restart_opt(self) -> None:
        """Resets the step counters and the moments. Master weights keep their precision."""
        for entry in self.state.values():
            for key, value in entry.items():
                if isinstance(value, Tensor) and key != "residual":
                    _dtensor.local(value).zero_()

    def _settings(self, group: Mapping[str, Any]) -> Settings:
        if group.get("caution"):
            raise ValueError("timm's caution=True is not built")
        return self._dense_settings(group, flag(DECOUPLED_DECAY, group["no_prox"]))

    def _layout(self, group: Mapping[str, Any]) -> Layout:
        return Layout(MOMENTS, group["state_dtype"], bool(group["master_weights"]))

    def _adopt_group(self, group: Group) -> None:
        group.pop("step", None)

    def _adopt_entry(self, entry: Entry, saved_group: Group) -> Entry:
        if "step" in entry or "step" not in saved_group:
            return entry
        # timm and sail-sg count in the group, and have no previous gradient after restart_opt().
        adopted = {**entry, "step": saved_group["step"]}
        if saved_group["step"] == 0 and "exp_avg" in entry:
            adopted["neg_pre_grad"] = torch.zeros_like(entry["exp_avg"])
        return adopted
