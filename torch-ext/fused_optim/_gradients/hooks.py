"""Hooks the parameters of the groups that have `offload_gradients`."""

from __future__ import annotations

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from .._torch_internals import is_in_compiled_autograd, is_managed_by_fsdp1, spec_of
from .._types import Group
from .home import HOMES, Home, is_on_gpu, refusal
from .traffic import traffic_of


def _refuse_wrappers(param: Tensor) -> None:
    if spec_of(param) is not None or is_managed_by_fsdp1(param):
        raise refusal("FSDP2, FSDP1 and other DTensors", "use FSDP2's CPUOffloadPolicy")
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        why = "it keeps a copy of all gradients on the GPU, and changes them after backward"
        raise refusal("several ranks, as under DDP (DistributedDataParallel)", why)


def _on_gradient(param: Tensor) -> None:
    if not is_on_gpu(param):
        return
    if is_in_compiled_autograd():
        raise refusal("compiled autograd", "it reorders hooks; compile the model alone")
    _refuse_wrappers(param)  # the ranks may have joined since
    if home := HOMES.get(id(param)):
        if not home.had_gradient:
            home.claim(param.grad)
        traffic_of(param.device).on_gradient(home)


def homes_of(groups: Sequence[Group]) -> list[Home]:
    """Each hook lasts as long as its home is kept."""
    params = [p for group in groups if group.get("offload_gradients") for p in group["params"]]
    homes = []
    for param in (p for p in params if p.is_leaf and (p.is_floating_point() or p.is_complex())):
        if (home := HOMES.get(id(param))) is None:
            if is_on_gpu(param):
                _refuse_wrappers(param)
            home = HOMES[id(param)] = Home(param, _on_gradient)
        home.follow_swap()
        homes.append(home)
    return homes
