"""Steps in backward under transformers' Trainer, which owns the loop."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from torch.optim import Optimizer

from .._dense_optimizer import DenseOptimizer
from .._optimizer import FusedOptimizer
from .handle import BackwardHandle
from .refusals import check_limit, refusal, refuse_norms


class InBackward:
    """Gives an optimizer a handle for the last backward of each step, and for no other.

    Earlier ones then only accumulate, and nothing stays hooked when training ends.
    """

    def __init__(self, args: Any, limit: float | None) -> None:
        check_limit(limit)
        self._args, self._limit = args, limit

    def builder(self, cls: type[FusedOptimizer]) -> type:
        """Only to a subclass of Optimizer does the Trainer give its groups."""

        def build(_: type, groups: Any, **options: Any) -> Optimizer:
            return self.attach(cls(groups, **options))

        return type(cls.__name__, (Optimizer,), {"__new__": build})

    def attach(self, optimizer: FusedOptimizer) -> FusedOptimizer:
        self._check(optimizer)
        reference = weakref.ref(optimizer)

        # The Trainer calls this before each batch, and has by then told accelerate if it is a last.
        def train() -> None:
            if sys.modules["accelerate.state"].GradientState().sync_gradients:
                self._hook(reference())

        vars(optimizer)["train"] = train
        optimizer.register_step_pre_hook(lambda own, *_: self._hook(own))
        optimizer.register_step_post_hook(_unhook)
        return optimizer

    def _check(self, optimizer: FusedOptimizer) -> None:
        if not isinstance(optimizer, DenseOptimizer):
            raise refusal(type(optimizer).__name__, "it steps rows by a mask")
        refuse_norms(optimizer.param_groups)
        if (self._args.max_grad_norm or 0) > 0:
            raise refusal(
                f"the Trainer's max_grad_norm={self._args.max_grad_norm}",
                "it would find no gradients; set it to 0, and clip with max_param_grad_norm",
            )
        if self._args.fp16:
            raise refusal("fp16=True", "its overflows are not known in time; use bf16=True")
        if getattr(self._args, "deepspeed_plugin", None) is not None:
            raise refusal("DeepSpeed", "it takes the gradients itself; use FSDP2")

    def _hook(self, optimizer: Any) -> None:
        if optimizer._record.backward is None:
            optimizer._set_backward(BackwardHandle(optimizer, None, self._limit))


def _unhook(optimizer: Any, *_: Any) -> None:
    optimizer._record.backward.remove()
