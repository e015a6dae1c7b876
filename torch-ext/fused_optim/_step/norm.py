"""The global L2 norm of gradients, on one rank or across many."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _dtensor, _native
from .._torch_internals import is_watched, local, spec_of
from .._types import Namer, Number
from . import dispatch
from .functional import expect_list
from .request import name_in_lists
from .selection import visible_part


def grad_norm(grads: Sequence[Tensor]) -> Tensor:
    """The L2 norm of all elements of `grads`, as a 0-d tensor on the first one's device.

    It has the same bits on every run. It is float32, or float64 if a gradient is. With DTensors it
    is the norm over all ranks, all of which must call it.

    Args:
        grads: a list of tensors, which may be dense, sparse or DTensors.
    """
    expect_list("grads", grads)
    grads = [visible_part(grad, None) for grad in grads]
    if not _dtensor.has_dtensors(set(map(type, grads))):
        return local_norm(grads, None, name_in_lists)
    summed = [_sum_partials(grad) for grad in grads]
    return distributed_norm(summed, summed, None, name_in_lists)


def local_norm(grads: Sequence[Tensor | None], grad_scale: Number | None, name: Namer) -> Tensor:
    scale = _dtensor.whole(grad_scale)
    if not is_watched() and set(map(type, grads)) <= _dtensor.PLAIN_TYPES:
        return _native.norm(grads, scale, name)
    if scale is not None and not isinstance(scale, Tensor):
        scale = torch.tensor(scale, dtype=torch.float64, device="cpu")
    return dispatch.norm([grad for grad in grads if grad is not None], scale)


def _sum_partials(grad: Any) -> Tensor:
    spec = spec_of(grad)
    if spec is not None and any(placement.is_partial() for placement in spec.placements):
        from torch.distributed.tensor import Replicate

        grad = grad.detach().redistribute(
            placements=[Replicate() if p.is_partial() else p for p in spec.placements]
        )
    summed: Tensor = grad
    return summed


def _never_empty(grads: list[Tensor | None], device: torch.device) -> list[Tensor | None]:
    """The norm of nothing would be on the CPU, and a GPU would wait for it."""
    return grads if any(grad is not None for grad in grads) else [torch.empty(0, device=device)]


def distributed_norm(
    grads: Sequence[Tensor | None], params: Sequence[Tensor], grad_scale: Number | None, name: Namer
) -> Tensor:
    """Sums shards and counts replicas once, with one all-reduce for each process group.

    The collectives follow from `params`, so a rank that lacks a gradient still takes part.
    """
    process_groups: dict[str, tuple[Any, str]] = {}
    known: dict[Any, tuple[str, ...]] = {None: ()}

    def sharded_over(tensor: Tensor) -> tuple[str, ...]:
        spec = spec_of(tensor)
        key = spec and (id(spec.mesh), *map(type, spec.placements))
        if key not in known:
            dims = _dtensor.sharded_dims(spec) if spec.mesh.get_coordinate() else []
            groups = [spec.mesh.get_group(d) for d in dims]
            process_groups.update(
                {group.group_name: (group, spec.mesh.device_type) for group in groups}
            )
            known[key] = tuple(group.group_name for group in groups)
        return known[key]

    # A bucket has an item for each parameter, so that an error can name the right one.
    buckets: dict[tuple[str, ...], list[Tensor | None]] = {}
    for index, (param, grad) in enumerate(zip(params, grads)):
        names = sharded_over(param)
        if names not in buckets:
            buckets[names] = [None] * len(params)
        buckets[names][index] = None if grad is None else local(grad)
    device = local(params[0]).device
    norms = {
        names: local_norm(_never_empty(members, device), grad_scale, name)
        for names, members in buckets.items()
    }
    squares = {names: norm.to(device, torch.float64).square() for names, norm in norms.items()}

    for group_name, (group, device_type) in process_groups.items():
        members = [names for names in squares if group_name in names]
        sums = torch.stack([squares[names] for names in members])
        if sums.device.type != device_type:  # offloaded gradients
            sums = sums.to(device_type)
        torch.distributed.all_reduce(sums, group=group)
        squares.update(zip(members, sums.to(device).unbind()))

    is_double = any(norm.dtype == torch.float64 for norm in norms.values())
    total = torch.stack(list(squares.values())).sum().sqrt()
    return total if is_double else total.float()
