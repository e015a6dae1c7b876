"""Selective Adam: Adam on the visible rows only."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .._optimizer import FusedOptimizer, evaluate
from .._options import plain
from .._step.functional import expect_list, refuse_negative, step_lists
from .._types import Closure, Group, Masks, Number, Params, Rounding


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
    rounding: Rounding = "stochastic",
    seed: int = 0,
) -> None:
    """One Adam step, in place, on the rows where `mask` is nonzero. Hidden rows keep every bit.

    Args:
        param, grad, exp_avg, exp_avg_sq: a tensor each, or lists whose tensors share the mask.
        mask: an element for each row, or None for the rows with a nonzero gradient.
        step: counts from 1, and is only read.
        lr: the learning rate, or with lists one for each parameter.
        beta1, beta2: the decay of the gradient's average, and of its square's.
        eps, weight_decay: as in `SelectiveAdam`.
        bias_correction: False leaves it out, as gsplat does.
        rounding, seed: of 16-bit stores, as in `AdamW`.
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
        group.update(step=step if bias_correction else _from_one(step))
        group.update(bias_correction="global" if bias_correction else "none")
    step_lists(
        "selective_adam", columns, groups, mask=_checked_mask(mask), rounding=rounding, seed=seed
    )


def _from_one(step: int | Tensor | None) -> int | Tensor:
    """Without the correction, any step will do. It only chooses the rounding noise."""
    return step.clamp(min=1) if isinstance(step, Tensor) else max(step or 1, 1)


def _checked_mask(mask: object) -> Tensor | None:
    if mask is not None and not isinstance(mask, Tensor):
        raise TypeError(f"mask: expected a tensor or None, got {type(mask).__name__}")
    return mask


def _checked_entry(mask: Any, number: int) -> Any:
    if not (mask is None or mask is True or isinstance(mask, Tensor)):
        raise TypeError(
            f"mask of group {number}: expected a tensor or None, or True for all rows, "
            f"got {mask if mask is False else type(mask).__name__}"
        )
    return mask


class SelectiveAdam(FusedOptimizer):
    """Adam on the visible rows only, for Gaussian splatting and embeddings.

    A group may have `lr_scale`, a tensor that broadcasts to one row and multiplies `lr` there.
    It may have a `mask`, for the steps that are given none. Clipping goes by the visible rows'
    norm. `ema_decay` and `offload_gradients` are refused.

    Args:
        params: tensors, (name, tensor) pairs, or groups of them.
        lr: the learning rate, a number or a one-element tensor.
        betas: the decay of the gradient's average, and of its square's.
        eps: added to the denominator, before the bias correction.
        weight_decay: added to the gradient of visible rows as an L2 penalty.
        bias_correction: "global" counts all steps, "per_row" those in which the row was visible,
            and "none" leaves the correction out, as gsplat does.
        decoupled_weight_decay: decay visible rows as AdamW does.
        second_moment: "per_row" keeps one value for a row, of the mean of its squared gradients.
    """

    _rule_name = "selective_adam"
    _trainer_options = ("lr", "weight_decay", "betas", "eps")
    _optional_keys = {
        **FusedOptimizer._optional_keys,
        "decoupled_weight_decay": False,
        "maximize": False,
        "max_grad_norm": None,
        "skip_nonfinite": False,
        "master_weights": False,
    }

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        bias_correction: Literal["global", "none", "per_row"] = "global",
        decoupled_weight_decay: bool = False,
        second_moment: Literal["per_element", "per_row"] = "per_element",
        **options: Any,
    ) -> None:
        super().__init__(params, locals())

    def step(  # type: ignore[override]
        self,
        visibility_mask: Masks | Closure = None,
        closure: Closure | None = None,
        *,
        visibility: Masks = None,
        grad_norm: Number | None = None,
    ) -> Any:
        """Steps the visible rows. Returns the closure's loss, or else the groups' learning rates.

        Args:
            visibility_mask: nonzero for the visible rows, or None for those with a gradient. A list
                has an entry for each group, which may also be True, for all rows.
            closure: computes the loss and the gradients first.
            visibility: gsplat's name for `visibility_mask`.
            grad_norm: the norm to clip and skip by, if several optimizers are to share one.
        """
        if callable(visibility_mask) and closure is None:
            visibility_mask, closure = None, visibility_mask
        if visibility is not None and visibility_mask is not None:
            raise TypeError("expected visibility or visibility_mask, got both")
        masks = self._checked_masks(visibility_mask if visibility is None else visibility)
        loss = evaluate(closure)
        self._take_step(self._with_own_masks(masks), grad_norm)
        return [group["lr"] for group in self.param_groups] if closure is None else loss

    def _checked_masks(self, masks: object) -> Masks:
        if not isinstance(masks, (list, tuple)):
            return _checked_mask(masks)
        if len(masks) != len(self.param_groups):
            raise ValueError(
                f"mask: expected an entry for each of {len(self.param_groups)} groups, "
                f"got {len(masks)}"
            )
        return [_checked_entry(mask, number) for number, mask in enumerate(masks)]

    def _with_own_masks(self, masks: Masks) -> Masks:
        own = [group.get("mask") for group in self.param_groups]
        if isinstance(masks, Tensor) or all([mask is None for mask in own]):
            return masks
        pairs = enumerate(zip(masks or [None] * len(own), own))
        return [_checked_entry(mask, n) if given is None else given for n, (given, mask) in pairs]

    def _check_members(self, group: Group, number: int) -> None:
        mask = plain(group.get("mask"))
        if isinstance(mask, (list, tuple)):
            device = next((param.device for param in group["params"]), None)
            group["mask"] = mask = torch.tensor(mask, device=device)
        _checked_entry(mask, number)

    def _required_keys(self) -> list[str]:
        return ["lr", "betas", "eps"]  # SparseAdam has no weight_decay
