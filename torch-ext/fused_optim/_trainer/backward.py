"""Steps in backward under transformers' Trainer, which owns the loop."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from .._backward.handle import BackwardHandle
from .._backward.refusals import check_limit, refusal, refuse_sums_over_all
from .._dense_optimizer import DenseOptimizer
from .._optimizer import FusedOptimizer
from .._torch_internals import is_managed_by_fsdp1, spec_of


class InBackward:
    """Gives an optimizer a handle for the last backward of each step, and for no other.

    Earlier ones then only accumulate, and nothing stays hooked when training ends.
    """

    def __init__(self, args: Any, limit: float | None) -> None:
        check_limit(limit)
        self._args, self._limit = args, limit

    def check(self, optimizer: FusedOptimizer) -> None:
        args = self._args
        if not isinstance(optimizer, DenseOptimizer):
            raise refusal(type(optimizer).__name__, "it steps rows by a mask")
        refuse_sums_over_all(optimizer._rule, optimizer.param_groups)
        if (args.max_grad_norm or 0) > 0:
            raise refusal(
                f"the Trainer's max_grad_norm={args.max_grad_norm}",
                "it would find no gradients; set it to 0, and clip with max_param_grad_norm",
            )
        # `accelerate launch` asks for it by a variable, which leaves `fp16` False.
        if args.fp16 or getattr(args, "mixed_precision", None) == "fp16":
            raise refusal("fp16", "its overflows are not known in time; use bf16=True")
        if getattr(args, "deepspeed_plugin", None) is not None:
            raise refusal("DeepSpeed", "it takes the gradients itself; use FSDP2")
        if args.auto_find_batch_size:
            why = "a backward that runs out of memory has already stepped some parameters"
            raise refusal("auto_find_batch_size", why)

    def attach(self, optimizer: FusedOptimizer) -> None:
        self.check(optimizer)
        reference = weakref.ref(optimizer)

        # The Trainer calls this before each batch, and has by then told accelerate if it is a last.
        def train() -> None:
            if own_train := getattr(type(reference()), "train", None):
                own_train(reference())
            if sys.modules["accelerate.state"].GradientState().sync_gradients:
                self._hook(reference())
            else:
                _unhook(reference())  # a run that failed may have left its handle

        vars(optimizer)["train"] = train
        # A trainer with a `training_step` of its own may not call that, and must clip all the same.
        optimizer.register_step_pre_hook(lambda own, *_: self._hook(own))
        optimizer.register_step_post_hook(_unhook)

    def _hook(self, optimizer: Any) -> None:
        if optimizer._record.backward is None:
            self._refuse_ddp(optimizer)
            handle = BackwardHandle(optimizer, None, self._limit)
            # Or every step would make states for the unused parameters, and drop them again.
            handle._is_first = not optimizer._record.has_stepped
            optimizer._set_backward(handle)

    def _refuse_ddp(self, optimizer: FusedOptimizer) -> None:
        """The handle sees no model, so on one rank it cannot tell. FSDP2 has sharded by now."""
        params = (param for group in optimizer.param_groups for param in group["params"])
        is_distributed = self._args.parallel_mode.value == "distributed"
        if is_distributed and not any(spec_of(p) or is_managed_by_fsdp1(p) for p in params):
            raise refusal("DDP", "it averages the gradients after they were stepped; use FSDP2")


def _unhook(optimizer: Any, *_: Any) -> None:
    if optimizer._record.backward is not None:
        optimizer._record.backward.remove()
