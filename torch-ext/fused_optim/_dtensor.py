"""DTensors as local shards. Nothing here goes through DTensor's dispatch on the usual path."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._torch_internals import local, process_group_named, spec_of, specs_of, wrap_shard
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


def all_reduce(sums: Tensor, group_name: str, mesh_device: str) -> Tensor:
    own = sums if sums.device.type == mesh_device else sums.to(mesh_device)  # offloaded shards
    torch.distributed.all_reduce(own, group=process_group_named(group_name))
    return own.to(sums.device)


@functools.lru_cache(maxsize=1024)
def indices_on(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    """Kept, because a CUDA graph cannot capture their copy."""
    return torch.tensor(numbers, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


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
    counts: dict[int, int] = {}
    for cut in cuts_of(tensor):
        counts[cut.dim] = counts.get(cut.dim, 1) * cut.shards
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


# The meshes and placements of the last parameters and gradients that agreed. They are usually the
# next step's very objects. They are immutable and compared by value, so this cannot go stale.
_last_agreeing: list[list[Any]] = []


def _placings(specs: Sequence[Any]) -> list[list[Any]]:
    return [[spec and spec.mesh for spec in specs], [spec and spec.placements for spec in specs]]


def align_grads(params: Sequence[Tensor], grads: Sequence[Any], name: Namer) -> list[Any]:
    """The gradients, redistributed where they are not placed like their parameters."""
    specs, aligned = specs_of(params), list(grads)
    if not torch.compiler.is_compiling():
        grad_specs = specs_of(grads)
        if all(map(is_, specs, grad_specs)):  # as under FSDP2
            return aligned
        # A gradient without a spec is a plain tensor or None, and only the second always agrees.
        found = [*_placings(specs + grad_specs), [grad is None for grad in grads]]
        if found == _last_agreeing or not _misplaced(grads, specs):
            # Even if they were equal: other objects than the next step's are slow to compare.
            _last_agreeing[:] = found
            return aligned
    if misplaced := _misplaced(grads, specs):
        refuse_partial(params, name)
    for index in misplaced:
        given, wanted = spec_of(grads[index]), specs[index]
        if given is None or wanted is None or given.mesh != wanted.mesh:
            raise _refuse_placement(name("grad", index), grads[index], params[index])
        with torch.no_grad():
            aligned[index] = grads[index].redistribute(placements=wanted.placements)
    return aligned


def refuse_partial(params: Sequence[Tensor], name: Namer) -> None:
    for index, spec in enumerate(specs_of(params)):
        if spec is not None and any([placement.is_partial() for placement in spec.placements]):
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


def expect_whole_rows(params: Sequence[Any], name: Namer) -> None:
    for index, spec in enumerate(specs_of(params)):
        if any([spec.placements[d] != _api().Shard(0) for d in sharded_dims(spec)]):
            got = describe(params[index])
            raise ValueError(f"{name('param', index)}: expected sharding by rows, got {got}")


def local_masks(params: Sequence[Any], masks: Sequence[Any], name: Namer) -> list[Any]:
    """For each parameter, its shard's part of its mask, if that is a tensor."""
    expect_whole_rows(params, name)
    own = []
    for index, (param, mask) in enumerate(zip(params, masks)):
        is_cut = isinstance(mask, Tensor) and param is not None
        if is_cut and mask.shape[:1] != param.shape[:1]:
            raise ValueError(
                f"mask: expected shape {list(param.shape[:1])}, an element for each row of "
                f"{name('param', index)}, got {list(mask.shape)}"
            )
        own.append(_local_mask(param, mask) if is_cut else mask if mask is True else None)
    return own


def _local_mask(param: Tensor, mask: Tensor) -> Tensor:
    return local(mask) if placed_alike(mask, param) else local(own_part(whole(mask), param))


def like(param: Tensor, shard: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """`shard` as a DTensor placed like `param`, if that is one. `shape` is the global shape."""
    spec = spec_of(param)
    if spec is None:
        return shard
    if shape is None:
        return wrap_shard(shard, spec, param.shape, param.stride())
    return wrap_shard(shard, spec, shape, torch.empty(shape, device="meta").stride())


class Cut(NamedTuple):
    """How one dimension of a mesh shards a tensor."""

    dim: int
    shards: int
    split_factor: int  # above 1 if FSDP2 cuts what tensor parallelism has cut before


def cuts_of(param: Tensor) -> list[Cut]:
    spec = spec_of(param)
    placements = [(spec.placements[d], spec.mesh.size(d)) for d in sharded_dims(spec)]
    return [Cut(p.dim, shards, getattr(p, "split_factor", 1)) for p, shards in placements]


# A DTensor in values that an op can carry: its shape, its shard's shape and device, the mesh's
# device type, for each cut its split factor, its dimension and the name of its process group, the
# index at which the shard starts, and its dtype.
Sharding = Sequence[Any]


def sharding_of(param: Tensor) -> Sharding | None:
    spec = spec_of(param)
    if spec is None:
        return None
    # A rank outside the mesh has no process groups, and nothing to step.
    dims = sharded_dims(spec) if spec.mesh.get_coordinate() else []
    cuts = [
        [cut.split_factor, cut.dim, spec.mesh.get_group(d).group_name]
        for d, cut in zip(dims, cuts_of(param))
    ]
    starts, lengths, coordinate = [0] * param.dim(), list(param.shape), spec.mesh.get_coordinate()
    for d, cut in sorted(zip(dims, cuts_of(param)), key=lambda pair: pair[1].split_factor):
        start, lengths[cut.dim] = shard_span(lengths[cut.dim], cut.shards, coordinate[d])
        starts[cut.dim] += start
    shard, dtype = local(param), str(param.dtype).removeprefix("torch.")
    shapes = list(param.shape), list(shard.shape)
    return [*shapes, str(shard.device), spec.mesh.device_type, cuts, starts, dtype]


def shard_span(length: int, shards: int, index: int) -> tuple[int, int]:
    """Where a shard begins along its dimension, and how long it is."""
    share = -(-length // shards)
    start = min(index * share, length)
    return start, min(share, length - start)


def shard_at(tensor: Tensor, cuts: Sequence[Cut], coordinate: Sequence[int]) -> Tensor:
    """A view of the part of a whole tensor that the rank at `coordinate` holds."""
    for cut, index in sorted(zip(cuts, coordinate), key=lambda pair: pair[0].split_factor):
        tensor = tensor.narrow(cut.dim, *shard_span(tensor.shape[cut.dim], cut.shards, index))
    return tensor


def own_part(value: Tensor, param: Tensor) -> Tensor:
    """If `param` is a DTensor and `value` a whole tensor that all ranks have, this rank's part."""
    spec = spec_of(param)
    if spec is None or spec_of(value) is not None:
        return value
    coordinate = spec.mesh.get_coordinate()
    if not coordinate:  # this rank is not in the mesh
        return like(param, value.detach().flatten()[:0], value.shape)
    own = [coordinate[d] for d in sharded_dims(spec)]
    return like(param, shard_at(value.detach(), cuts_of(param), own), value.shape)
