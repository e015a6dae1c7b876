"""Adafactor: a second moment for each row and column (Shazeer and Stern, 2018)."""

from __future__ import annotations

from typing import Any

import torch

from .._dense_optimizer import DenseOptimizer
from .._types import Entry, Group, Number, Params

# In place of lr=None, because schedulers expect a number. It is the relative rate of the first
# 10,000 steps, so that a log shows that, and a run that turns `relative_step` off keeps its pace.
_NO_RATE = float("0.01")  # told from others by identity


class Adafactor(DenseOptimizer):
    """Adafactor with the arguments of transformers' class, whose checkpoints it loads.

    For a rate of your own, pass `lr`, `relative_step=False` and usually `scale_parameter=False`.

    Args:
        params: tensors, (name, tensor) pairs, or groups of them.
        lr: the learning rate. With `relative_step` it must be None, and groups ignore their own.
        eps: added to the squared gradients, and the least scale that a parameter counts as having.
        clip_threshold: the most that the root mean square of a tensor's update may be.
        decay_rate: the second moment's decay at step t is 1 - t^decay_rate.
        beta1: the decay of a momentum of the updates. With None there is none.
        weight_decay: decoupled, as in AdamW.
        scale_parameter: multiply the rate by the root mean square of each tensor's weights.
        relative_step: use the rate min(0.01, 1 / sqrt(t)).
        warmup_init: use 1e-6 * t in place of that 0.01.
    """

    _rule_name = "adafactor"
    _trainer_defaults = {"relative_step": False, "scale_parameter": False}

    def __init__(
        self,
        params: Params,
        lr: Number | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, {**locals(), "lr": _NO_RATE if lr is None else lr})
        if lr is not None and relative_step:
            raise ValueError("lr: relative_step=True would ignore it; pass relative_step=False")

    def _get_lr(self, group: Group, state: Entry) -> float:
        """transformers' AdafactorSchedule and kohya's scripts log this. It waits for the GPU."""
        return float(state.get("last_lr", 0.0))

    def _check_members(self, group: Group, number: int) -> None:
        if group["warmup_init"] and not group["relative_step"]:
            raise ValueError("warmup_init: expected relative_step=True beside it")
        if group["lr"] is _NO_RATE and not group["relative_step"]:
            raise ValueError("lr: expected a number with relative_step=False, got None")

    def _adopt_group(self, group: Group) -> None:
        group["lr"] = _NO_RATE if group["lr"] is None else group["lr"]

    def _adopt_entry(self, entry: Entry, saved_group: Group) -> Entry:
        own = {key: value for key, value in entry.items() if key != "RMS"}
        return {"last_lr": torch.zeros((), dtype=torch.float64), **own} if "RMS" in entry else own
