"""Selective Adam: Adam on the visible rows only."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .._optimizer import FusedOptimizer, evaluate
from .._step.functional import expect_list, refuse_negative, step_lists
from .._types import Closure, Number, Params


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
    given = {"param": param, "grad": grad, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    columns: dict[str, Any] = {k: [t] if isinstance(t, Tensor) else t for k, t in given.items()}
    params = columns["param"]
    expect_list("params", params)
    if not isinstance(lr, (list, tuple)):
        groups = [{"params": params, "lr": lr}]
    elif len(lr) == len(params):
        groups = [{"params": [own], "lr": rate} for own, rate in zip(params, lr)]
    else:
        raise ValueError(f"lr: expected length {len(params)} like params, got {len(lr)}")
    for group in groups:
        refuse_negative("lr", group["lr"])
        group.update(betas=(beta1, beta2), eps=eps, weight_decay=weight_decay)
        group.update(step=step if bias_correction else 1)
        group.update(bias_correction="global" if bias_correction else "none")
    step_lists("selective_adam", columns, groups, mask=_checked_mask(mask))


def _checked_mask(mask: object) -> Tensor | None:
    if mask is not None and not isinstance(mask, Tensor):
        raise TypeError(f"mask: expected a tensor or None, got {type(mask).__name__}")
    return mask


class SelectiveAdam(FusedOptimizer):
    """Adam on the visible rows only, for Gaussian splatting and embeddings.

    Args:
        bias_correction: "global" counts all steps, "per_row" those in which the row was visible,
            and "none" leaves the correction out, as gsplat does.
        rounding, seed, fused: as in `Adam`.
        state_dtype: torch.float32, for float32 states beside 16-bit weights.
    """

    _rule_name = "selective_adam"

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
        state_dtype: torch.dtype | str | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(params, locals())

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
        self._take_step(mask, None)
        return [group["lr"] for group in self.param_groups] if closure is None else loss

    def zero_grad(self, set_to_none: bool = False) -> None:
        super().zero_grad(set_to_none)

    def _required_keys(self) -> list[str]:
        return ["lr", "betas", "eps"]  # SparseAdam has no weight_decay
