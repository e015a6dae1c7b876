"""Lion: the sign of a momentum (Chen et al., 2023)."""

from __future__ import annotations

import torch

from .._dense_optimizer import DenseOptimizer
from .._types import Number, Params, Rounding


class Lion(DenseOptimizer):
    """Lion, which moves every weight by `lr` and keeps one state. It loads lion-pytorch's state.

    Args:
        params: tensors, (name, tensor) pairs, or groups of them.
        lr: the learning rate, usually a third to a tenth of AdamW's.
        betas: the momentum's weight in the update, and its decay.
        weight_decay: decoupled, as in AdamW.
    """

    _rule_name = "lion"
    _others_count_steps = False

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-4,
        betas: tuple[Number, Number] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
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
