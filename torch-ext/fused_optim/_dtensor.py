"""DTensors as local shards. Nothing here goes through DTensor's dispatch on the usual path."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ._torch_internals import local, spec_of, specs_of, wrap_shard
from ._types import Namer

PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None)}


def _api() -> Any:
    # Whoever made a DTensor has imported it. Importing it for everyone would take most of a second.
    return sys.modules.get("torch.distributed.tensor")


def has_dtensors(types: set[type]) -> bool:
    if types <= PLAIN_TYPES:
        return False
    api = _api()
    return api is not None and any(issubclass(kind, api.DTensor) for kind in types)


def whole(tensor: Any) -> Any:
    return tensor if spec_of(tensor) is None else tensor.full_tensor()


def sharded_dims(spec: Any) -> list[int]:
    """The dimensions of the mesh along which ranks hold different elements."""
    placements = () if spec is None else spec.placements
    return [
        d
        for d, placement in enumerate(placements)
        if not placement.is_replicate() and spec.mesh.size(d) > 1
    ]


def shards_by_dim(tensor: Tensor) -> dict[int, int]:
    """Into how many shards each sharded dimension of the tensor is cut."""
    spec, counts = spec_of(tensor), dict[int, int]()
    for d in sharded_dims(spec):
        dim = spec.placements[d].dim
        counts[dim] = counts.get(dim, 1) * spec.mesh.size(d)
    return counts


def describe(tensor: Tensor) -> str:
    spec = spec_of(tensor)
    return (
        "a plain tensor" if spec is None else f"a DTensor placed {spec.placements} on {spec.mesh}"
    )


def _misplaced(tensors: Sequence[Any], param_specs: Sequence[Any]) -> list[int]:
    # Comparing meshes or placements is slow, unless they are one object inside a tuple.
    return [
        index
        for index, (spec, wanted) in enumerate(zip(specs_of(tensors), param_specs))
        if spec is not wanted
        and tensors[index] is not None
        and (
            spec is None
            or wanted is None
            or (spec.mesh, spec.placements) != (wanted.mesh, wanted.placements)
        )
    ]


def placed_alike(tensor: Tensor, param: Tensor) -> bool:
    return not _misplaced([tensor], [spec_of(param)])


def _refuse_placement(name: str, tensor: Tensor, param: Tensor) -> ValueError:
    return ValueError(f"{name}: expected {describe(param)}, got {describe(tensor)}")


def expect_placed_alike(
    key: str, tensors: Sequence[Any], params: Sequence[Tensor], name: Namer
) -> None:
    for index in _misplaced(tensors, specs_of(params)):
        raise _refuse_placement(name(key, index), tensors[index], params[index])


def align_grads(params: Sequence[Tensor], grads: Sequence[Any], name: Namer) -> list[Any]:
    """The gradients, redistributed where they are not placed like their parameters."""
    specs, aligned = specs_of(params), list(grads)
    misplaced = _misplaced(grads, specs)
    if misplaced:
        refuse_partial(params, name)
    for index in misplaced:
        given, wanted = spec_of(grads[index]), specs[index]
        if given is None or wanted is None or given.mesh != wanted.mesh:
            raise _refuse_placement(name("grad", index), grads[index], params[index])
        with torch.no_grad():
            aligned[index] = grads[index].redistribute(placements=wanted.placements)
    return aligned


def refuse_partial(params: Sequence[Tensor], name: Namer) -> None:
    partial = _api().Partial
    placements = [() if spec is None else spec.placements for spec in specs_of(params)]
    if not any(issubclass(kind, partial) for kind in set(map(type, chain(*placements)))):
        return
    for index, own in enumerate(placements):
        if any(isinstance(placement, partial) for placement in own):
            got = describe(params[index])
            raise ValueError(f"{name('param', index)}: expected Shard or Replicate, got {got}")


def noise_ids(params: Sequence[Tensor]) -> list[int]:
    """For each parameter, an id that differs between shards and agrees between replicas."""
    ids = []
    for position, spec in enumerate(specs_of(params)):
        shard, coordinate = 0, spec and spec.mesh.get_coordinate()
        for d in sharded_dims(spec) if coordinate else ():
            shard = shard * spec.mesh.size(d) + coordinate[d]
        ids.append(shard << 32 | position)
    return ids


def local_masks(params: Sequence[Any], mask: Tensor | None, name: Namer) -> list[Any]:
    """For each parameter, its shard's part of the mask, if there is one."""
    masks = []
    for index, (param, spec) in enumerate(zip(params, specs_of(params))):
        if any(spec.placements[d] != _api().Shard(0) for d in sharded_dims(spec)):
            got = describe(param)
            raise ValueError(f"{name('param', index)}: expected sharding by rows, got {got}")
        if mask is not None and param is not None and mask.shape[:1] != param.shape[:1]:
            raise ValueError(
                f"mask: expected shape {list(param.shape[:1])}, an element for each row of "
                f"{name('param', index)}, got {list(mask.shape)}"
            )
        masks.append(None if mask is None or param is None else _local_mask(param, mask))
    return masks


def _local_mask(param: Tensor, mask: Tensor) -> Tensor:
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
    if shape is None:
        return wrap_shard(shard, spec, param.shape, param.stride())
    return wrap_shard(shard, spec, shape, torch.empty(shape, device="meta").stride())


def own_part(value: Tensor, param: Tensor) -> Tensor:
    """If `param` is a DTensor and `value` a whole tensor that all ranks have, this rank's part."""
    spec = spec_of(param)
    if spec is None or spec_of(value) is not None:
        return value
    return _api().distribute_tensor(value.detach(), spec.mesh, spec.placements, src_data_rank=None)
