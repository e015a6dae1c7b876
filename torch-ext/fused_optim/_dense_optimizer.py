"""What the optimizers that step every element share: `step`, and the weights' average."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from . import _dtensor
from ._backward.handle import BackwardHandle
from ._master_optimizer import MasterWeightOptimizer
from ._optimizer import HOLDS_AVERAGES, evaluate, never_compiled
from ._options import plain
from ._rules import AVERAGE
from ._state import pinned, weights
from ._state.layout import Layout
from ._torch_internals import local
from ._types import Closure, Number

# help() is all that a user of `get_kernel` has at hand, so every class lists these after its own.
_SHARED_ARGUMENTS = """
maximize: ascend instead of descending.
max_grad_norm: clip to this global norm, without rewriting the gradients.
skip_nonfinite: skip a step whose gradient norm is inf or NaN.
rounding: of 16-bit stores. By default "stochastic", which has no bias; "nearest" is torch's.
master_weights: keep bfloat16 weights exact as float32, with a 16-bit residual.
state_dtype: torch.float32, torch.bfloat16 or torch.int8; by default the parameter's, but
    float32 beside float16.
seed: of the rounding noise.
ema_decay: keep an average of the weights, for `ema_weights` and `ema_state_dict`.
ema_warmup: let the average's decay rise to `ema_decay`, so that it forgets its start.
offload: keep the state of GPU parameters in pinned host memory. The results are the same.
fused: let the kernel unscale and skip for GradScaler, which then does not wait for the GPU.
foreach, capturable: accepted as in torch. The kernels run either way.
"""

_NOT_GIVEN: Any = ...


class DenseOptimizer(MasterWeightOptimizer):
    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__doc__ and cls.__module__.startswith(f"{__package__}."):
            cls.__doc__ = inspect.cleandoc(cls.__doc__) + textwrap.indent(_SHARED_ARGUMENTS, "    ")

    def step(self, closure: Closure | None = None, *, grad_norm: Number | None = None) -> Any:
        """Steps every parameter that has a gradient, and returns the closure's loss.

        Args:
            closure: computes the loss and the gradients first.
            grad_norm: the norm of the unscaled gradients for `max_grad_norm` and `skip_nonfinite`,
                if several optimizers or ranks are to share one. By default it is measured.
        """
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
            model: the module with the parameters. Its buffers and frozen ones stay as they are.
        """
        averaged = self._averaged()
        pinned.wait_for_steps()

        def average_of(param: Tensor) -> Tensor:
            average = self.state.get(param, {}).get(AVERAGE)
            if average is None:
                return self._exact_weight(param, averaged[param], averaged[param].device_for(param))
            return _dtensor.like(param, local(average).clone())

        return weights.state_dict_with(model, averaged, average_of)

    @contextmanager
    def ema_weights(self, model: torch.nn.Module | None = None) -> Iterator[None]:
        """Inside, the parameters hold their averages. Afterwards they have their own bits again.

        It keeps a copy of those parameters meanwhile, and refuses a step and a checkpoint.

        Args:
            model: the module with the parameters. Its buffers are then put back too, so that
                `update_bn` can run inside.
        """
        entries = {param: self.state.get(param, {}) for param in self._averaged()}
        averages = {param: entry[AVERAGE] for param, entry in entries.items() if AVERAGE in entry}
        for param, average in averages.items():
            weights.expect_settable(AVERAGE, average, param)
        if model is not None:
            weights.named_tensors(model, entries)
        pinned.wait_for_steps()
        outer = self._record.refusal
        try:
            self._record.refusal = HOLDS_AVERAGES
            with weights.holding(averages), weights.keeping_buffers(model):
                yield
        finally:
            self._record.refusal = outer

    def _averaged(self) -> dict[Tensor, Layout]:
        averaged = self._trained(
            lambda layout, param: layout.averages or AVERAGE in self.state.get(param, {})
        )
        if not averaged:
            raise ValueError("there is no average of the weights: set ema_decay")
        weights.refuse_fsdp1(averaged)
        return averaged
