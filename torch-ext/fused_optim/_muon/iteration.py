"""The Newton-Schulz iteration on a batch of equal matrices, in memory that it is given.

A step is X <- Z X, with Z = a + bR + cR^2 and R = X X^T. For an oblong matrix, a run of steps is
taken on the small R alone, by R <- Z R Z^T, and X is multiplied once by the product of the Z.
This is the Gram form. Rounding leaves R with negative eigenvalues, which each step multiplies by
a^2, so runs are short, and each starts from a new R.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from . import products
from .recipe import Triple

Runs = tuple[tuple[Triple, ...], ...]

# X is stored times this, or the elements of a large matrix would be subnormal in float16. Its
# square must leave room in float16 too, where a library may keep a product's partial sums.
_STORED_SCALE = 64.0
# Below this singular value a step is linear, to within bfloat16's rounding.
_LINEAR_BELOW = 0.03
# With longer runs, or more growth in one, the error would exceed that of bfloat16's plain form.
_FIRST_RUN, _LONGEST_RUN, _MOST_GROWTH = 2, 3, 200.0
# By how much a run in float16 may overshoot a singular value.
_OVERSHOOT = 1.02
_SUM_BYTES = 8 * _native.DECLARED["matrix_parts"]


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
    """What the matrices of one batch have in common."""

    height: int
    width: int
    coefficients: tuple[Triple, ...]
    eps: float
    lr_ratio: float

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
    def _squares(self) -> int:
        return 2 if len(self.runs) < len(self.coefficients) else 1

    def _bytes_of_parts(self, count: int, dtype: torch.dtype) -> list[int]:
        """The norms' sums, two places for X, and the factors. X's idle place holds more squares."""
        squares = self._squares * self.side**2
        place = max(self.height * self.width, squares)
        exact = [count * elements * dtype.itemsize for elements in (place, place, squares)]
        return [-(-size // 256) * 256 for size in (count * _SUM_BYTES, *exact)]

    def scratch_bytes(self, count: int, dtype: torch.dtype) -> int:
        return sum(self._bytes_of_parts(count, dtype))

    def orthogonalise(self, directions: Tensor, offsets: tuple[int, ...], scratch: Tensor) -> None:
        """Replaces the matrices that begin at `offsets`. `scratch` is bytes."""
        count, dtype = len(offsets), working_dtype(directions.device)
        sizes = self._bytes_of_parts(count, dtype)
        sums, *parts = scratch[: sum(sizes)].split(sizes)
        sums = sums.view(torch.float64)
        here, idle, factors = (part.view(dtype) for part in parts)

        def x_in(place: Tensor) -> Tensor:
            return place[: count * self.height * self.width].view(count, self.height, self.width)

        def squares_in(place: Tensor) -> Sequence[Tensor]:
            shape = self._squares, count, self.side, self.side
            return place[: math.prod(shape)].view(shape).unbind()

        # A gradient far below eps would underflow. While every step is linear, a larger one gives
        # the same result but for its scale.
        least_norm = _LINEAR_BELOW / max(_slope(self.coefficients[:-1]), 1)
        scaling = self.eps, least_norm, _STORED_SCALE, self.lr_ratio / _STORED_SCALE

        has_kernel = products.has_kernel(directions.device, self.height, self.width)
        multiply = products.by_kernel if has_kernel else products.by_torch
        is_tall, x, own_squares = self.height > self.width, x_in(here), squares_in(factors)

        _native.move_matrices(directions, offsets, x, sums, scaling, True)
        for run in self.runs:
            wide = x.mT if is_tall else x
            factor = _product_of_run(multiply, wide, run, own_squares, squares_in(idle))
            x = torch.bmm(*((x, factor.mT) if is_tall else (factor, x)), out=x_in(idle))
            here, idle = idle, here
        _native.move_matrices(directions, offsets, x, sums, scaling, False)


def _product_of_run(
    multiply: Callable[..., Tensor],
    wide: Tensor,
    run: tuple[Triple, ...],
    factors: Sequence[Tensor],
    others: Sequence[Tensor],
) -> Tensor:
    """The one of `factors` that takes `wide` through the run. A single step needs one of each."""
    gram = multiply(wide, wide.mT, others[0], _STORED_SCALE**-2)
    a, b, c = run[0]
    step = multiply(gram, gram, factors[0], c, b, a)
    for a, b, c in run[1:]:
        factor, spare = factors
        multiply(multiply(step, gram, spare), step.mT, gram)
        step = multiply(gram, gram, others[1], c, b, a)
        factors = multiply(step, factor, spare), factor
    return factors[0]
