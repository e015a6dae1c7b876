"""Stochastic gradient descent with momentum."""

from __future__ import annotations

from typing import Any

from .._checkpoint.saving import mark_packed_buffers
from .._dense_optimizer import DenseOptimizer
from .._types import Number, Params


class SGD(DenseOptimizer):
    """`torch.optim.SGD`, with clipping and precision options inside the same pass.

    Without momentum and decay it also steps sparse gradients, at the cost of their rows.

    Args:
        params: tensors, (name, tensor) pairs, or groups of them.
        lr: the learning rate.
        momentum: the buffer's decay. With 0 there is no buffer.
        dampening: the share of the gradient that does not enter the buffer.
        weight_decay: added to the gradient as an L2 penalty.
        nesterov: look ahead along the momentum.
        differentiable: must be False.
    """

    _rule_name = "sgd"
    _others_count_steps = False

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, locals())
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")

    def _to_checkpoint(self, packed: dict[str, Any]) -> dict[str, Any]:
        checkpoint = super()._to_checkpoint(packed)
        mark_packed_buffers(checkpoint, *self._rule.moments)
        return checkpoint
