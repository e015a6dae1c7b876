"""RMSprop (Hinton, 2012)."""

from __future__ import annotations

from typing import Any

from .._dense_optimizer import DenseOptimizer
from .._types import Number, Params


class RMSprop(DenseOptimizer):
    """`torch.optim.RMSprop`, with clipping and precision options inside the same pass.

    Args:
        params: tensors, (name, tensor) pairs, or groups of them.
        lr: the learning rate, a number or a one-element tensor.
        alpha: the decay of the squared gradient's average.
        eps: added to the denominator.
        weight_decay: added to the gradient as an L2 penalty.
        momentum: the decay of a buffer of the updates. With 0 there is none.
        centered: divide by the root of the gradient's variance.
        differentiable: must be False.
    """

    _rule_name = "rmsprop"
    _trainer_options = ("lr", "weight_decay", "eps")

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, locals())
