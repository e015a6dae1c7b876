"""What the library asks Python for when it steps by rows. None of it waits for a GPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._torch_internals import sparse_parts


def _wide(dtype: torch.dtype) -> torch.dtype:
    return (
        torch.complex64 if dtype == torch.complex32 else torch.promote_types(dtype, torch.float32)
    )


def sparse_rows(grad: Tensor, must_sum: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """Indices and values. Then room for their sums, if duplicates are to be summed."""
    indices, values = sparse_parts(grad)
    rows = indices[0] if (dims := indices.shape[0]) else indices.new_zeros(len(values))
    for dim in range(1, dims):
        rows = rows * grad.shape[dim] + indices[dim]
    # The flag is trusted, as torch trusts it, only where it cannot be checked without waiting.
    if grad.is_coalesced() and not must_sum and (grad.is_cuda or (rows[1:] > rows[:-1]).all()):
        return rows, values, None
    return rows, values, values.new_empty(values.shape, dtype=_wide(values.dtype))


def sorted_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    return rows.sort(stable=True)


def _summed(grad: Tensor) -> Tensor:
    """Duplicates are added up in float32 at least."""
    return grad.to(_wide(grad.dtype)).coalesce()


def to_dense(grad: Tensor) -> Tensor:
    return _summed(grad).to_dense()


def spread_over_a_row(lr_scale: Tensor, param: Tensor, name: str) -> Tensor:
    scale, row = lr_scale.detach(), param.shape[1:]
    # A leading 1 may stand for the rows.
    scale = scale[0] if scale.dim() == param.dim() > 0 and len(scale) == 1 else scale
    sizes = zip(reversed(scale.shape), reversed(row))
    if scale.is_complex() or scale.dim() > len(row) or any(own not in (1, n) for own, n in sizes):
        raise ValueError(
            f"{name}: expected real numbers that broadcast to a row of shape {list(row)}, "
            f"got {lr_scale.dtype} of shape {list(lr_scale.shape)}"
        )
    if scale.is_cpu and not (scale.isfinite() & (scale >= 0)).all():
        raise ValueError(f"{name}: expected finite numbers >= 0, got {scale}")
    return scale[..., None].expand(*row, 2) if param.is_complex() else scale.expand(row)


def visible_part(grad: Any, mask: Any) -> Any:
    """A dense tensor with the norm of the visible rows, for a norm that is measured apart."""
    if grad is not None and grad.is_sparse:
        grad = _summed(grad)
        # torch.compile fails on a view of a sparse tensor.
        rows, grad = grad.indices()[0].detach(), grad.values().detach()
        mask = mask.to(rows.device)[rows] if isinstance(mask, Tensor) else mask
    if grad is None or not isinstance(mask, Tensor) or mask.shape[:1] != grad.shape[:1]:
        return grad  # the step refuses a mask that does not fit
    return torch.where(mask.to(grad.device).reshape(-1, *[1] * (grad.dim() - 1)) != 0, grad, 0)
