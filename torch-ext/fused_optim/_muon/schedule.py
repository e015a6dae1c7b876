"""Plans a step from shapes alone, so that every rank arrives at the same plan.

Parameters go in *waves*, which bound the memory. A wave's directions lie in one buffer. They are
cut into *lots*, each of which one rank owns, and an owner's matrices go in batches.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from .._rules import BLOCK_SIZE
from .batch import Batch, Stack
from .exchange import Axis, Block, ReplicaHop, ShardHop, shard_shape
from .iteration import Iteration, working_dtype
from .neurons import Moments
from .recipe import Recipe, Shape

# Together they stay below 1 GiB, unless a single matrix needs more.
DIRECTION_BYTES, SCRATCH_BYTES = 256 << 20, 704 << 20
_ALIGNMENT = 8


class Team(NamedTuple):
    """The ranks that orthogonalise a parameter together."""

    device: torch.device
    # Those that cut its matrices, the outermost cut first, or else the one axis of its replicas.
    axes: tuple[Axis, ...] = ()
    has_shards: bool = False  # one process group may hold shards of some, and replicas of others
    # Where the collectives want their tensors, which is not `device` if FSDP2 offloads.
    wire_device: torch.device | None = None

    @property
    def size(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def working_device(self) -> torch.device:
        return self.wire_device or self.device


class Member(NamedTuple):
    position: int
    shape: Shape  # of all that its team has of it
    recipe: Recipe
    team: Team
    cut_dims: tuple[int, ...] = ()  # for each axis, unless the team are replicas
    first: int = 0  # the element of the parameter at which it begins
    moments: Moments | None = None  # with NorMuon
    first_neuron: int = 0  # of its first matrix, among those moments

    def neuron_of(self, matrix: int) -> int:
        """The first of its matrix with that number."""
        shape = self.shape[self.recipe.batch_dims(self.shape) :]
        return self.first_neuron + matrix * self.recipe.long_sides(shape)


class Lot(NamedTuple):
    """Whole matrices of one member: [count, rows, columns], or [1, *shape] if it is flattened."""

    shape: Shape
    cut_dims: tuple[int, ...]
    parts: tuple[Iteration, ...]  # of each matrix
    first_neuron: int

    @property
    def matrix_operations(self) -> int:
        return sum(part.operations for part in self.parts)

    def shape_after(self, cuts: int, team: Team) -> Shape:
        """What this rank has of it, after the first `cuts` cuts."""
        shape = self.shape
        for dim, axis in zip(self.cut_dims[:cuts], team.axes):
            shape = shard_shape(shape, dim, axis.size, axis.rank)
        return shape

    def matrices_at(self, offset: int) -> Iterator[tuple[Iteration, int, int]]:
        """Each with its offset and its first neuron."""
        neuron = self.first_neuron
        for part in self.parts * self.shape[0]:
            yield part, offset, neuron
            offset += part.height * part.width
            neuron += max(part.height, part.width)


class Place(NamedTuple):
    """Some elements of this rank's parameter, and where their directions lie."""

    position: int
    offset: int
    first: int
    size: int


class Wave(NamedTuple):
    team: Team
    places: list[Place]
    elements: int  # that each buffer needs
    hops: list[ShardHop] | list[ReplicaHop]
    batches: list[Batch]
    scratch_bytes: int


