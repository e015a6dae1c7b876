"""DTensors as local shards. Nothing here goes through DTensor's dispatch on the usual path."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

_PLAIN = {Tensor, torch.nn.Parameter, type(None)}


def _api() -> Any:
    # Whoever made a DTensor has imported it. Importing it for everyone would take most of a second.
    return sys.modules.get("torch.distributed.tensor")


def has_dtensors(types: set[type]) -> bool:
    if types <= _PLAIN:
        return False
    api = _api()
    return api is not None and any(issubclass(kind, api.DTensor) for kind in types)


def spec_of(tensor: Tensor) -> Any:
    """The mesh and placements of a DTensor, and None for any other tensor."""
    return getattr(tensor, "_spec", None)


def local(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def local_tensors(tensors: Sequence[Any]) -> list[Tensor]:
    try:
        return [tensor._local_tensor for tensor in tensors]
    except AttributeError:
        return list(map(local, tensors))


def grads_of(params: Sequence[Tensor]) -> list[Tensor | None]:
    # torch would search every DTensor for a __torch_function__, which doubles the time.
    with torch._C.DisableTorchFunctionSubclass():
        return [param.grad for param in params]


def whole(tensor: Any) -> Tensor:
    result: Tensor = tensor if spec_of(tensor) is None else tensor.full_tensor()
    return result


def sharded_dims(spec: Any) -> list[int]:
    """The dimensions of the mesh along which ranks hold different elements."""
    placements = () if spec is None else spec.placements
    return [
        d
        for d, placement in enumerate(placements)
        if not placement.is_replicate() and spec.mesh.size(d) > 1
    ]


def describe(tensor: Tensor) -> str:
    spec = spec_of(tensor)
    return (
        "a plain tensor" if spec is None else f"a DTensor placed {spec.placements} on {spec.mesh}"
    )


def placed_alike(a: Tensor, b: Tensor) -> bool:
    first, second = spec_of(a), spec_of(b)
    if first is None or second is None or first is second:
        return first is second
    return bool(first.placements == second.placements and first.mesh == second.mesh)


def expect_placed_alike(name: str, tensors: Sequence[Tensor], params: Sequence[Tensor]) -> None:
    for index, (tensor, param) in enumerate(zip(tensors, params)):
        if not placed_alike(tensor, param):
            raise ValueError(f"{name}[{index}]: expected {describe(param)}, got {describe(tensor)}")


def _layouts(tensors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Each tensor's mesh and placements; None and () for a plain tensor."""
    try:
        specs = [tensor._spec for tensor in tensors]
        return [spec.mesh for spec in specs], [spec.placements for spec in specs]
    except AttributeError:
        specs = list(map(spec_of, tensors))
        return [s and s.mesh for s in specs], [s.placements if s else () for s in specs]


# The last placements of parameters and gradients that agreed. Comparing two placements is slow
# unless they are one object, and these usually are the next step's. They are immutable and are
# compared by value, so this cannot go stale.
_last_agreeing: list[list[Any]] = []


def align_grads(params: Sequence[Tensor], grads: Sequence[Any]) -> Sequence[Tensor]:
    """The gradients, redistributed where they are not placed like their parameters."""
    meshes, placements = _layouts(params)
    grad_meshes, grad_placements = _layouts(grads)
    if meshes != grad_meshes:
        index = [a == b for a, b in zip(meshes, grad_meshes)].index(False)
        raise ValueError(
            f"grads[{index}]: expected {describe(params[index])}, got {describe(grads[index])}"
        )
    global _last_agreeing
    is_eager, both = not torch.compiler.is_compiling(), [placements, grad_placements]
    known = is_eager and both == _last_agreeing
    if not known:
        _refuse_partial(params, placements)
    if known or placements == grad_placements:
        if is_eager:
            _last_agreeing = both
        return grads
    with torch.no_grad():
        return [
            grad if given == wanted else grad.redistribute(placements=wanted)
            for grad, given, wanted in zip(grads, grad_placements, placements)
        ]


