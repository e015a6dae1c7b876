"""Steps parameters during backward, in buckets, and frees their gradients."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .._optimizer import FusedOptimizer
from .._state.fitting import parameter_name
from .._step.live import rehearse
from .._step.signals import signals_held_back
from .._torch_internals import (
    at_end_of_backward,
    autograd_identity,
    backward_id,
    is_in_compiled_autograd,
    local,
    revive_hooks,
    spec_of,
)
from .held import HeldBucket
from .refusals import (
    check_limit,
    check_model,
    options_of,
    refusal,
    refuse_float16_autocast,
    refuse_late_options,
    refuse_replicas,
    refuse_sums_over_all,
    scaler_refusal,
)

# A launch for each tensor would take several times as long, and more would only hold gradients.
BUCKET_ELEMENTS = 1 << 26

# By the id of each hooked parameter. torch cannot swap a tensor that has a weak reference.
_HANDLES: weakref.WeakValueDictionary[int, BackwardHandle] = weakref.WeakValueDictionary()


@dataclass
class _Round:
    """From the first gradient of a backward until `step()`."""

    positions: dict[int, int]  # of each parameter, by its id
    options: list[dict[str, Any]]
    unproven: list[Tensor]  # their state was made in advance, and they may get no gradient
    offloads: bool
    taken: set[int] = field(default_factory=set)
    bucket: list[Tensor] = field(default_factory=list)
    elements: int = 0
    held: HeldBucket | None = None  # the bucket before, if a group offloads
    stream: torch.cuda.Stream | None = None  # that the buckets' gradients were made on
    backwards: set[int] = field(default_factory=set)  # whose end is awaited


class BackwardHandle:
    """What `step_in_backward` returns."""

    def __init__(
        self, optimizer: FusedOptimizer, model: nn.Module | None, limit: float | None
    ) -> None:
        check_limit(limit)
        params = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        refuse_sums_over_all(optimizer._rule, optimizer.param_groups)
        check_model(model, params)
        if any(id(param) in _HANDLES for param in params):
            raise refusal("a parameter that already has it", "remove() the first handle")
        # Hooks that kept their optimizer alive would go on stepping beside its successor.
        self._optimizer, self._limit = weakref.ref(optimizer), limit
        self._round: _Round | None = None
        self._is_accumulating, self._is_first = False, True
        # Each device has a thread of its own in backward.
        self._lock = threading.RLock()

        self._hooks = [p.register_post_accumulate_grad_hook(self._on_gradient) for p in params]
        self._hooked = {param: autograd_identity(param) for param in params}
        for module in () if model is None else model.modules():
            if own := [p for p in module.parameters(recurse=False) if p in self._hooked]:
                hook = _OnForward(weakref.ref(self), own)
                self._hooks.append(module.register_forward_pre_hook(hook))
        _HANDLES.update({id(param): self for param in params})
        self._unhook = weakref.finalize(optimizer, self._remove_hooks)

    def remove(self) -> None:
        """Goes back to stepping in `step()` alone. A step that backward has begun is finished."""
        optimizer = self._optimizer()
        if self._hooks and optimizer is not None:
            if self._round:
                self.finish(optimizer)
            optimizer._set_backward(None)
        self._unhook()

    @contextmanager
    def accumulate(self) -> Iterator[None]:
        """Inside, gradients only add up. The next backward outside, or `step()`, steps them."""
        outer, self._is_accumulating = self._is_accumulating, True
        try:
            yield
        finally:
            self._is_accumulating = outer

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        while self._hooked:
            del _HANDLES[id(self._hooked.popitem()[0])]

    def _follow_swaps(self, params: Iterable[Tensor]) -> None:
        """`Module.to` may have swapped a parameter's insides, which its hooks do not survive."""
        for param in params:
            if self._hooked[param] != (identity := autograd_identity(param)):
                revive_hooks(param)
                self._hooked[param] = identity

    def _begin(self, optimizer: FusedOptimizer) -> _Round:
        """Validates all that can be, before the first weight is written."""
        groups = optimizer.param_groups
        params = list(chain.from_iterable(group["params"] for group in groups))
        refuse_sums_over_all(optimizer._rule, groups)
        refuse_replicas(params)  # the ranks may have joined since
        unproven = rehearse(optimizer._request(None, None), optimizer._fitter, self._is_first)
        self._is_first = False
        positions = {id(param): position for position, param in enumerate(params)}
        offloads = any(group.get("offload") for group in groups)
        return _Round(positions, options_of(groups, optimizer._rule.group_keys), unproven, offloads)

    def _refuse_if_taken(self, param_id: int, what: str) -> None:
        now, optimizer = self._round, self._optimizer()
        if now and optimizer and now.positions.get(param_id) in now.taken:
            name = parameter_name(optimizer.param_groups, now.positions[param_id])
            raise RuntimeError(
                f"step_in_backward: {name} {what} after it was stepped. Call step() after each "
                "backward that is meant to step it. A backward that only adds to the gradients "
                "belongs inside `with handle.accumulate():`. Parameters that checkpointed "
                "segments share need use_reentrant=False"
            )

    def _on_gradient(self, param: Tensor) -> None:
        if is_in_compiled_autograd():
            raise refusal("compiled autograd", "it reorders hooks; compile the model alone")
        optimizer = self._optimizer()
        with self._lock:
            self._refuse_if_taken(id(param), "got another gradient")
            if optimizer is None or self._is_accumulating or param.grad is None:
                return
            now = self._round = self._round or self._begin(optimizer)
            if id(param) not in now.positions:  # it has been replaced
                return
            shard = local(param)
            # Some versions of FSDP2 call this while the gradient is still on its way to the CPU.
            if shard.is_cpu and (spec := spec_of(param)) and spec.mesh.device_type == "cuda":
                torch.cuda.current_stream().synchronize()
            stream = torch.cuda.current_stream(shard.device) if shard.is_cuda else None
            if stream not in [now.stream]:  # a stream's != says False beside None
                self._drain(now)
            # A full bucket waits for the next gradient, so that all its last one's hooks have run.
            if now.elements >= BUCKET_ELEMENTS:
                step_or_hold = self._hold if now.offloads else self._flush
                step_or_hold(now)
            now.taken.add(now.positions[id(param)])
            now.bucket.append(param)
            now.elements, now.stream = now.elements + param.numel(), stream
            # A reentrant checkpoint runs a backward of its own.
            if (backward := backward_id()) >= 0 and backward not in now.backwards:
                now.backwards.add(backward)
                at_end_of_backward(lambda: self._drain(now))

    def _flush(self, now: _Round) -> None:
        # An interrupt between a step and the freeing of its gradients would have it taken twice.
        with signals_held_back():
            if now.held:
                now.bucket, now.held = now.held.release() + now.bucket, None
            # FSDP2 delivers gradients on a stream of its own, and only there are they ready.
            with torch.cuda.stream(now.stream) if now.stream else nullcontext():
                self._step_bucket(now, now.bucket)
            now.bucket, now.elements = [], 0

    def _hold(self, now: _Round) -> None:
        """Steps the bucket that was held, and holds this one."""
        with signals_held_back():
            if held := now.held:
                now.held = None
                with held.beside_backward():
                    self._step_bucket(now, held.release())
            now.held = HeldBucket(now.bucket, now.stream)
            now.bucket, now.elements = [], 0

    def _drain(self, now: _Round) -> None:
        """Steps all that was taken, and lets the current stream wait for it."""
        with self._lock:
            self._flush(now)
            if now.stream and (own := torch.cuda.current_stream(now.stream.device)) != now.stream:
                own.wait_stream(now.stream)

    def _step_bucket(self, now: _Round, params: list[Tensor]) -> None:
        if params and (optimizer := self._optimizer()):
            self._step(optimizer, params, [now.positions[id(param)] for param in params])

    def _step(self, optimizer: FusedOptimizer, params: list[Tensor], positions: list[int]) -> None:
        for param in params:
            if self._limit and param.grad is not None:
                nn.utils.clip_grad_norm_(param, self._limit)
        optimizer._step_eagerly(None, None, only=positions)
        for param in params:
            param.grad = None

    def abandon_round(self) -> None:
        """After a load, nothing of a failed backward counts, and its gradients are dropped."""
        if self._round and (optimizer := self._optimizer()):
            optimizer.zero_grad()
        self._round = None

    def finish(self, optimizer: FusedOptimizer) -> None:
        """Steps the rest: those whose gradient came only inside `accumulate`, or by hand."""
        if hasattr(optimizer, "found_inf"):
            raise scaler_refusal()
        groups, now = optimizer.param_groups, self._round
        refuse_sums_over_all(optimizer._rule, groups)
        if now:
            self._drain(now)
        params = list(chain.from_iterable(group["params"] for group in groups))
        taken = {id(p) for p in params if now and now.positions.get(id(p)) in now.taken}
        for param in params:
            if id(param) in taken and param.grad is not None:
                self._refuse_if_taken(id(param), "has a gradient")
        rest = {position: p for position, p in enumerate(params) if id(p) not in taken}
        unused = [p for p in (now.unproven if now else ()) if p.grad is None and id(p) not in taken]
        self._step(optimizer, list(rest.values()), list(rest))
        self._round = None
        self._follow_swaps(self._hooked)
        if now:
            optimizer._fitter.forget(unused)
            refuse_late_options(now.options, options_of(groups, optimizer._rule.group_keys))


@dataclass
class _OnForward:
    """Readies a module's parameters for backward, or refuses what would make its steps wrong."""

    handle: Any  # a weak reference
    params: list[nn.Parameter]

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        if torch.is_grad_enabled():
            refuse_float16_autocast()
        if torch.compiler.is_compiling() or not (handle := self.handle()):
            return
        handle._follow_swaps(self.params)
        # A checkpointed module must not be recomputed from weights that have been stepped.
        for param in self.params if backward_id() >= 0 else ():
            handle._refuse_if_taken(id(param), "was used in backward")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, or a pickled one, has a hook that does nothing."""
        return getattr, ({}, "get")  # returns the inputs, and unpickles without this package
