"""LAMB: Adam with a trust ratio for each tensor (You et al., 2020)."""

from __future__ import annotations

from typing import Any

from .._dense_optimizer import DenseOptimizer
from .._types import Number, Params


class Lamb(DenseOptimizer):
    """LAMB with the arguments of timm's class, whose checkpoints it loads.

    Args:
        params: tensors, (name, tensor) pairs, or groups of them.
        lr: the learning rate, a number or a one-element tensor.
        bias_correction: correct both moments for their start at zero.
        betas: the decay of the gradient's average, and of its square's.
        eps: added to the denominator.
        weight_decay: the weights times this are added to the update, before the trust ratio.
        grad_averaging: multiply the gradient by 1 - beta1 before it is added to its average.
        trust_clip: keep the trust ratio at 1 or below.
        always_adapt: use the trust ratio even where `weight_decay` is 0.
    """

    _rule_name = "lamb"
    _trainer_options = ("lr", "weight_decay", "betas", "eps")
    _trainer_defaults = {"max_grad_norm": None}
    _others_keep_in_groups = {"step": "step"}

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        bias_correction: bool = True,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        trust_clip: bool = False,
        always_adapt: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, locals())

    def _required_keys(self) -> list[str]:
        return [*super()._required_keys(), "trust_clip"]  # Adam has the same states and numbers