def _refuse_partial(params: Sequence[Tensor], placements: Sequence[Any]) -> None:
    partial = _api().Partial
    if not any(issubclass(kind, partial) for kind in set(map(type, chain(*placements)))):
        return
    for index, own in enumerate(placements):
        if any(isinstance(placement, partial) for placement in own):
            raise ValueError(
                f"params[{index}]: expected Shard or Replicate, got {describe(params[index])}"
            )


def noise_ids(params: Sequence[Tensor], positions: Iterable[int]) -> list[int]:
    """Ids that differ between shards and agree between replicas."""
    ids = []
    for param, position in zip(params, positions):
        spec, shard = spec_of(param), 0
        coordinate = spec and spec.mesh.get_coordinate()
        for d in sharded_dims(spec) if coordinate else ():
            shard = shard * spec.mesh.size(d) + coordinate[d]
        ids.append(shard << 32 | position)
    return ids


def local_masks(params: Sequence[Tensor], masks: Sequence[Tensor]) -> list[Tensor]:
    """For each parameter, its shard's part of the mask, if there is one."""
    for index, param in enumerate(params):
        spec = spec_of(param)
        if any(spec.placements[d] != _api().Shard(0) for d in sharded_dims(spec)):
            raise ValueError(f"params[{index}]: expected sharding by rows, got {describe(param)}")
    return [_local_mask(index, param, mask) for mask in masks for index, param in enumerate(params)]


def _local_mask(index: int, param: Tensor, mask: Tensor) -> Tensor:
    if mask.shape[:1] != param.shape[:1]:
        expected = f"shape {list(param.shape[:1])}, an element for each row of params[{index}]"
        raise ValueError(f"mask: expected {expected}, got {list(mask.shape)}")
    if placed_alike(mask, param):
        return local(mask)
    spec, rows = spec_of(param), whole(mask)
    coordinate = spec and spec.mesh.get_coordinate()
    if spec and not coordinate:
        return rows[:0]
    for d in sharded_dims(spec):
        share = -(-len(rows) // spec.mesh.size(d))
        rows = rows[coordinate[d] * share : (coordinate[d] + 1) * share]
    return rows


def like(param: Tensor, shard: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """`shard` as a DTensor placed like `param`, if that is one. `shape` is the global shape."""
    spec = spec_of(param)
    if spec is None:
        return shard
    stride = param.stride() if shape is None else (1,)
    return _wrap(shard, spec.mesh, spec.placements, param.shape if shape is None else shape, stride)


def per_shard(param: Tensor, values: Tensor) -> Tensor:
    """Joins vectors of one length, one from each shard of `param`, as a DTensor."""
    spec = spec_of(param)
    if spec is None:
        return values
    dims, api, length = sharded_dims(spec), _api(), len(values)
    for d in dims:
        length *= spec.mesh.size(d)
    placements = [api.Shard(0) if d in dims else api.Replicate() for d in range(spec.mesh.ndim)]
    return _wrap(values, spec.mesh, placements, (length,), (1,))


def _wrap(
    shard: Tensor, mesh: Any, placements: Any, shape: Sequence[int], stride: Sequence[int]
) -> Tensor:
    # DTensor.from_local would move an offloaded shard to the mesh's device.
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    meta = TensorMeta(torch.Size(shape), tuple(stride), shard.dtype)
    wrapped: Tensor = _api().DTensor(
        shard, DTensorSpec(mesh, tuple(placements), meta), requires_grad=False
    )
    return wrapped


def largest_shard(param: Tensor) -> int:
    """The most elements that any rank holds."""
    spec, shape = spec_of(param), list(param.shape)
    for d in sharded_dims(spec):
        dim = spec.placements[d].dim
        shape[dim] = -(-shape[dim] // spec.mesh.size(d))
    return torch.Size(shape).numel()


def sharding_text(param: Tensor) -> str:
    """For each sharded dimension of the mesh: the tensor's dimension, shards and split factor."""
    spec = spec_of(param)
    parts = [(spec.placements[d], spec.mesh.size(d)) for d in sharded_dims(spec)]
    return ",".join(f"{p.dim}:{count}:{getattr(p, 'split_factor', 1)}" for p, count in parts)
