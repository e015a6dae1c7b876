"""Adagrad (Duchi et al., 2011)."""

from __future__ import annotations

from typing import Any, Literal

from .._dense_optimizer import DenseOptimizer
from .._types import Number, Params


class Adagrad(DenseOptimizer):
    """`torch.optim.Adagrad` for dense and sparse gradients, with clipping and precision options.

    Args:
        params: tensors, (name, tensor) pairs, or groups of them.
        lr: the learning rate, a number or a one-element tensor.
        lr_decay: step t divides the rate by 1 + (t - 1) * lr_decay.
        weight_decay: added to the gradient as an L2 penalty.
        initial_accumulator_value: what the sums of squares start from.
        eps: added to the denominator.
        second_moment: "per_row" keeps one sum for a row, of the means of its squared gradients.
        differentiable: must be False.
    """

    _rule_name = "adagrad"

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        second_moment: Literal["per_element", "per_row"] = "per_element",
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, locals())
