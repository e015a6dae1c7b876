"""The iteration's products whose result is symmetric. On Hopper the library computes half of it."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .. import _native

Multiply = Callable[..., Tensor]

# Smaller matrices have too few of the kernel's 256 x 256 tiles to leave many out.
_LEAST_SIDE = 512


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def multiply_for(device: torch.device, height: int, width: int) -> Multiply:
    """For operands of that shape. The kernel copies rows in pieces of 16 bytes."""
    suits = min(height, width) >= _LEAST_SIDE and height % 8 == width % 8 == 0
    return by_kernel if suits and _is_hopper(device) else by_torch


def by_torch(
    left: Tensor, right: Tensor, out: Tensor, scale: float = 1, own: float = 0, identity: float = 0
) -> Tensor:
    """out = scale * left @ right + own * left + identity * I"""
    torch.baddbmm(left if own else out, left, right, beta=own, alpha=scale, out=out)
    if identity:
        out.diagonal(0, 1, 2).add_(identity)
    return out


def by_kernel(
    left: Tensor, right: Tensor, out: Tensor, scale: float = 1, own: float = 0, identity: float = 0
) -> Tensor:
    """The same, where `right` is symmetric or the transpose of `left`."""
    is_transposed = not left.is_contiguous()
    right = right if right.is_contiguous() else right.mT
    _native.multiply_symmetric(
        right if is_transposed else left, right, out, is_transposed, (scale, own, identity)
    )
    return out
