"""AdamW and Adam."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ._checkpoint import Group
from ._dense import DENSE_KEYS, DenseOptimizer
from ._layout import Layout
from ._native import operands_from_lists, run_step
from ._ops import ops
from ._optimizer import Params
from ._settings import (
    AMSGRAD,
    DECOUPLED_DECAY,
    MAXIMIZE,
    SKIP_ZERO_GRADS,
    Number,
    Settings,
    flag,
    one_group,
)

_adam_step = ops.adam_step.default


def fused_adamw(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    max_exp_avg_sqs: Sequence[Tensor],
    state_steps: Sequence[Tensor],
    amsgrad: bool,
    beta1: float,
    beta2: float,
    lr: Number,
    weight_decay: float,
    eps: float,
    maximize: bool,
    *,
    grad_scale: Number | None = None,
    found_inf: Number | None = None,
) -> None:
    """One AdamW step on all tensors, in place.

    `state_steps` are 0-d float32 tensors, incremented before use. `max_exp_avg_sqs` is empty unless
    `amsgrad`. Gradients are divided by `grad_scale` and written back; a nonzero `found_inf` skips
    the step.
    """
    flags = DECOUPLED_DECAY | flag(AMSGRAD, amsgrad) | flag(MAXIMIZE, maximize)
    settings = Settings(flags, beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay)
    step_lists(
        params,
        grads,
        exp_avgs,
        exp_avg_sqs,
        max_exp_avg_sqs,
        state_steps,
        lr,
        settings,
        grad_scale,
        found_inf,
    )


def step_lists(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    max_exp_avg_sqs: Sequence[Tensor],
    state_steps: Sequence[Tensor],
    lr: Number,
    settings: Settings,
    grad_scale: Number | None = None,
    found_inf: Number | None = None,
) -> None:
    states = {"exp_avgs": exp_avgs, "exp_avg_sqs": exp_avg_sqs}
    if settings.flags & AMSGRAD:
        states["max_exp_avg_sqs"] = max_exp_avg_sqs
    elif len(max_exp_avg_sqs) != 0:
        raise ValueError(
            f"max_exp_avg_sqs: expected length 0 without amsgrad, got {len(max_exp_avg_sqs)}"
        )
    operands = operands_from_lists(params, grads, states, state_steps)
    run_step(
        _adam_step,
        operands,
        one_group(len(params), lr, settings),
        grad_scale=grad_scale,
        found_inf=found_inf,
    )


def _check_like_torch(options: Group) -> None:
    """torch refuses these combinations, so a script that has them could not move back to it."""
    tensors = [isinstance(beta, Tensor) for beta in options["betas"]]
    if not all(tensors) and not all(isinstance(beta, float) for beta in options["betas"]):
        raise ValueError("betas must be either both floats or both Tensors")
    if options["foreach"] and not options["capturable"]:
        for name, value in (("lr", options["lr"]), ("betas[0]", options["betas"][0])):
            if isinstance(value, Tensor):
                raise ValueError(
                    f"{name} as a Tensor is not supported for capturable=False and foreach=True"
                )
    if options["fused"] and options["foreach"]:
        raise RuntimeError("`fused` and `foreach` cannot be `True` together.")


class Adam(DenseOptimizer):
    """`torch.optim.Adam`, with clipping and precision options inside the same pass.

    Args:
        skip_zero_grads: leave an element and its moments alone where its gradient is exactly 0.
        max_grad_norm: clip to this global norm, without rewriting the gradients.
        skip_nonfinite: skip a step whose gradient norm is inf or NaN.
        rounding: "stochastic" rounds every bfloat16 store without bias.
        master_weights: keep bfloat16 weights exact as float32, with a 16-bit residual.
        state_dtype: torch.float32, torch.bfloat16 or torch.int8; by default the parameter's.
        seed: of the rounding noise.
        fused: opt in to GradScaler's sync-free protocol. The kernels run either way, and `foreach`
            and `capturable` change nothing.
    """

    _op = _adam_step
    _option_keys = (*DENSE_KEYS, "amsgrad", "decoupled_weight_decay", "skip_zero_grads")
    _saved_keys = ("lr", "betas", "eps", "weight_decay", "amsgrad")

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        skip_zero_grads: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        rounding: Literal["nearest", "stochastic"] = "nearest",
        master_weights: bool = False,
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
    ) -> None:
        if fused and differentiable:
            raise RuntimeError("`fused` does not support `differentiable`")
        defaults = {
            "lr": lr,
            "betas": tuple(betas),
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
            "skip_zero_grads": skip_zero_grads,
            "max_grad_norm": max_grad_norm,
            "skip_nonfinite": skip_nonfinite,
            "rounding": rounding,
            "master_weights": master_weights,
            "state_dtype": state_dtype,
            "seed": seed,
        }
        super().__init__(params, defaults)
        _check_like_torch(defaults)

    def _settings(self, group: Mapping[str, Any]) -> Settings:
        if group["skip_zero_grads"] and group["state_dtype"] == torch.int8:
            raise ValueError("skip_zero_grads is not built for state_dtype=torch.int8")
        flags = flag(AMSGRAD, group["amsgrad"]) | flag(SKIP_ZERO_GRADS, group["skip_zero_grads"])
        return self._dense_settings(
            group, flags | flag(DECOUPLED_DECAY, group["decoupled_weight_decay"])
        )

    def _layout(self, group: Mapping[str, Any]) -> Layout:
        moments = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]
        return Layout(moments, group["state_dtype"], bool(group["master_weights"]))


class AdamW(Adam):
    """`torch.optim.AdamW`, with clipping and precision options inside the same pass. See `Adam`."""

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        rounding: Literal["nearest", "stochastic"] = "nearest",
        master_weights: bool = False,
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad,
            maximize=maximize, decoupled_weight_decay=True, foreach=foreach, capturable=capturable,
            differentiable=differentiable, fused=fused, max_grad_norm=max_grad_norm,
            skip_nonfinite=skip_nonfinite, rounding=rounding, master_weights=master_weights,
            state_dtype=state_dtype, seed=seed,
        )  # fmt: skip

    def _adopt_group(self, group: Group) -> None:
        group["decoupled_weight_decay"] = True
