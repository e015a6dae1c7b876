"""Lion: the sign of a momentum (Chen et al., 2023)."""

from __future__ import annotations

from typing import Any

from .._dense_optimizer import DenseOptimizer
from .._types import Number, Params


class Lion(DenseOptimizer):
    """Lion, which moves every weight by `lr` and keeps one state. It loads lion-pytorch's state.

    Args:
        params: tensors, (name, tensor) pairs, or groups of them.
        lr: the learning rate, usually a third to a tenth of AdamW's.
        betas: the momentum's weight in the update, and its decay.
        weight_decay: decoupled, as in AdamW.
        caution: keep an update only where it has the gradient's sign.
        cautious_decay: do not decay a weight that the update moves away from zero.
    """

    _rule_name = "lion"
    _trainer_options = ("lr", "weight_decay", "betas")
    _others_count_steps = False

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-4,
        betas: tuple[Number, Number] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        caution: bool = False,
        cautious_decay: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, locals())
