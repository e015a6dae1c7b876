"""Counts the steps that `skip_nonfinite` skips, and ends a run in which it skips them all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._state.pinned import is_capturing
from .._torch_internals import local, sparse_parts
from .._types import Namer

MOST_IN_A_ROW = 100

# For the counts on a GPU, a pinned copy that is a few steps old, and can be read without waiting.
_on_host = WeakIdKeyDictionary()


@torch.inference_mode(False)
def new_counts(device: torch.device) -> Tensor:
    """Of all skipped steps, and of those since the last that was taken."""
    return torch.zeros(2, dtype=torch.int64, device=device)


@torch.inference_mode(False)
def _recently(counts: Tensor) -> Tensor:
    if counts.is_cpu:
        return counts
    if counts not in _on_host:
        _on_host[counts] = torch.zeros(2, dtype=counts.dtype, device="cpu", pin_memory=True)
    return _on_host[counts].copy_(counts, non_blocking=True)


def count(counts: Tensor, norm: Tensor) -> bool:
    """After a step. True if too many in a row have been skipped, this one included."""
    is_skipped = ~(norm.reshape(()) < math.inf)
    is_skipped = is_skipped if is_skipped.is_cpu else is_skipped.to(counts.device)
    counts.add_(is_skipped)[1].mul_(is_skipped)
    if is_capturing() or _recently(counts)[1] < MOST_IN_A_ROW:
        return False
    return bool(counts[1] >= MOST_IN_A_ROW)


def refusal(grads: Sequence[Any], name: Namer) -> RuntimeError:
    def is_finite(grad: Tensor) -> bool:
        return bool((sparse_parts(grad)[1] if grad.is_sparse else local(grad)).isfinite().all())

    places = (place for place, grad in enumerate(grads) if grad is not None and not is_finite(grad))
    place = next(places, None)
    cause = "the norm, though no gradient of this rank," if place is None else name("grad", place)
    return RuntimeError(
        f"skip_nonfinite has skipped {MOST_IN_A_ROW} steps in a row: {cause} is not finite"
    )
