"""Drives a step of Muon: the library runs each stage that is yielded to it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .._types import Namer
from .members import Survey
from .neurons import FindState, Moments, Neurons
from .schedule import Place, Wave, schedule

# For each device, NorMuon's moments in the order in which they lie there.
_Layout = dict[torch.device, list[Moments]]


class Stage(NamedTuple):
    """csrc/host/stages.cpp reads it."""

    is_last: bool
    directions: Tensor
    places: list[Place]


class _Memory:
    """All that the waves need on one device. It is taken before anything is written."""

    def __init__(self, device: torch.device, waves: list[Wave], neurons: Neurons) -> None:
        def longest(sizes: list[int], dtype: torch.dtype) -> Tensor:
            return torch.empty(max(sizes, default=0), dtype=dtype, device=device)

        at_work = [wave for wave in waves if wave.team.working_device == device]
        own = [wave for wave in waves if device in (wave.team.device, wave.team.wire_device)]
        self.directions = longest([wave.elements for wave in own], torch.bfloat16)
        self.spare = longest([wave.elements for wave in at_work if wave.hops], torch.bfloat16)
        self.scratch = longest([wave.scratch_bytes for wave in at_work], torch.uint8)
        self.neurons = neurons


def _orthogonalise(wave: Wave, memory: _Memory) -> None:
    buffers = memory.directions, memory.spare
    for hop in wave.hops:
        buffers = hop.gather(*buffers)
    # Autocast would choose a dtype of its own for the products.
    with torch.autocast(wave.team.working_device.type, enabled=False):
        for batch in wave.batches:
            batch.orthogonalise(buffers[0], memory.scratch, memory.neurons)
    for hop in wave.hops[::-1]:
        buffers = hop.scatter(*buffers)


def _run(
    waves: list[Wave], memories: dict[torch.device, _Memory], stepped: set[int]
) -> Iterator[Stage]:
    for wave in waves:
        directions = memories[wave.team.device].directions[: wave.elements]
        working = memories[wave.team.working_device]
        # Other ranks may have a gradient for a shard of a matrix where this one has none.
        if wave.hops and not stepped.issuperset(place.position for place in wave.places):
            directions.zero_()
        yield Stage(False, directions, wave.places)
        if wave.team.wire_device:
            working.directions[: wave.elements].copy_(directions)
        _orthogonalise(wave, working)
        if wave.team.wire_device:
            directions.copy_(working.directions[: wave.elements])
        yield Stage(True, directions, wave.places)
    for memory in memories.values():
        memory.neurons.keep()


# Stepping in backward has a schedule for each bucket.
@functools.lru_cache(maxsize=256)
def _plan(survey: Survey, copied: tuple[int, ...]) -> tuple[list[Wave], _Layout]:
    members = {member.position: member for member in survey.members()}
    # Those that share a collective lie together. Other ranks have process groups of other names, so
    # the order must not depend on those.
    together: dict[tuple[torch.device, tuple[str, ...]], list[Moments]] = {}
    for member in members.values():
        if member.moments:
            key = member.team.working_device, member.moments.shared_by
            together.setdefault(key, []).append(member.moments)
    layout: _Layout = {}
    for (device, _), own in together.items():
        layout.setdefault(device, []).extend(own)
    for own in layout.values():
        for moments, start in zip(own, accumulate((each.size for each in own), initial=0)):
            member = members[moments.position]
            members[moments.position] = member._replace(first_neuron=start + member.first_neuron)
    return schedule(members.values(), copied), layout


def stages_of(
    survey: Survey, stepped: set[int], copied: tuple[int, ...], find: FindState, name: Namer
) -> Iterator[Stage]:
    """Allocates at once. The work is done as the result is iterated."""
    waves, layout = _plan(survey, copied)
    devices = {device for wave in waves for device in (wave.team.device, wave.team.working_device)}
    memories = {
        device: _Memory(device, waves, Neurons(device, layout.get(device, []), find, name))
        for device in sorted(devices, key=str)
    }
    return _run(waves, memories, stepped)
