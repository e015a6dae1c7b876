"""The global L2 norm of gradients, on one rank or across many."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _dtensor
from ._loan import call_lent
from ._native import expect_list, expect_tensors
from ._ops import ops

_grad_norm = ops.grad_norm.default


def grad_norm(grads: Sequence[Tensor]) -> Tensor:
    """The L2 norm of all elements of `grads`, as a 0-d tensor on the first one's device.

    It has the same bits on every run. It is float32, or float64 if a gradient is. With DTensors it
    is the norm over all ranks, all of which must call it.
    """
    expect_list("grads", grads)
    expect_tensors("grads", grads)
    if not _dtensor.has_dtensors(set(map(type, grads))):
        return local_norm(grads, None)
    summed = [_sum_partials(grad) for grad in grads]
    return distributed_norm(summed, summed, None)


def local_norm(grads: Sequence[Tensor], grad_scale: Tensor | None) -> Tensor:
    norm: Tensor | None = call_lent(_grad_norm, [grads], [grad_scale])
    return _grad_norm(grads, grad_scale) if norm is None else norm


def _sum_partials(grad: Any) -> Tensor:
    spec = _dtensor.spec_of(grad)
    if spec is not None and any(placement.is_partial() for placement in spec.placements):
        from torch.distributed.tensor import Replicate

        grad = grad.detach().redistribute(
            placements=[Replicate() if p.is_partial() else p for p in spec.placements]
        )
    summed: Tensor = grad
    return summed


def distributed_norm(
    grads: Sequence[Tensor], params: Sequence[Tensor], grad_scale: Tensor | None
) -> Tensor:
    """Sums shards and counts replicas once, with one all-reduce for each process group.

    The collectives follow from `params`, so a rank that lacks a gradient still takes part.
    """
    process_groups: dict[str, tuple[Any, str]] = {}
    known: dict[Any, tuple[str, ...]] = {None: ()}

    def sharded_over(tensor: Tensor) -> tuple[str, ...]:
        spec = _dtensor.spec_of(tensor)
        key = spec and (id(spec.mesh), *map(type, spec.placements))
        if key not in known:
            dims = _dtensor.sharded_dims(spec) if spec.mesh.get_coordinate() else []
            groups = [spec.mesh.get_group(d) for d in dims]
            process_groups.update(
                {group.group_name: (group, spec.mesh.device_type) for group in groups}
            )
            known[key] = tuple(group.group_name for group in groups)
        return known[key]

    buckets: dict[tuple[str, ...], list[Tensor]] = {sharded_over(param): [] for param in params}
    for grad in grads:
        buckets[sharded_over(grad)].append(_dtensor.local(grad))
    device = _dtensor.local((grads or params)[0]).device
    norms = {
        names: local_norm(members or [torch.empty(0, device=device)], grad_scale)
        for names, members in buckets.items()
    }
    squares = {names: norm.to(device, torch.float64).square() for names, norm in norms.items()}

    for name, (group, device_type) in process_groups.items():
        members = [names for names in squares if name in names]
        sums = torch.stack([squares[names] for names in members])
        if sums.device.type != device_type:  # offloaded gradients
            sums = sums.to(device_type)
        torch.distributed.all_reduce(sums, group=group)
        squares.update(zip(members, sums.to(device).unbind()))

    is_double = any(norm.dtype == torch.float64 for norm in norms.values())
    total = torch.stack(list(squares.values())).sum().sqrt()
    return total if is_double else total.float()
