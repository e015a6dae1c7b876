"""Checks of a group's options when it is added or loaded. Messages follow torch's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from torch import Tensor


def _check_number(value: Any, name: str, problem: str, beyond: float = math.inf) -> None:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element")
    elif not isinstance(value, Real):
        raise TypeError(f"{name}: expected a number or a tensor, got {type(value).__name__}")
    if not 0 <= value < beyond:
        raise ValueError(f"{problem}: {value}")


def expect_betas(betas: Any, count: int) -> Sequence[Any]:
    if not hasattr(betas, "__len__") or len(betas) != count:
        raise ValueError(f"betas: expected {count} values, got {betas!r}")
    return tuple(betas)


def check_numbers(group: Mapping[str, Any], beta_count: int) -> None:
    _check_number(group["lr"], "lr", "Invalid learning rate")
    _check_number(group["eps"], "eps", "Invalid epsilon value")
    for index, beta in enumerate(expect_betas(group["betas"], beta_count)):
        _check_number(beta, f"betas[{index}]", f"Invalid beta parameter at index {index}", 1)
    _check_number(group["weight_decay"], "weight_decay", "Invalid weight_decay value")
    if group.get("max_grad_norm") not in (None, math.inf):
        _check_number(group["max_grad_norm"], "max_grad_norm", "Invalid max_grad_norm value")
    if not isinstance(group["seed"], int) or not -(2**63) <= group["seed"] < 2**64:
        raise ValueError(f"seed: expected an int of 64 bits, got {group['seed']!r}")
    if group.get("differentiable"):
        raise ValueError("differentiable=True is not supported: the kernels record no graph")
