"""Describes the parameters of a step for the schedule: their matrices, and who holds them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._dtensor import Sharding
from .._torch_internals import process_group_named
from .._types import Group, Namer
from .exchange import Axis
from .neurons import Moments
from .recipe import Recipe, Shape, recipe_of, uses_muon
from .schedule import Member, Team


def _axis(name: str) -> Axis:
    group = process_group_named(name)
    return Axis(name, dist.get_world_size(group), dist.get_rank(group))


def _sharded_member(position: int, recipe: Recipe, sharding: Sharding, name: Namer) -> Member:
    shape, own_shape, device_name, mesh_device, all_cuts, starts, _ = sharding
    leading, device = recipe.batch_dims(shape), torch.device(device_name)
    # Experts that are sharded whole need no other rank.
    cuts = sorted((cut for cut in all_cuts if cut[1] >= leading), key=lambda cut: cut[0])
    if cuts:
        wire_device = None if device.type == mesh_device else torch.device(mesh_device)
        team = Team(device, tuple(_axis(group) for *_, group in cuts), True, wire_device)
        own = (*own_shape[:leading], *shape[leading:])
        member = Member(position, own, recipe, team, tuple(dim for _, dim, _ in cuts))
    else:
        own = tuple(own_shape if len(own_shape) == len(shape) else [0] * len(shape))
        member = Member(position, own, recipe, Team(device))
    if recipe.normuon_beta is None:
        return member
    if any(0 < dim < leading for _, dim, _ in all_cuts):
        raise ValueError(
            f"{name('param', position)}: normuon_beta is not built for experts that are sharded "
            "along another dimension than the first"
        )
    groups = tuple(group for *_, group in all_cuts)
    moments = Moments(groups, mesh_device, position, recipe.long_sides(shape))
    before = recipe.long_sides([starts[0], *shape[1:]]) if leading else 0
    return member._replace(moments=moments, first_neuron=before)


def _plain_member(position: int, shape: Shape, recipe: Recipe, team: Team) -> Member:
    groups = tuple(axis.group for axis in team.axes)
    moments = Moments(groups, team.device.type, position, recipe.long_sides(shape))
    return Member(
        position, shape, recipe, team, moments=None if recipe.normuon_beta is None else moments
    )


class Survey(NamedTuple):
    """All that a schedule follows from. Each step makes one, so it is quick to make and compare."""

    # For each group its recipe, and the position, shape and device of each plain parameter.
    plain: tuple[tuple[Recipe, tuple[tuple[int, Shape, torch.device], ...]], ...]
    sharded: tuple[Member, ...]
    replicas: tuple[Axis, ...]

    def members(self) -> list[Member]:
        plain = (
            _plain_member(position, tuple(shape), recipe, Team(device, self.replicas))
            for recipe, params in self.plain
            for position, shape, device in params
        )
        return sorted([*plain, *self.sharded], key=lambda member: member.position)


def survey_of(
    groups: Sequence[Group],
    params: Sequence[Any],
    stepped: Collection[int],
    shardings: Sequence[Sharding | None] | None,
    replicas: str | None,
    name: Namer,
) -> Survey:
    """`stepped` are the positions that have a gradient on this rank. It refuses other shapes."""
    plain, sharded, end = [], list[Member](), 0
    for number, group in enumerate(groups):
        positions = range(end, end := end + len(group["params"]))
        if not uses_muon(group):
            continue
        recipe, own = recipe_of(group, number), []
        for position in positions:
            param, sharding = params[position], shardings[position] if shardings else None
            if not (sharding or position in stepped):
                continue
            shape = sharding[0] if sharding else param.shape
            if len(shape) != 2 or recipe.split:
                recipe.check_shape(shape, partial(name, "param", position))
            if position in stepped and param.dtype.is_complex:
                subject = name("param", position)
                raise ValueError(f"{subject}: expected a real matrix, got {param.dtype}")
            if not sharding:
                own.append((position, shape, param.device))
                continue
            member = _sharded_member(position, recipe, sharding, name)
            if member.cut_dims or position in stepped:
                sharded.append(member)
            elif member.moments:  # it has nothing to step, but takes part in their collective
                sharded.append(member._replace(shape=(0, *member.shape[1:])))
        plain.append((recipe, tuple(own)))
    return Survey(tuple(plain), tuple(sharded), (_axis(replicas),) if replicas else ())
