"""Reads and writes the weights of a whole model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .. import _dtensor
from .._torch_internals import fsdp_modules, is_managed_by_fsdp1, local


def expect_settable(name: str, value: Any, param: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    if value.shape != param.shape or not _dtensor.placed_alike(value, param):
        expected, got = (f"{_dtensor.describe(t)} of shape {list(t.shape)}" for t in (param, value))
        raise ValueError(f"{name}: expected {expected}, got {got}")


def refuse_fsdp1(params: Iterable[Tensor]) -> None:
    if any(map(is_managed_by_fsdp1, params)):
        raise RuntimeError(
            "the optimizer cannot read or write whole weights under FSDP1, which keeps copies of "
            "its own; use FSDP2"
        )


def announce_write(params: Collection[Tensor]) -> None:
    """Nothing may go on using what these parameters held before."""
    increment_version(list(params))
    torch.clear_autocast_cache()
    # After a forward without a backward, FSDP2 keeps the weights that it gathered.
    for module in fsdp_modules() if _dtensor.has_dtensors(set(map(type, params))) else ():
        module.reshard()


def named_tensors(model: torch.nn.Module, needed: Collection[Tensor]) -> dict[str, Any]:
    named = model.state_dict(keep_vars=True)
    found = set(map(id, named.values()))
    if needed and not any(param in needed for param in model.parameters()):
        raise ValueError("model: expected one with this optimizer's parameters, got another")
    for name, param in model.named_parameters():
        if param in needed and id(param) not in found:
            raise ValueError(f"model: expected its state_dict to hold {name} itself, got a copy")
    return named


def state_dict_with(
    model: torch.nn.Module, params: Collection[Tensor], value_of: Callable[[Tensor], Tensor]
) -> dict[str, Any]:
    """`model.state_dict()`, with other values for `params`. Tied weights stay one tensor."""
    named, values = named_tensors(model, params), dict[Tensor, Tensor]()
    for name, tensor in named.items():
        if not isinstance(tensor, Tensor):
            continue
        if tensor not in values:
            values[tensor] = value_of(tensor) if tensor in params else tensor.detach()
        named[name] = values[tensor]
    return named


def load_into(
    model: torch.nn.Module,
    state_dict: Mapping[str, Any],
    params: Collection[Tensor],
    set_value: Callable[[Tensor, Tensor], None],
) -> None:
    """`model.load_state_dict`, checked before it writes, and with `set_value` for `params`."""
    named, given = named_tensors(model, params), dict(state_dict)
    # safetensors keeps one name of a tied weight.
    by_tensor = {id(named[name]): value for name, value in given.items() if name in named}
    for name, tensor in named.items():
        if isinstance(tensor, Tensor) and id(tensor) in by_tensor:
            given[name] = by_tensor[id(tensor)]
    missing, unexpected = sorted(named.keys() - given.keys()), sorted(given.keys() - named.keys())
    if missing or unexpected:
        raise ValueError(f"state_dict: missing keys {missing}, unexpected keys {unexpected}")
    for name, tensor in named.items():
        if isinstance(tensor, Tensor):
            if isinstance(given[name], Tensor) and given[name].shape == tensor.shape:
                given[name] = _dtensor.own_part(given[name], tensor)
            expect_settable(name, given[name], tensor)

    model.load_state_dict(given)
    for name, tensor in named.items():
        if isinstance(tensor, Tensor) and tensor in params:
            set_value(tensor, given[name])
    announce_write(params)


@contextmanager
def holding(values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """The parameters hold these values inside, and their own bits afterwards."""

    def write(sources: Mapping[Tensor, Tensor]) -> None:
        for param, source in sources.items():
            local(param).detach().copy_(local(source))
        announce_write(sources)

    # Beside an offloaded average there may be no room on the GPU.
    own = {p: local(p).detach().to(local(value).device, copy=True) for p, value in values.items()}
    try:
        write(values)
        yield
    finally:
        write(own)


@contextmanager
def keeping_buffers(model: torch.nn.Module | None) -> Iterator[None]:
    """Whether they are changed or replaced inside, the buffers are as before afterwards."""
    kept = [
        (module, name, buffer, buffer.detach().clone())
        for module in (() if model is None else model.modules())
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for module, name, buffer, value in kept:
            # Some cannot be written at all, such as those that are expanded.
            if not torch.equal(local(buffer), local(value)):
                buffer.detach().copy_(value)
            setattr(module, name, buffer)
