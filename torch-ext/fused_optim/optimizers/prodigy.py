"""Prodigy: Adam that finds its own learning rate (Mishchenko and Defazio, 2024)."""

from __future__ import annotations

import math
from typing import Any

import torch

from .._dense_optimizer import DenseOptimizer
from .._options import plain
from .._state.shared import checked_scalars
from .._types import Entry, Group, Number, Params

# All groups work out the one `d`, so they must agree on how.
_SAME_IN_ALL = ("betas", "beta3", "use_bias_correction", "d0", "d_coef", "growth_rate")


class Prodigy(DenseOptimizer):
    """Prodigy with the arguments of `prodigyopt`, whose checkpoints it loads.

    A group's rate is its `lr` times the estimate `group["d"]`, which is a tensor on the parameters'
    device. Groups may have different `lr`.

    Args:
        params: tensors, (name, tensor) pairs, or groups of them.
        lr: multiplies the estimate. Leave it at 1, and let a schedule lower it.
        betas: the decay of the gradient's average, and of its square's.
        beta3: the decay of the sums behind the estimate. By default it is the root of beta2.
        eps: added to the denominator, times the estimate.
        weight_decay: decoupled as in AdamW, or with `decouple=False` an L2 penalty.
        decouple: see `weight_decay`.
        use_bias_correction: multiply the rate by Adam's correction.
        safeguard_warmup: keep a warm-up of `lr` from inflating the estimate.
        d0: the first estimate.
        d_coef: multiplies the estimate while it is worked out.
        growth_rate: the most that it is multiplied by in a step.
        fsdp_in_use: has no effect, because the sums always cover all shards of a DTensor.
        slice_p: only every so many elements count in the estimate. It saves no memory here.
    """

    _rule_name = "prodigy"
    _trainer_options = ("lr", "weight_decay", "betas", "eps")
    _trainer_lowest_lr = 0.01

    def __init__(
        self,
        params: Params,
        lr: Number = 1.0,
        betas: tuple[Number, Number] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(params, locals())

    def _check_members(self, group: Group, number: int) -> None:
        if type(every := plain(group["slice_p"])) is not int or every < 1:
            raise ValueError(f"slice_p: expected an int >= 1, got {every!r}")
        if number < len(self.param_groups):  # it is being loaded
            return
        starts = {"d": group["d0"], "d_max": group["d0"], "d_numerator": 0.0, "k": 0}
        first = self.param_groups[0] if number else {**group, **starts}
        for key in _SAME_IN_ALL:
            own, other = (plain(g[key]) for g in (group, first))
            if own is not other and (list(own) != list(other) if key == "betas" else own != other):
                raise ValueError(f"{key}: expected the first group's, because all share one d")
        group.update({key: first[key] for key in starts})

    def _required_keys(self) -> list[str]:
        return [*super()._required_keys(), *self._rule.shared_keys]

    def _adopt_group(self, group: Group) -> None:
        for key in ("d_hat", "d_denom"):  # prodigyopt's, which would never change again
            group.pop(key, None)
        checked_scalars({key: group[key] for key in self._rule.shared_keys})

    def _adopt_entry(self, entry: Entry, saved_group: Group) -> Entry:
        """prodigyopt keeps `s` and `p0` flat and sliced, and a `p0` of zeros as one zero."""
        like, every = entry.get("exp_avg_sq"), saved_group.get("slice_p", 1)
        if "format_version" in saved_group or like is None or not {"s", "p0"} <= entry.keys():
            return entry
        whole = {"exp_avg": torch.zeros_like(like), **entry}
        for key, elsewhere in (("s", 0.0), ("p0", math.inf)):
            whole[key] = like.new_full(like.shape, elsewhere)
            sampled = whole[key].view(-1)[::every]
            if entry[key].shape not in (sampled.shape, ()):
                raise ValueError(f"{key}: expected shape {list(sampled.shape)}, got another")
            sampled.copy_(entry[key])
        return whole
