"""Schedule-free AdamW (Defazio et al., 2024)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._dense_optimizer import DenseOptimizer
from .._rules import RESIDUAL, RULES
from .._state import master, models
from .._state.schema import Schema, placed
from .._step.live import LiveRequest
from .._torch_internals import local, never_compiled
from .._types import Closure, Entry, Masks, Number, Params

(_Y,) = (state for state in RULES["schedule_free"].states if state.key == "y")


def _exact(param: Tensor, entry: Entry) -> Tensor:
    wide = torch.promote_types(param.dtype, torch.float32)
    return local(master.exact_weight(param, entry.get(RESIDUAL), None, wide))


def _towards_z(weight: Tensor, entry: Entry, share: float) -> Tensor:
    return weight.lerp(local(entry["z"]).to(weight), share)


def _to_average(param: Tensor, entry: Entry, schema: Schema, beta1: float) -> Tensor:
    # Working y out again would round it.
    entry[_Y.key] = placed(_Y, param, schema.first_value(_Y, param, entry))
    return _towards_z(_exact(param, entry), entry, 1 - 1 / beta1)


def _to_training(param: Tensor, entry: Entry, schema: Schema, beta1: float) -> Tensor:
    average = _exact(param, entry)
    worked_out = _towards_z(average, entry, 1 - beta1)
    if _Y.key not in entry:
        return worked_out
    # The kept y holds only where nobody has written another average into the parameter.
    kept = local(entry.pop(_Y.key))
    y = kept.to(average)
    is_unchanged = _towards_z(y, entry, 1 - 1 / beta1).to(kept.dtype) == average
    return torch.where(is_unchanged, y, worked_out)


class AdamWScheduleFree(DenseOptimizer):
    """AdamW that needs no schedule, with the arguments and checkpoints of `schedulefree`.

    The model trains at one point and is evaluated at another, so call `eval()` before you validate
    or export it, and `train()` afterwards.

    Args:
        params: tensors, (name, tensor) pairs, or groups of them.
        lr: the learning rate, which is often several times AdamW's.
        betas: how near the average the gradients are taken, and the decay of their mean square.
        eps: added to the denominator.
        weight_decay: decoupled, as in AdamW.
        warmup_steps: the rate rises evenly over so many steps.
        r, weight_lr_power: step t counts t^r * lr^weight_lr_power in the average.
    """

    _rule_name = "schedule_free"
    _trainer_options = ("lr", "weight_decay", "betas", "eps")
    _others_keep_in_groups = {"step": "k", "weight_sum": "weight_sum", "lr_max": "lr_max"}

    def __init__(
        self,
        params: Params,
        lr: Number = 0.0025,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        **options: Any,
    ) -> None:
        super().__init__(params, {**locals(), "train_mode": True})

    def eval(self) -> None:
        """Puts the averaged weights into the parameters, and keeps a copy of the training ones."""
        self._switch(False, _to_average)

    def train(self) -> None:
        """Gives the parameters back the very bits that they had before `eval()`."""
        self._switch(True, _to_training)

    def step(self, closure: Closure | None = None, *, grad_norm: Number | None = None) -> Any:
        """Steps every parameter that has a gradient. After `eval()`, it calls `train()` first.

        Args:
            closure, grad_norm: as in `AdamW.step`.
        """
        if not self._is_training():
            never_compiled(AdamWScheduleFree.train)(self)
        return self._step_all(closure, grad_norm)

    def _is_training(self) -> bool:
        return all([group["train_mode"] for group in self.param_groups])

    def _request(self, mask: Masks, grad_norm: Number | None) -> LiveRequest:
        if not self._is_training():
            raise RuntimeError("step_in_backward: call the optimizer's train() before forward")
        return super()._request(mask, grad_norm)

    @torch.no_grad()
    def _switch(self, trains: bool, new_weight: Callable[..., Tensor]) -> None:
        if all(group["train_mode"] == trains for group in self.param_groups):
            return
        due = [
            (param, schema, float(group["betas"][0]))
            for _, param, group, schema in self._for_writing().members()
            if group["train_mode"] != trains and "z" in self.state.get(param, {})
        ]
        models.refuse_fsdp1(params := [param for param, *_ in due])
        for param, schema, beta1 in due:
            entry = self.state[param]
            master.set_weight(param, entry.get(RESIDUAL), new_weight(param, entry, schema, beta1))
        models.announce_write(params)
        for group in self.param_groups:
            group["train_mode"] = trains
