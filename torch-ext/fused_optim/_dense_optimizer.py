"""What the optimizers that step every element share: `step`, and the weights' average."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ._backward.handle import BackwardHandle
from ._checkpoint.record import HOLDS_AVERAGES
from ._optimizer import FusedOptimizer, evaluate
from ._options import plain
from ._rules import AVERAGE
from ._state import models
from ._state.weights import Weights
from ._torch_internals import never_compiled
from ._types import Closure, Number

_NOT_GIVEN: Any = ...


class DenseOptimizer(FusedOptimizer):
    def step(self, closure: Closure | None = None, *, grad_norm: Number | None = None) -> Any:
        """Steps every parameter that has a gradient, and returns the closure's loss.

        Args:
            closure: computes the loss and the gradients first.
            grad_norm: the norm of the unscaled gradients for `max_grad_norm` and `skip_nonfinite`,
                if several optimizers or ranks are to share one. By default it is measured.
        """
        return self._step_all(closure, grad_norm)

    def _step_all(self, closure: Closure | None, grad_norm: Number | None) -> Any:
        """torch wraps each class's `step` in its hooks, so one must not call another."""
        loss = evaluate(closure)
        if self._record.backward is None:
            self._take_step(None, grad_norm)
        else:
            never_compiled(BackwardHandle.finish)(self._record.backward, self)
        return loss

    def step_in_backward(
        self, model: torch.nn.Module, *, max_param_grad_norm: float | None = _NOT_GIVEN
    ) -> BackwardHandle:
        """Steps each parameter as soon as its gradient is final, and frees that gradient.

        `step()` then only finishes what is pending, so the loop stays as it is. The handle has
        `remove()`, and `with handle.accumulate():`, inside which gradients only add up. The global
        norm is not known in time, so `max_grad_norm`, `skip_nonfinite` and GradScaler are refused.

        Args:
            model: the module with the parameters, after FSDP2 has sharded it. DDP is refused.
            max_param_grad_norm: must be given: a norm to clip each gradient to alone, or None.
        """
        if max_param_grad_norm is _NOT_GIVEN:
            raise TypeError(
                "step_in_backward needs max_param_grad_norm, as a limit for each gradient or None. "
                "clip_grad_norm_ would find no gradients after backward, and clip nothing"
            )
        handle = BackwardHandle(self, model, plain(max_param_grad_norm))
        self._set_backward(handle)
        return handle

    def ema_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """`model.state_dict()`, with a float32 copy of each average that `ema_decay` keeps.

        Those that are offloaded are on the CPU.

        Args:
            model: the module with the parameters. Its buffers are copied, and frozen ones are not.
        """
        return Weights(self._fitter).export_averages(model)

    @contextmanager
    def ema_weights(self, model: torch.nn.Module | None = None) -> Iterator[None]:
        """Inside, the parameters hold their averages. Afterwards they have their own bits again.

        It keeps a copy of those parameters meanwhile, and refuses a step and a checkpoint.

        Args:
            model: the module with the parameters. Its buffers are then put back too, so that
                `update_bn` can run inside.
        """
        weights = Weights(self._fitter)
        averages = weights.averages()
        for param, average in averages.items():
            models.expect_settable(AVERAGE, average, param)
        if model is not None:
            models.named_tensors(model, weights.averaged())
        outer = self._record.refusal
        try:
            self._record.refusal = HOLDS_AVERAGES
            with models.holding(averages), models.keeping_buffers(model):
                yield
        finally:
            self._record.refusal = outer
