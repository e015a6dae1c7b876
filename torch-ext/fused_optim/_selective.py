"""Selective Adam: Adam on the visible rows only."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ._checks import expect_betas
from ._hooks import hooked_on_demand
from ._layout import Layout, precision_flags
from ._native import operands_from_lists, run_step
from ._ops import ops
from ._optimizer import Closure, FusedOptimizer, Params, evaluate
from ._settings import (
    GIVEN_STEP,
    NO_BIAS_CORRECTION,
    PER_ROW_STEPS,
    Groups,
    Number,
    Settings,
    flag,
    signed_seed,
)

_selective_adam_step = ops.selective_adam_step.default

_BIAS_CORRECTIONS = {"global": 0, "none": NO_BIAS_CORRECTION, "per_row": PER_ROW_STEPS}


def selective_adam(
    param: Tensor | Sequence[Tensor],
    grad: Tensor | Sequence[Tensor],
    exp_avg: Tensor | Sequence[Tensor],
    exp_avg_sq: Tensor | Sequence[Tensor],
    mask: Tensor | None,
    step: int | Tensor,
    lr: Number | Sequence[Number],
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float = 0.0,
    *,
    bias_correction: bool = True,
) -> None:
    """One Adam step, in place, on the rows where `mask` is nonzero. Hidden rows keep every bit.

    It takes one tensor each, or lists that share the mask, and then `lr` may be a list too.
    `mask=None` selects the rows with a nonzero gradient. `step` counts from 1 and is only read.
    """
    if not isinstance(bias_correction, bool):
        raise TypeError(f"bias_correction: expected True or False, got {bias_correction!r}")
    params, grads, exp_avgs, exp_avg_sqs = (
        [t] if isinstance(t, Tensor) else t for t in (param, grad, exp_avg, exp_avg_sq)
    )
    states = {"exp_avgs": exp_avgs, "exp_avg_sqs": exp_avg_sqs}
    operands = operands_from_lists(params, grads, states, None, _checked_mask(mask))
    lrs: list[Any] = list(lr) if isinstance(lr, (list, tuple)) else [lr] * len(params)
    if len(lrs) != len(params):
        raise ValueError(f"lr: expected length {len(params)} like params, got {len(lrs)}")
    flags = GIVEN_STEP | flag(NO_BIAS_CORRECTION, not bias_correction)
    settings = Settings(
        flags, beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay, step=step
    )
    groups = Groups([1] * len(params), [0] * len(params), lrs, [settings])
    run_step(
        _selective_adam_step,
        operands._replace(grads=_by_rows(operands.grads)),
        groups,
        by_rows=True,
    )


def _checked_mask(mask: object) -> Tensor | None:
    if mask is not None and not isinstance(mask, Tensor):
        raise TypeError(f"mask: expected a tensor or None, got {type(mask).__name__}")
    return mask


def _by_rows(grads: Sequence[Tensor]) -> list[Tensor]:
    """The op takes sparse gradients whose entries are whole rows."""
    return [g.to_dense().to_sparse(1) if g.is_sparse and g.sparse_dim() != 1 else g for g in grads]


class SelectiveAdam(FusedOptimizer):
    """Adam on the visible rows only, for Gaussian splatting and embeddings.

    Args:
        bias_correction: "global" counts all steps, "per_row" those in which the row was visible,
            and "none" leaves the correction out, as gsplat does.
        rounding, seed, fused: as in `Adam`.
        state_dtype: torch.float32, for float32 states beside 16-bit weights.
    """

    _op = _selective_adam_step
    _by_rows = True
    _option_keys = (
        "betas",
        "eps",
        "weight_decay",
        "bias_correction",
        "rounding",
        "state_dtype",
        "seed",
    )

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        bias_correction: Literal["global", "none", "per_row"] = "global",
        foreach: bool | None = None,
        capturable: bool = False,
        fused: bool | None = None,
        rounding: Literal["nearest", "stochastic"] = "nearest",
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": tuple(betas),
            "eps": eps,
            "weight_decay": weight_decay,
            "bias_correction": bias_correction,
            "foreach": foreach,
            "capturable": capturable,
            "fused": fused,
            "rounding": rounding,
            "state_dtype": state_dtype,
            "seed": seed,
        }
        super().__init__(params, defaults)

    @hooked_on_demand
    def step(  # type: ignore[override]
        self, visibility_mask: Tensor | Closure | None = None, closure: Closure | None = None
    ) -> Any:
        """Steps the rows where the mask is nonzero; without one, those with a nonzero gradient.

        Returns the closure's loss, or without a closure the groups' learning rates.
        """
        if callable(visibility_mask) and closure is None:
            visibility_mask, closure = None, visibility_mask
        mask = _checked_mask(visibility_mask)
        loss = evaluate(closure)
        self._step(mask)
        return [group["lr"] for group in self.param_groups] if closure is None else loss

    def zero_grad(self, set_to_none: bool = False) -> None:
        super().zero_grad(set_to_none)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        for option in ("amsgrad", "maximize", "master_weights", "max_grad_norm", "skip_nonfinite"):
            if group.get(option):
                raise ValueError(f"{option} is not built for SelectiveAdam")

    def _settings(self, group: Mapping[str, Any]) -> Settings:
        correction = group["bias_correction"]
        if correction not in _BIAS_CORRECTIONS:
            raise ValueError(
                f"bias_correction: expected 'global', 'none' or 'per_row', got {correction!r}"
            )
        if group["state_dtype"] not in (None, torch.float32):
            raise ValueError(f"state_dtype={group['state_dtype']} is not built for SelectiveAdam")
        beta1, beta2 = expect_betas(group["betas"], 2)
        flags = _BIAS_CORRECTIONS[correction] | precision_flags(group)
        return Settings(
            flags,
            signed_seed(group["seed"]),
            beta1,
            beta2,
            0.0,
            group["eps"],
            group["weight_decay"],
        )

    def _layout(self, group: Mapping[str, Any]) -> Layout:
        return Layout(
            ("exp_avg", "exp_avg_sq"),
            group["state_dtype"],
            per_row=group["bias_correction"] == "per_row",
        )

    def _prepare_grads(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        return _by_rows(grads)
