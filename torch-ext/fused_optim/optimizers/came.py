"""CAME: Adafactor with a momentum, and a confidence in it (Luo et al., 2023)."""

from __future__ import annotations

from typing import Any

from .._dense_optimizer import DenseOptimizer
from .._types import Entry, Group, Number, Params


class CAME(DenseOptimizer):
    """CAME with the arguments of `came-pytorch`, whose checkpoints it loads.

    Args:
        params: tensors, (name, tensor) pairs, or groups of them.
        lr: the learning rate, usually a half to nine tenths of AdamW's.
        eps: added to the squared gradients, and to the squared instabilities.
        clip_threshold: the most that the root mean square of a tensor's update may be.
        betas: the decay of the momentum, of the squared gradients and of the instabilities.
        weight_decay: decoupled, as in AdamW.
    """

    _rule_name = "came"

    def __init__(
        self,
        params: Params,
        lr: Number,
        eps: tuple[float, float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: tuple[Number, Number, Number] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(params, locals())

    def _adopt_entry(self, entry: Entry, saved_group: Group) -> Entry:
        return {key: value for key, value in entry.items() if key != "RMS"}
