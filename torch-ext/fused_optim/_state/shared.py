"""The scalars that a rule keeps for all parameters. Every group shows them under their keys."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import local
from .._types import Group


def checked_scalars(values: Mapping[str, Any]) -> dict[str, float]:
    for key, value in values.items():
        if isinstance(value, str) or not math.isfinite(value):
            raise ValueError(f"{key}: expected a finite number, got {value!r}")
    return {key: float(value) for key, value in values.items()}


class SharedScalars:
    def __init__(self, keys: Sequence[str], device: torch.device) -> None:
        self.values = torch.zeros(len(keys), dtype=torch.float64, device=device)
        self._views = dict(zip(keys, self.values.unbind()))

    def follow(self, groups: Sequence[Group]) -> None:
        """Takes over the values that a load or the program has put in place of the views."""
        views = self._views
        replaced = {k: g[k] for g in reversed(groups) for k in views if g[k] is not views[k]}
        for key, value in checked_scalars(replaced).items():
            views[key].fill_(value)  # a copy from the host would wait for the GPU
        for group in groups if replaced else ():
            group.update(views)


@torch.no_grad()
def shared_scalars(
    held: SharedScalars | None, keys: Sequence[str], groups: Sequence[Group]
) -> SharedScalars:
    """They stay in the same memory where they can, because a captured graph knows only that."""
    params: list[Tensor] = next((group["params"] for group in groups if group["params"]), [])
    device = local(params[0]).device if params and not params[0].is_meta else torch.device("cpu")
    if held is None or held.values.device != device:
        with torch.inference_mode(False):
            held = SharedScalars(keys, device)
    held.follow(groups)
    return held
