"""The Newton-Schulz iteration for matrices of one shape: its form, its scales and its cost.

A step is X <- Z X, with Z = a + bR + cR^2 and R = X X^T. For an oblong matrix, a run of steps is
taken on the small R alone, by R <- Z R Z^T, and X is multiplied once by the product of the Z.
This is the Gram form. Rounding leaves R with negative eigenvalues, which each step multiplies by
a^2, so runs are short, and each starts from a new R.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from .recipe import Triple

Runs = tuple[tuple[Triple, ...], ...]

# X is stored times this, or the elements of a large matrix would be subnormal in float16. Its
# square must leave room in float16 too, where a library may keep a product's partial sums.
STORED_SCALE = 64.0
# Below this singular value a step is linear, to within bfloat16's rounding.
_LINEAR_BELOW = 0.03
# With longer runs, or more growth in one, the error would exceed that of bfloat16's plain form.
_FIRST_RUN, _LONGEST_RUN, _MOST_GROWTH = 2, 3, 200.0
# By how much a run in float16 may overshoot a singular value.
_OVERSHOOT = 1.02


def working_dtype(device: torch.device) -> torch.dtype:
    """Most processors have no float16 products."""
    return torch.float32 if device.type == "cpu" else torch.float16


def _stays_bounded(runs: Runs) -> bool:
    """Some coefficients, such as Polar Express's, diverge just beyond the values they expect."""
    values = [n / 1000 for n in range(1001)]
    for run in runs:
        for a, b, c in run:
            values = [x * (a + x * x * (b + c * x * x)) for x in values]
        values = [x * _OVERSHOOT for x in values]
    return all(abs(x) < 2 for x in values)


@functools.lru_cache
def _runs(coefficients: tuple[Triple, ...], is_oblong: bool) -> Runs:
    runs: list[tuple[Triple, ...]] = []
    for triple in coefficients:
        longest = _FIRST_RUN if len(runs) == 1 else _LONGEST_RUN
        if runs and len(runs[-1]) < longest and _slope(runs[-1]) ** 2 <= _MOST_GROWTH:
            runs[-1] += (triple,)
        else:
            runs.append((triple,))
    is_worth_it = is_oblong and _stays_bounded(tuple(runs))
    return tuple(runs) if is_worth_it else tuple((triple,) for triple in coefficients)


def _slope(coefficients: tuple[Triple, ...]) -> float:
    """By how much these steps multiply a small singular value."""
    return abs(math.prod(a for a, _, _ in coefficients))


class Iteration(NamedTuple):
    """What the matrices of one stack have in common."""

    height: int
    width: int
    coefficients: tuple[Triple, ...]
    eps: float
    lr_ratio: float
    normuon_beta: float | None = None

    @property
    def side(self) -> int:
        return min(self.height, self.width)

    @property
    def runs(self) -> Runs:
        # From this ratio on, the Gram form takes fewer operations.
        return _runs(self.coefficients, max(self.height, self.width) > 1.5 * self.side)

    @property
    def operations(self) -> int:
        """Multiplications and additions for one matrix."""
        side, length = self.side, max(self.height, self.width)
        return sum(2 * side**2 * (2 * length + (4 * len(run) - 3) * side) for run in self.runs)

    @property
    def squares(self) -> int:
        """How many a run needs for its factor, and how many for the rest."""
        return 2 if len(self.runs) < len(self.coefficients) else 1

    @property
    def scaling(self) -> tuple[float, float, float, float]:
        """A MatrixScaling of csrc/core/matrices.h."""
        # A gradient far below eps would underflow. While every step is linear, a larger one gives
        # the same result but for its scale.
        least_norm = _LINEAR_BELOW / max(_slope(self.coefficients[:-1]), 1)
        return self.eps, least_norm, STORED_SCALE, self.lr_ratio / STORED_SCALE
