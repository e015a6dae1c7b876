"""Step hooks and the profiler's label, at no cost to a step that has neither."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
from torch.optim import Optimizer

Step = TypeVar("Step", bound=Callable[..., Any])

_torch_optimizer = import_module("torch.optim.optimizer")


def _is_observed(optimizer: Optimizer) -> bool:
    try:
        return bool(
            torch.compiler.is_compiling()
            or torch.autograd.profiler._is_profiler_enabled
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _torch_optimizer._global_optimizer_pre_hooks
            or _torch_optimizer._global_optimizer_post_hooks
        )
    except AttributeError:  # a later torch may drop a private name
        return True


def hooked_on_demand(step: Step) -> Step:
    """Stands in for torch's wrapper around `step`, which takes a quarter of a small step's time."""
    hooked = Optimizer.profile_hook_step(step)

    @wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return (hooked if _is_observed(self) else step)(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]  # or torch would wrap it again
    return cast(Step, wrapper)
