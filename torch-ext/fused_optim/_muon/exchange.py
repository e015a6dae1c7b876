"""Brings each matrix's direction to the rank that orthogonalises it, and the result back.

A *hop* is one collective each way, in one process group. It works between two flat buffers: the
data is `here`, and `other` is free.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._dtensor import shard_span
from .._torch_internals import process_group_named
from .recipe import Shape


class Axis(NamedTuple):
    """A process group along which ranks share the work."""

    group: str
    size: int
    rank: int


class Block(NamedTuple):
    """A row-major tensor in a flat buffer."""

    offset: int
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def flat_in(self, buffer: Tensor) -> Tensor:
        return buffer[self.offset : self.offset + self.size]

    def shaped_in(self, buffer: Tensor) -> Tensor:
        return self.flat_in(buffer).view(self.shape)


def shard_shape(shape: Shape, dim: int, shards: int, index: int) -> Shape:
    _, length = shard_span(shape[dim], shards, index)
    return (*shape[:dim], length, *shape[dim + 1 :])


def side_by_side(shapes: Sequence[Shape]) -> list[Block]:
    return list(map(Block, accumulate(map(math.prod, shapes), initial=0), shapes))


def _total(blocks: Sequence[Block]) -> int:
    return sum(block.size for block in blocks)


def _pack(blocks: Sequence[Block], source: Tensor, target: Tensor) -> None:
    if blocks:
        torch.cat([block.flat_in(source) for block in blocks], out=target[: _total(blocks)])


def _unpack(blocks: Sequence[Block], source: Tensor, target: Tensor) -> None:
    if blocks:
        sizes, places = [block.size for block in blocks], [b.flat_in(target) for b in blocks]
        torch.split_with_sizes_copy(source[: sum(sizes)], sizes, out=places)


def _all_gather(out: Tensor, own: Tensor, group: dist.ProcessGroup) -> None:
    """In place. torch has renamed this function, and warns of the old name."""
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(out, own, group)


class ShardHop:
    """Joins the shards of one axis at their owners. The joined blocks are in the other buffer."""

    def __init__(
        self, axis: Axis, shards: list[Block], owners: list[int], joined: list[tuple[Shape, int]]
    ) -> None:
        """`joined` has the shape of each block once it is joined, and the dimension of its cut."""
        self.axis, ranks = axis, range(axis.size)
        for_each = [[b for b, owner in zip(shards, owners) if owner == rank] for rank in ranks]
        self.sent = [block for blocks in for_each for block in blocks]
        self.sent_sizes = list(map(_total, for_each))

        own = [pair for pair, owner in zip(joined, owners) if owner == axis.rank]
        self.owned, self.dims = side_by_side([shape for shape, _ in own]), [dim for _, dim in own]
        arriving = side_by_side([shard_shape(*pair, axis.size, r) for r in ranks for pair in own])
        self.pieces = [arriving[index :: len(own)] for index in range(len(own))]
        self.received_sizes = [_total([pieces[r] for pieces in self.pieces]) for r in ranks]
        self.elements = max(sum(self.sent_sizes), sum(self.received_sizes))

    def _swap(self, out: Tensor, out_sizes: list[int], given: Tensor, sizes: list[int]) -> None:
        group = process_group_named(self.axis.group)
        dist.all_to_all_single(out[: sum(out_sizes)], given[: sum(sizes)], out_sizes, sizes, group)

    def gather(self, here: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        _pack(self.sent, here, other)
        self._swap(here, self.received_sizes, other, self.sent_sizes)
        for block, dim, pieces in zip(self.owned, self.dims, self.pieces):
            torch.cat([piece.shaped_in(here) for piece in pieces], dim, out=block.shaped_in(other))
        return other, here

    def scatter(self, here: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        for block, dim, pieces in zip(self.owned, self.dims, self.pieces):
            sizes, places = [p.shape[dim] for p in pieces], [p.shaped_in(other) for p in pieces]
            torch.split_with_sizes_copy(block.shaped_in(here), sizes, dim, out=places)
        self._swap(here, self.sent_sizes, other, self.received_sizes)
        _unpack(self.sent, here, other)
        return other, here


class ReplicaHop:
    """Every replica has all directions already, so only the results travel."""

    def __init__(self, axis: Axis, blocks: list[Block], owners: list[int]) -> None:
        self.axis = axis
        self.for_each = [[b for b, o in zip(blocks, owners) if o == r] for r in range(axis.size)]
        self.owned = self.for_each[axis.rank]
        self.elements = max(map(_total, self.for_each)) * axis.size

    def gather(self, here: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        return here, other

    def scatter(self, here: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        shares = other[: self.elements].view(self.axis.size, -1)
        own = shares[self.axis.rank]
        _pack(self.owned, here, own)
        _all_gather(shares.flatten(), own, process_group_named(self.axis.group))
        for blocks, share in zip(self.for_each, shares):
            _unpack(blocks, share, here)
        return here, other
