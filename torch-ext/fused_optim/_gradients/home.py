"""The pinned host memory of one parameter's gradient."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.hooks import unserializable_hook

from .._state import pinned
from .._torch_internals import autograd_identity, revive_hooks

# By the id of the parameter, which all optimizers that have it share. They keep their homes alive.
HOMES: weakref.WeakValueDictionary[int, Home] = weakref.WeakValueDictionary()


def refusal(what: str, why: str) -> RuntimeError:
    return RuntimeError(f"offload_gradients is not built for {what}: {why}")


def is_on_gpu(param: Tensor) -> bool:
    return pinned.gpu_of(param) is not None


class Home:
    def __init__(self, param: Tensor, on_gradient: Callable[[Tensor], None]) -> None:
        self.param = param
        self.successor: weakref.ref[Home] | None = None  # in the last backward
        self.memory: Tensor | None = None
        self._lent: StorageWeakRef | None = None
        self._address = 0
        self._movable: StorageWeakRef | None = None
        self.had_gradient = False  # before the one that has just come
        self._identity = autograd_identity(param)
        # torch hooks no frozen parameter, but one may thaw at any time.
        was_trained, param.requires_grad = param.requires_grad, True
        before = param.register_hook(unserializable_hook(partial(_before_gradient, id(param))))
        after = param.register_post_accumulate_grad_hook(on_gradient)
        param.requires_grad = was_trained
        for hook in (before, after):
            weakref.finalize(self, hook.remove)

    def follow_swap(self) -> None:
        """`Module.to` may have swapped the parameter's insides, which its hooks do not survive."""
        if self._identity != (identity := autograd_identity(self.param)):
            revive_hooks(self.param)
            self._identity = identity

    def holds(self, grad: Tensor | None) -> bool:
        if grad is None or grad.layout != torch.strided or self.memory is None:
            return False
        return grad.data_ptr() == self._address and _form(grad) == _form(self.memory)

    def claim(self, grad: Tensor | None) -> None:
        """It may move. A tensor that the program has put in `.grad` must stay there."""
        if type(grad) is Tensor and grad.layout == torch.strided:
            self._movable = StorageWeakRef(grad.untyped_storage())

    def may_move(self, grad: Tensor | None) -> bool:
        """A sparse gradient is small, and one with a graph of its own is still needed."""
        if type(grad) is not Tensor or grad.layout != torch.strided or self._movable is None:
            return False
        is_claimed = StorageWeakRef(grad.untyped_storage()) == self._movable
        return is_claimed and grad.numel() > 0 and not grad.requires_grad

    def room_for(self, grad: Tensor, gpu: int) -> Tensor:
        """A tensor of the GPU in `memory`. An old gradient that is still held is left alone."""
        form, old = torch.empty_like(grad, device="meta"), self.memory
        is_free = self._lent is None or self._lent.expired()
        if old is None or not is_free or _form(old) != _form(form):
            self.memory = old = None
            self.memory = _pin(form, gpu)
        assert self.memory is not None
        room = pinned.seen_from_gpu(self.memory)
        self._lent, self._address = StorageWeakRef(room.untyped_storage()), room.data_ptr()
        return room


def _before_gradient(param_id: int, _: Tensor) -> None:
    if home := HOMES.get(param_id):
        home.had_gradient = home.param.grad is not None


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


def _pin(form: Tensor, gpu: int) -> Tensor:
    if pinned.is_capturing():
        raise refusal("capturing a first backward", "take a step first, and keep no old gradient")
    try:
        return pinned.empty_like(form, gpu)
    except pinned.Shortage as error:
        params = (home.param for home in HOMES.values())
        needed = sum(p.nbytes for p in params if p.requires_grad and is_on_gpu(p))
        raise error.explained("offload_gradients", needed, "the gradients") from None
