"""Stochastic gradient descent with momentum."""

from __future__ import annotations

from typing import Any

import torch

from .._dense_optimizer import DenseOptimizer
from .._state.saving import mark_packed_buffers
from .._types import Number, Params, Rounding


class SGD(DenseOptimizer):
    """`torch.optim.SGD`, with clipping and precision options inside the same pass.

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
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        rounding: Rounding | None = None,
        master_weights: bool = False,
        state_dtype: torch.dtype | str | None = None,
        seed: int = 0,
        ema_decay: float | None = None,
        ema_warmup: bool = True,
        offload: bool = False,
    ) -> None:
        super().__init__(params, locals())
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")

    def _to_checkpoint(self, packed: dict[str, Any]) -> dict[str, Any]:
        checkpoint = super()._to_checkpoint(packed)
        mark_packed_buffers(checkpoint, *self._rule.states)
        return checkpoint
