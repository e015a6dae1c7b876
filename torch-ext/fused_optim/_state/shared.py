"""The scalars that a rule keeps for all parameters. Every group shows them under their keys."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._torch_internals import local
from .._types import Group


def checked_scalars(keys: Sequence[str], sources: Sequence[Group]) -> list[float]:
    """Each key's value in the first of the sources that has it."""
    values = [float(next(own[key] for own in sources if key in own)) for key in keys]
    for key, value in zip(keys, values):
        if not math.isfinite(value):
            raise ValueError(f"{key}: expected a finite number, got {value}")
    return values


class SharedScalars:
    def __init__(self, keys: Sequence[str], device: torch.device) -> None:
        self.values = torch.zeros(len(keys), dtype=torch.float64, device=device)
        self._views = dict(zip(keys, self.values.unbind()))

    def follow(self, groups: Sequence[Group]) -> None:
        """Takes over the values that a load or the program has put in place of the views."""
        views = self._views
        replaced = [{k: g[k] for k in views if g[k] is not views[k]} for g in groups]
        if not any(replaced):
            return
        given = checked_scalars(list(views), [*replaced, views])
        self.values.copy_(torch.tensor(given, dtype=torch.float64, device="cpu"))
        for group in groups:
            group.update(self._views)


@torch.no_grad()
def shared_scalars(
    held: SharedScalars | None, keys: Sequence[str], groups: Sequence[Group]
) -> SharedScalars:
    """They stay in the same memory where they can, because a captured graph knows only that."""
    params: list[Tensor] = next((group["params"] for group in groups if group["params"]), [])
    device = local(params[0]).device if params else torch.device("cpu")
    if held is None or held.values.device != device:
        with torch.inference_mode(False):
            held = SharedScalars(keys, device)
    held.follow(groups)
    return held
