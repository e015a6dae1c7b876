"""RAdam: Adam with a warm-up of its own (Liu et al., 2020)."""

from __future__ import annotations

from typing import Any

from .._dense_optimizer import DenseOptimizer
from .._types import Group, Number, Params


class RAdam(DenseOptimizer):
    """`torch.optim.RAdam`, with clipping and precision options inside the same pass.

    Args:
        params: tensors, (name, tensor) pairs, or groups of them.
        lr: the learning rate, a number or a one-element tensor.
        betas: the decay of the gradient's average, and of its square's.
        eps: added to the denominator.
        weight_decay: added to the gradient as an L2 penalty.
        decoupled_weight_decay: decay the weights as AdamW does.
        differentiable: must be False.
    """

    _rule_name = "radam"
    _trainer_options = ("lr", "weight_decay", "betas", "eps")

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, locals())

    def _adopt_group(self, group: Group) -> None:
        # Adam and Lamb have the same states, and all of these keys.
        if "amsgrad" in group or "trust_clip" in group:
            raise ValueError("expected RAdam's keys alone; is it from another optimizer?")
