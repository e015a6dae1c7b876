"""Adan: adaptive Nesterov momentum (Xie et al., 2022)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._dense_optimizer import DenseOptimizer
from .._rules import RULES, STEP
from .._step.functional import refuse_negative, step_lists
from .._torch_internals import local
from .._types import Entry, Group, Number, Params, Rounding

# The tensors of a step, in the order in which the functions take them.
COLUMNS = ("param", "grad", *(state.key for state in RULES["adan"].moments))


def adan(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    exp_avg_diffs: Sequence[Tensor],
    neg_pre_grads: Sequence[Tensor],
    state_steps: Sequence[Tensor],
    *,
    beta1: float,
    beta2: float,
    beta3: float,
    lr: Number,
    weight_decay: float,
    eps: float,
    no_prox: bool = False,
    maximize: bool = False,
    grad_scale: Number | None = None,
    found_inf: Number | None = None,
    rounding: Rounding = "stochastic",
    seed: int = 0,
) -> None:
    """One Adan step on all tensors, in place. All states start at zero.

    Args:
        params, grads: the weights and their gradients.
        exp_avgs, exp_avg_sqs, exp_avg_diffs, neg_pre_grads: the states, each like its parameter.
        state_steps: 0-d float32 tensors, which are incremented before use.
        beta1, beta2, beta3: the decay of the gradient's average, of its change's, and of the
            second moment.
        lr, weight_decay, eps, no_prox, maximize: as in `Adan`.
        grad_scale: divides the gradients, which are written back.
        found_inf: skips the step if it is not zero.
        rounding, seed: of 16-bit stores, as in `AdamW`.
    """
    refuse_negative("lr", lr)
    lists = params, grads, exp_avgs, exp_avg_sqs, exp_avg_diffs, neg_pre_grads
    group = {"params": params, "lr": lr, "betas": (beta1, beta2, beta3), "eps": eps}
    step_lists(
        "adan",
        {**dict(zip(COLUMNS, lists)), STEP: state_steps},
        [{**group, "weight_decay": weight_decay, "no_prox": no_prox, "maximize": maximize}],
        grad_scale=grad_scale,
        found_inf=found_inf,
        rounding=rounding,
        seed=seed,
    )


class Adan(DenseOptimizer):
    """Adan with the arguments of sail-sg's class. It also loads sail-sg's and timm's checkpoints.

    Args:
        params: tensors, (name, tensor) pairs, or groups of them.
        lr: the learning rate, a number or a one-element tensor.
        betas: the decay of the gradient's average, of its change's, and of the second moment.
        eps: added to the denominator.
        weight_decay: each step divides the weights by 1 + lr * weight_decay.
        no_prox: decay the weights before the update instead, as AdamW does.
        caution: keep an update only where it has the gradient's sign.
    """

    _rule_name = "adan"
    _trainer_options = ("lr", "weight_decay", "eps")  # its betas do not mean what Adam's do
    _others_keep_in_groups = {"step": "step"}

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: tuple[Number, Number, Number] = (0.98, 0.92, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 0.0,
        no_prox: bool = False,
        foreach: bool | None = True,
        fused: bool | None = False,
        *,
        caution: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, locals())

    @torch.no_grad()
    def restart_opt(self) -> None:
        """Resets the step counters and the moments. Master weights keep their precision."""
        self._for_writing()
        keys = [STEP, *(key for s in self._rule.moments for key in (s.key, s.codes, s.scales))]
        for entry in self.state.values():
            for key in entry.keys() & keys:
                local(entry[key]).zero_()

    def _adopt_entry(self, entry: Entry, saved_group: Group) -> Entry:
        # timm and sail-sg have no previous gradient after restart_opt().
        if STEP not in entry and saved_group.get(STEP) == 0 and "exp_avg" in entry:
            entry = {**entry, "neg_pre_grad": torch.zeros_like(entry["exp_avg"])}
        return super()._adopt_entry(entry, saved_group)
