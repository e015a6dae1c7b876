"""AdEMAMix: AdamW with a second, slow momentum (Pagliardini et al., 2024)."""

from __future__ import annotations

from typing import Any

from .._dense_optimizer import DenseOptimizer
from .._types import Entry, Group, Number, Params

_WRAPPED = "__bnb_optimizer_quant_state__"


class AdEMAMix(DenseOptimizer):
    """AdEMAMix with the arguments of bitsandbytes' class, whose 32-bit checkpoints it loads.

    Args:
        params: tensors, (name, tensor) pairs, or groups of them.
        lr: the learning rate, a number or a one-element tensor.
        betas: the decay of the gradient's average, of its square's, and of its slow average.
        alpha: the weight of the slow average in the update.
        t_alpha, t_beta3: that weight, and that average's half-life, rise over so many steps.
        eps: added to the denominator.
        weight_decay: decoupled, as in AdamW.
    """

    _rule_name = "ademamix"
    _trainer_options = ("lr", "weight_decay", "eps")

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: tuple[Number, Number, Number] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        **options: Any,
    ) -> None:
        super().__init__(params, locals())

    def _adopt_entry(self, entry: Entry, saved_group: Group) -> Entry:
        theirs = {**entry, **entry.get(_WRAPPED, {})}
        if "state1" not in theirs or not theirs["state1"].is_floating_point():
            return entry
        (fast, slow), squares = theirs["state1"], theirs["state2"]
        return {
            "step": theirs["step"],
            "exp_avg": fast,
            "exp_avg_sq": squares,
            "exp_avg_slow": slow,
        }
