"""A float32 weight as a bfloat16 parameter and a 16-bit residual. See MasterBFloat16 in C++."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _dtensor
from .._torch_internals import local


def as_bytes(residual: Tensor) -> Tensor:
    """An int16 residual as pairs of bytes, which collectives accept, in the same memory."""
    strides = (*residual.stride(), 1)
    return residual.as_strided((*residual.shape, 1), strides).view(torch.uint8)


def exact_weight(
    param: Tensor,
    residual: Tensor | None,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """A copy of `param`, by default on its device, and in float32 or complex64."""
    dtype = dtype or (torch.complex64 if param.is_complex() else torch.float32)
    weight = local(param).detach().to(device, dtype, copy=True)
    if residual is not None and (param.dtype, dtype) == (torch.bfloat16, torch.float32):
        pairs = local(residual).to(weight.device)
        if pairs.dtype != torch.uint8 or pairs.shape != (*weight.shape, 2):
            raise ValueError(
                f"residual: expected a pair of bytes for each element of {list(weight.shape)}, "
                f"got {pairs.dtype} of shape {list(pairs.shape)}"
            )
        distance = pairs[..., 1].view(torch.int8).int() * 256 + pairs[..., 0]
        exact = (weight.view(torch.int32) + distance).view(torch.float32)
        torch.where((exact - weight).isfinite(), exact, weight, out=weight)
    return _dtensor.like(param, weight)


def set_weight(param: Tensor, residual: Tensor | None, value: Tensor) -> None:
    """`value` is a local tensor."""
    if residual is None or param.dtype != torch.bfloat16:
        local(param).copy_(value)
        return
    weight = value.to(torch.float32)
    bits = torch.where(weight.isnan(), torch.nan, weight).view(torch.int32)
    local(residual).copy_(as_bytes(bits.to(torch.int16)))
    local(param).copy_(((bits + 0x8000) >> 16).to(torch.int16).view(torch.bfloat16))