def _lots_of(member: Member) -> list[Lot]:
    recipe, leading = member.recipe, member.recipe.batch_dims(member.shape)
    count, matrix = math.prod(member.shape[:leading]), member.shape[leading:]
    height, width = math.prod(matrix[:1]), math.prod(matrix[1:])
    if count * height * width == 0:
        return []
    parts = tuple(
        Iteration(
            rows,
            width,
            recipe.coefficients,
            recipe.eps,
            recipe.lr_ratio(rows, width),
            recipe.normuon_beta,
        )
        for rows in recipe.split or [height]
    )
    share = -(-count // member.team.size)
    cut_dims = tuple(dim - leading + 1 for dim in member.cut_dims)
    return [
        Lot((min(share, count - first), *matrix), cut_dims, parts, member.neuron_of(first))
        for first in range(0, count, share)
    ]


def _owners(lots: Sequence[Lot], team_size: int) -> list[int]:
    """The dearest lot first, each to the rank that has least to do."""
    loads, owners = [0] * team_size, [0] * len(lots)
    costs = [lot.shape[0] * lot.matrix_operations for lot in lots]
    for index in sorted(range(len(lots)), key=lambda index: -costs[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += costs[index]
    return owners


def _route(
    team: Team, lots: list[Lot], blocks: list[Block]
) -> tuple[list[ShardHop] | list[ReplicaHop], list[Lot], list[Block]]:
    """The hops, and the lots that this rank owns after them, with their places."""
    if not team.axes or not lots:
        return list[ShardHop](), lots, blocks
    owners = _owners(lots, team.size)
    if not team.has_shards:
        (axis,) = team.axes
        sharing = ReplicaHop(axis, blocks, owners)
        return [sharing], [lot for lot, o in zip(lots, owners) if o == axis.rank], sharing.owned
    hops = []
    for level, axis in reversed(list(enumerate(team.axes))):
        joined = [(lot.shape_after(level, team), lot.cut_dims[level]) for lot in lots]
        hops.append(ShardHop(axis, blocks, [owner % axis.size for owner in owners], joined))
        kept = [index for index, owner in enumerate(owners) if owner % axis.size == axis.rank]
        lots, owners = [lots[i] for i in kept], [owners[i] // axis.size for i in kept]
        blocks = hops[-1].owned
    return hops, lots, blocks


def _stacks(lots: list[Lot], blocks: list[Block], dtype: torch.dtype) -> Iterator[Stack]:
    equal: dict[Iteration, list[list[int]]] = {}
    for lot, block in zip(lots, blocks):
        for iteration, *place in lot.matrices_at(block.offset):
            equal.setdefault(iteration, []).append(place)
    for iteration, places in equal.items():
        most = max(1, SCRATCH_BYTES // sum(Stack(iteration, (0,)).bytes_of_parts(dtype)))
        count = -(-len(places) // most)
        yield from (Stack(iteration, *zip(*places[index::count])) for index in range(count))


def _batches(stacks: Iterable[Stack], dtype: torch.dtype) -> Iterator[Batch]:
    filling: dict[object, list[Stack]] = {}
    for stack in stacks:
        own = filling.setdefault(key := (stack.iteration.side, stack.iteration.runs), [])
        if own and Batch([*own, stack], dtype).scratch_bytes > SCRATCH_BYTES:
            yield Batch(filling.pop(key), dtype)
        filling.setdefault(key, []).append(stack)
    yield from (Batch(own, dtype) for own in filling.values())


def _wave(team: Team, members: list[tuple[Member, list[Lot]]]) -> Wave:
    cuts, lots, blocks, places = len(team.axes), list[Lot](), list[Block](), list[Place]()
    used = 0
    for member, own in members:
        shapes = [lot.shape_after(cuts, team) for lot in own]
        *starts, end = accumulate(map(math.prod, shapes), initial=used)
        lots += own
        blocks += map(Block, starts, shapes)
        places.append(Place(member.position, used, member.first, end - used))
        used = -(-end // _ALIGNMENT) * _ALIGNMENT
    hops, lots, blocks = _route(team, lots, blocks)
    dtype = working_dtype(team.working_device)
    batches = list(_batches(_stacks(lots, blocks, dtype), dtype))
    return Wave(
        team,
        places,
        max([used, *(hop.elements for hop in hops)]),
        hops,
        batches,
        max((batch.scratch_bytes for batch in batches), default=0),
    )


def _slices_of(member: Member) -> list[Member]:
    """Experts that fill more than a wave go through several, in whole 8-bit blocks.

    The first slice advances the step counter. It has more than half a wave, so the second, which
    reads that counter, is never in the same launch.
    """
    leading = member.recipe.batch_dims(member.shape)
    count, matrix = math.prod(member.shape[:leading]), member.shape[leading:]
    size = math.prod(matrix)
    if member.team.axes or not leading or count * size <= _wave_elements():
        return [member]
    unit = BLOCK_SIZE // math.gcd(size, BLOCK_SIZE)
    share = max(1, _wave_elements() // size // unit) * unit
    return [
        member._replace(
            shape=(min(share, count - first), *matrix),
            first=first * size,
            first_neuron=member.neuron_of(first),
        )
        for first in range(0, count, share)
    ]


def _wave_elements() -> int:
    return DIRECTION_BYTES // torch.bfloat16.itemsize


def _waves_of(team: Team, members: list[Member]) -> Iterator[Wave]:
    """A wave ends where each rank has had as many lots, or the others would wait for some."""
    limit = _wave_elements() // (2 if team.axes else 1)
    limit *= team.size if team.has_shards else 1
    dearest_first = sorted(
        ((member, _lots_of(member)) for member in members),
        key=lambda pair: (-pair[1][0].matrix_operations if pair[1] else 0, pair[0].shape[-2:]),
    )
    taken, lots, elements = list[tuple[Member, list[Lot]]](), 0, 0
    for member, own in dearest_first:
        size = math.prod(member.shape)
        next_round = size * max(1, team.size // max(len(own), 1))
        is_even_and_full = lots % team.size == 0 and elements + next_round > limit
        if lots >= team.size and (is_even_and_full or elements > 2 * limit):
            yield _wave(team, taken)
            taken, lots, elements = [], 0, 0
        taken.append((member, own))
        lots, elements = lots + len(own), elements + size
    yield _wave(team, taken)


def schedule(members: Iterable[Member], copied: Collection[int] = ()) -> list[Wave]:
    """The parameters at the positions `copied` are not sliced."""
    teams: dict[Team, list[Member]] = {}
    for member in members:
        slices = [member] if member.position in copied else _slices_of(member)
        teams.setdefault(member.team, []).extend(slices)
    return [wave for team, own in teams.items() for wave in _waves_of(team, own)]
