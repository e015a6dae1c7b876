"""Validates a step before its gradients exist, so that a fault is found before the first write."""

from __future__ import annotations

from torch import Tensor

from .._optimizer import FusedOptimizer
from .._step.live import rehearse


def rehearse_step(optimizer: FusedOptimizer, makes_state: bool) -> list[Tensor]:
    """Returns the parameters that it has given a state."""
    optimizer._refuse_while_blocked()
    try:
        rehearse(optimizer._request(None, None))
    except RuntimeError:  # it may only be that an option has changed
        optimizer._fitter.in_place(optimizer.param_groups, optimizer.state, optimizer._name_tensor)
        rehearse(optimizer._request(None, None))
    made = optimizer._make_state(lambda param: param.requires_grad) if makes_state else []
    try:
        if made:
            rehearse(optimizer._request(None, None))
    except BaseException:
        forget_state(optimizer, made)
        raise
    return made


def forget_state(optimizer: FusedOptimizer, params: list[Tensor]) -> None:
    """A wrapper's entries stay."""
    for param in params:
        entry = optimizer.state.pop(param, {})
        if rest := {k: v for k, v in entry.items() if k not in optimizer._rule.state_keys}:
            optimizer.state[param] = rest
