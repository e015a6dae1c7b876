"""NorMuon (Li et al., 2025): evens out the neurons of each orthogonalised matrix X.

    s <- beta * s + (1 - beta) * mean(X^2), for each row, or each column of a wide matrix
    Y = X / sqrt(max(s, 1e-10))
    X <- Y * |X| / |Y|

Every rank has all of s. The one that owns a matrix advances its part, and tells the others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple, Optional

import torch
from torch import Tensor

from .._dtensor import all_reduce, indices_on
from .._rules import RULES, STEP
from .._torch_internals import copy_each
from .._types import Namer
from .iteration import STORED_SCALE

(_KEY,) = (state.key for state in RULES["muon"].states if state.extent == "long side")
_LEAST_MOMENT = 1e-10

# By its key and its parameter's position. None where this rank has no gradient.
FindState = Callable[[str, int], Optional[Tensor]]


class Moments(NamedTuple):
    """Those of one parameter."""

    shared_by: tuple[str, ...]  # the process groups whose ranks may own its matrices
    mesh_device: str
    position: int
    size: int


class Neurons:
    """The moments of one step on one device, side by side."""

    def __init__(
        self, device: torch.device, layout: Sequence[Moments], find: FindState, name: Namer
    ) -> None:
        self._device, self._layout = device, layout
        self._states = [self._state_of(own, find, name) for own in layout]
        if layout:
            counters = (find(STEP, own.position) for own in layout)
            self._counters = [torch.zeros((), device=device) if c is None else c for c in counters]
            self._steps_before = self._steps()
            self._old = torch.cat([state.to(device, torch.float32) for state in self._states])
            self._new = torch.zeros_like(self._old)

    def _state_of(self, moments: Moments, find: FindState, name: Namer) -> Tensor:
        state = find(_KEY, moments.position)
        if state is not None and state.shape != (moments.size,):
            raise ValueError(
                f"{name(_KEY, moments.position)}: expected shape {[moments.size]} for its group's "
                f"matrices and split, got {list(state.shape)}"
            )
        return torch.zeros(moments.size, device=self._device) if state is None else state

    def _steps(self) -> Tensor:
        return torch.stack([counter.to(self._device).view(()) for counter in self._counters])

    def factors_for(self, stored: Tensor, first_neurons: tuple[int, ...], beta: float) -> Tensor:
        """Advances the moments of a batch of X. Gives the factor of each neuron."""
        _, height, width = stored.shape
        norms = torch.linalg.vector_norm(
            stored, dim=2 if height >= width else 1, dtype=torch.float32
        )
        # Where an iteration has diverged, the direction is zero.
        means = norms.square().div(min(height, width) * STORED_SCALE**2).nan_to_num(0, 0)
        neurons = torch.arange(max(height, width), device=self._device)
        places = indices_on(first_neurons, self._device)[:, None] + neurons
        self._new[places] = moments = means.lerp(self._old[places], beta)
        inverses = moments.clamp(min=_LEAST_MOMENT).reciprocal()
        gains = means.sum(1, keepdim=True) / (means * inverses).sum(1, keepdim=True)
        return (inverses * gains.nan_to_num(0)).sqrt()

    def keep(self) -> None:
        """Stores the new moments of the parameters whose counter shows that they were stepped."""
        if not self._layout:
            return
        end = 0
        for (group_names, mesh_device), own in groupby(self._layout, key=lambda own: own[:2]):
            part = self._new[end : (end := end + sum(each.size for each in own))]
            for group_name in group_names:
                part.copy_(all_reduce(part, group_name, mesh_device))
        sizes = tuple(own.size for own in self._layout)
        is_stepped = (self._steps() != self._steps_before).repeat_interleave(
            indices_on(sizes, self._device), output_size=end
        )
        # Where no rank had a gradient, nothing has been added.
        kept = torch.where(is_stepped & (self._new != 0), self._new, self._old)
        copy_each(self._states, kept.split(sizes))
