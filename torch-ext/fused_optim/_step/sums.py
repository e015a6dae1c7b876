"""Holds the sums of a step's stages, and adds them up over parameters and over ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._dtensor import Sharding, all_reduce, indices_on
from .._native import DECLARED
from .._rules import in_parts

# A parameter's row has its sums and their number of elements, and then the scalars for all.
_SUMS, _WORDS = DECLARED["sum_words"], DECLARED["sum_words"] + DECLARED["most_scalars"]


class TensorSums:
    """Those of a Measure stage, with a row for each parameter."""

    def __init__(self, count: int, shared: Tensor | None) -> None:
        self._count, self._shared = count, shared
        self._rows: dict[torch.device, Tensor] = {}
        self._stepped: Tensor | None = None  # the row of a parameter that takes part

    def on(self, device: torch.device, position: int | None = None) -> Tensor:
        if device not in self._rows:
            rows = torch.zeros((self._count, _WORDS), dtype=torch.float64, device=device)
            if self._shared is not None:
                rows[:, _SUMS : _SUMS + len(self._shared)] = self._shared
            self._rows[device] = rows
        if self._shared is not None and self._stepped is None and position is not None:
            self._stepped = self._rows[device][position]
        return self._rows[device]

    def add_up(self, shardings: Sequence[Sharding | None]) -> None:
        """In one collective for each process group."""
        cut_by: dict[tuple[str, str, str], list[int]] = {}
        for position, sharding in enumerate(shardings):
            _, _, device, mesh_device, cuts, *_ = sharding or [()] * 5
            for *_, group_name in cuts:
                cut_by.setdefault((group_name, device, mesh_device), []).append(position)
        for (group_name, device, mesh_device), positions in cut_by.items():
            rows = self.on(torch.device(device))[:, :_SUMS]
            indices = indices_on(tuple(positions), rows.device)
            rows.index_copy_(0, indices, all_reduce(rows[indices], group_name, mesh_device))
        if self._shared is not None and self._rows:
            sums = [rows[:, :_SUMS].sum(0).to(self._shared.device) for rows in self._rows.values()]
            for rows in self._rows.values():
                rows[:, :_SUMS] = sum(sums[1:], sums[0])

    def keep_shared(self) -> None:
        """Every parameter has advanced its own copy of the scalars, and all alike."""
        if self._shared is not None and self._stepped is not None:
            self._shared.copy_(self._stepped[_SUMS : _SUMS + len(self._shared)])


def _count_of_line_sums(shape: Sequence[int]) -> int:
    """As in csrc/core/factors.h."""
    alignment = DECLARED["factor_alignment"]
    *matrices, rows, columns = shape if len(shape) > 1 else (*shape, 1, 1)
    return sum(-(-math.prod(matrices) * n // alignment) * alignment for n in (rows, columns))


class LineSums:
    """Those along the rows and columns of sharded parameters. Each rank fills in its own part.

    The parameters that the same process groups cut share a tensor, and so their collectives.
    """

    def __init__(self, shardings: Sequence[Sharding | None], moments: int) -> None:
        sizes: dict[tuple[str, ...], int] = {}
        self._places: dict[int, tuple[tuple[str, ...], int]] = {}
        for position, sharding in enumerate(shardings):
            if sharding:
                shape, _, device, mesh_device, cuts, _, name = sharding
                dtype = getattr(torch, name)
                is_double = dtype.to_real() == torch.float64
                groups = (group_name for *_, group_name in cuts)
                key = ("float64" if is_double else "float32", device, mesh_device, *groups)
                self._places[position] = key, sizes.setdefault(key, 0)
                sizes[key] += _count_of_line_sums(in_parts(shape, dtype))
        self._sums = {
            key: torch.zeros((moments, size), dtype=getattr(torch, key[0]), device=key[1]).unbind()
            for key, size in sizes.items()
        }

    def room(self, position: int, moment: int) -> tuple[Tensor, int]:
        key, first = self._places[position]
        return self._sums[key][moment], first

    def add_up(self, moment: int) -> None:
        for (_, _, mesh_device, *group_names), sums in self._sums.items():
            for group_name in group_names:
                sums[moment].copy_(all_reduce(sums[moment], group_name, mesh_device))
