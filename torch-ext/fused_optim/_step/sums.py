"""Adds up the sums of a Measure stage over the ranks that hold a parameter's shards."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._dtensor import Sharding
from .._torch_internals import process_group_named


@functools.lru_cache(maxsize=256)
def _indices(positions: tuple[int, ...], device: torch.device) -> Tensor:
    """Copying them to a GPU at every step would wait for it."""
    return torch.tensor(positions, device=device)


def add_up(shardings: Sequence[Sharding | None], sums_on: Callable[[torch.device], Tensor]) -> None:
    """In one collective for each process group. `sums_on` gives a row for each parameter."""
    cut_by: dict[tuple[str, str, str], list[int]] = {}
    for position, sharding in enumerate(shardings):
        _, _, device, mesh_device, cuts = sharding or [()] * 5
        for *_, group_name in cuts:
            cut_by.setdefault((group_name, device, mesh_device), []).append(position)
    for (group_name, device, mesh_device), positions in cut_by.items():
        sums = sums_on(torch.device(device))
        rows = _indices(tuple(positions), sums.device)
        own = sums.index_select(0, rows)
        own = own if own.device.type == mesh_device else own.to(mesh_device)  # offloaded shards
        torch.distributed.all_reduce(own, group=process_group_named(group_name))
        sums.index_copy_(0, rows, own.to(sums.device))
