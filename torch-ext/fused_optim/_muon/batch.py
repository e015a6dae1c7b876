"""Runs the iteration on many matrices at once, in memory that it is given."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .iteration import STORED_SCALE, Iteration
from .neurons import Neurons
from .products import Multiply, multiply_for
from .recipe import Triple

_SUMS = _native.DECLARED["matrix_parts"]


class Stack(NamedTuple):
    """Equal matrices, and where each begins among the directions."""

    iteration: Iteration
    offsets: tuple[int, ...]
    first_neurons: tuple[int, ...] = ()  # of each, among NorMuon's moments

    def bytes_of_parts(self, dtype: torch.dtype) -> list[int]:
        """Two places for X, the factors, and the norms' sums. The idle place holds more squares."""
        own = self.iteration
        squares = own.squares * own.side**2 * dtype.itemsize
        place = max(own.height * own.width * dtype.itemsize, squares)
        exact = (len(self.offsets) * size for size in (place, place, squares, 8 * _SUMS))
        return [-(-size // 256) * 256 for size in exact]


class Batch:
    """Stacks with the same shorter side and the same runs, whose squares are multiplied as one."""

    def __init__(self, stacks: Sequence[Stack], dtype: torch.dtype) -> None:
        self.stacks, self._dtype = stacks, dtype
        sizes = [stack.bytes_of_parts(dtype) for stack in stacks]
        *starts, self.scratch_bytes = accumulate(
            (n for part in zip(*sizes) for n in part), initial=0
        )
        # For each part, the byte at which each stack's begins.
        self._starts = [starts[n : n + len(stacks)] for n in range(0, len(starts), len(stacks))]

    def orthogonalise(self, directions: Tensor, scratch: Tensor, neurons: Neurons) -> None:
        """Replaces the matrices. `scratch` is bytes from the start of a storage."""
        memory, wide_memory = scratch.view(self._dtype), scratch.view(torch.float64)
        here, idle, factors_start, sums_start = self._starts
        first, counts = self.stacks[0].iteration, [len(stack.offsets) for stack in self.stacks]
        sums = [wide_memory[start // 8 :] for start in sums_start]

        def matrices_at(start: int, count: int, height: int, width: int) -> Tensor:
            strides = height * width, width, 1
            return memory.as_strided((count, height, width), strides, start // memory.itemsize)

        def xs_at(starts: list[int]) -> list[Tensor]:
            places = zip(starts, counts, self.stacks)
            return [matrices_at(s, n, own.height, own.width) for s, n, (own, *_) in places]

        def squares_at(starts: list[int]) -> Sequence[Tensor]:
            count, side = sum(counts), first.side
            return matrices_at(starts[0], first.squares * count, side, side).split(count)

        def move(xs: list[Tensor], goes_in: bool) -> None:
            for (iteration, offsets, firsts), x, own in zip(self.stacks, xs, sums):
                beta = None if goes_in else iteration.normuon_beta
                evening = None if beta is None else neurons.factors_for(x, firsts, beta)
                _native.move_matrices(
                    directions, offsets, x, own, iteration.scaling, evening, goes_in
                )

        xs, factors = xs_at(here), squares_at(factors_start)
        multiply = multiply_for(directions.device, first.side, first.side)
        move(xs, True)
        for run in first.runs:
            others, results = squares_at(idle), xs_at(idle)
            for x, gram in zip(xs, others[0].split(counts)):
                wide = x.mT if _is_tall(x) else x
                multiply_for(x.device, *x.shape[1:])(wide, wide.mT, gram, STORED_SCALE**-2)
            product = _product_of_run(multiply, run, factors, others)
            for x, factor, result in zip(xs, product.split(counts), results):
                torch.bmm(*((x, factor.mT) if _is_tall(x) else (factor, x)), out=result)
            xs, here, idle = results, idle, here
        move(xs, False)


def _is_tall(matrices: Tensor) -> bool:
    return matrices.shape[1] > matrices.shape[2]


def _product_of_run(
    multiply: Multiply, run: tuple[Triple, ...], factors: Sequence[Tensor], others: Sequence[Tensor]
) -> Tensor:
    """The one of `factors` that takes X through the run. The first of `others` holds X X^T."""
    gram, (a, b, c) = others[0], run[0]
    step = multiply(gram, gram, factors[0], c, b, a)
    for a, b, c in run[1:]:
        factor, spare = factors
        multiply(multiply(step, gram, spare), step.mT, gram)
        step = multiply(gram, gram, others[1], c, b, a)
        factors = multiply(step, factor, spare), factor
    return factors[0]
