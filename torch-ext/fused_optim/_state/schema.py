"""Which rows of a rule's table of states a group's options ask for, and their forms."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import _dtensor, _native
from .._options import state_dtype_of
from .._rules import RESIDUAL, STEP, Rule, State
from .._torch_internals import is_fake, local, outside_modes
from .._types import Entry, Group
from . import blocks, master, pinned

_STATE_DTYPES = (None, torch.float32, torch.bfloat16, torch.int8)  # in the library's order
_CHANNELS_LAST = [0, 2, 3, 1]


def is_16_bit(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16, torch.complex32)


def widened(param: Tensor) -> torch.dtype:
    return torch.complex64 if param.is_complex() else torch.float32


def new_counter(param: Tensor, step: float) -> Tensor:
    return torch.full((), step, dtype=torch.float32, device=local(param).device)


@functools.cache
def _dtypes(rule: Rule, dtype: torch.dtype, *precision: Any) -> dict[State, torch.dtype]:
    with outside_modes():
        names = _native.state_dtypes(
            rule.name, torch.empty(0, dtype=dtype, device="cpu"), *precision
        )
    return {state: getattr(torch, name, dtype) for state, name in zip(rule.states, names)}


def _sampled(weight: Tensor, param: Tensor, every: int) -> Tensor:
    """With infinity in place of all but every so many elements of the whole parameter."""
    is_left_out = torch.ones(param.shape, dtype=torch.bool, device=weight.device)
    is_left_out.view(-1)[::every] = False
    infinity = complex(math.inf, math.inf) if weight.is_complex() else math.inf
    return weight.masked_fill_(local(_dtensor.own_part(is_left_out, param)), infinity)


class Schema:
    def __init__(self, rule: Rule, group: Mapping[str, Any]) -> None:
        self._group = group
        self.rule = rule = rule.of(group)
        self.used = [state for state in rule.states if state.is_used_by(group)]
        self.moments = [state for state in self.used if state.is_moment]
        self.state_dtype = state_dtype_of(group)
        self.is_packed = self.state_dtype == torch.int8
        self.is_stochastic = group.get("rounding") != "nearest"
        self.master_weights = bool(group.get("master_weights"))
        self.averages = group.get("ema_decay") is not None
        self.offloads = bool(group.get("offload"))
        # Where an element's place must tell its row and column.
        self._is_row_major = torch.is_tensor(group.get("lr_scale")) or (
            rule.by_rows and self.is_packed
        )
        self.takes_any_order = not (self._is_row_major or rule.factored_moments)

    def takes_order(self, order: Sequence[int], param: Tensor) -> bool:
        """Whether the kernel can go through the dimensions so, the outermost first."""
        if self.takes_any_order or list(order) == sorted(order):
            return True
        return list(order) == _CHANNELS_LAST and not (self._is_row_major or param.is_complex())

    def _follows_memory_of(self, param: Tensor) -> bool:
        return self.takes_any_order or self.takes_order(blocks.order_in_memory(local(param)), param)

    def has_residual(self, param: Tensor) -> bool:
        return self.master_weights and param.dtype == torch.bfloat16

    def states_for(self, param: Tensor, entry: Entry) -> list[State]:
        """Those in use, and those of the entry whose option is off for now."""
        used_keys = {state.key for state in self.used}

        def is_wanted(state: State) -> bool:
            is_there = entry.get(state.key) is not None or state.codes in entry
            if state.key == RESIDUAL:
                # A model may be in float32 for a moment, and its residuals are good afterwards.
                return self.has_residual(param) or (self.master_weights and is_there)
            return state in self.used or (is_there and state.key not in used_keys)

        return [own for own in self.rule.states if own.is_kept_for(param) and is_wanted(own)]

    def dtype(self, state: State, param: Tensor, found: torch.dtype | None = None) -> torch.dtype:
        """Unless a dtype is asked for, a float32 moment `found` beside 16-bit weights stays."""
        asked = _STATE_DTYPES.index(self.state_dtype)
        dtypes = _dtypes(self.rule, param.dtype, self.is_stochastic, self.master_weights, asked)
        stays = state.is_moment and not asked and is_16_bit(param.dtype) and found == widened(param)
        return widened(param) if stays else dtypes[state]

    def refuse_what_is_not_built(self, param: Tensor) -> None:
        if not (param.is_floating_point() or param.is_complex()):
            raise ValueError(f"expected floating-point weights, got {param.dtype}")
        self.dtype(self.rule.states[0], param)

    def form(self, state: State, param: Tensor, found: torch.dtype | None = None) -> Tensor:
        """A meta tensor like this rank's part of the state."""
        shard, dtype = local(param), self.dtype(state, param, found)
        if state.extent == "element":
            follows = self._follows_memory_of(param)
            order = torch.preserve_format if follows else torch.contiguous_format
            dtype = torch.int16 if state.key == RESIDUAL else dtype
            form = torch.empty_like(shard, dtype=dtype, device="meta", memory_format=order)
            return master.as_bytes(form) if state.key == RESIDUAL else form
        shape = state.shape_for(shard if state.is_sharded else param, self._group)
        return torch.empty(shape, dtype=dtype, device="meta")

    @property
    def offloaded_keys(self) -> set[str]:
        """A moment that has one value for each row stays beside its parameter."""
        staying = {state.key for state in self.used if state.extent == "row"}
        return set(self.rule.offloaded_keys) - staying if self.offloads else set()

    def is_offloaded(self, param: Tensor) -> bool:
        return self.offloads and pinned.gpu_of(param) is not None

    def device_for(self, param: Tensor, extent: str = "element") -> torch.device:
        is_moved = extent == "element" and self.is_offloaded(param)
        return torch.device("cpu") if is_moved else local(param).device

    def start_of(self, state: State) -> float:
        return state.start_in(self._group)

    def new_blocks(self, param: Tensor, moments: Sequence[State]) -> Entry:
        is_row_major = not self._follows_memory_of(param)
        return blocks.create(self.rule, param, moments, self.device_for(param), is_row_major)

    def first_value(self, state: State, param: Tensor, entry: Entry) -> Tensor:
        """Of this rank's part. It is not pinned yet."""
        form, device = self.form(state, param), self.device_for(param, state.extent)
        if state.start is None:
            weight = local(master.exact_weight(param, entry.get(RESIDUAL), device, form.dtype))
            weight = weight if self._follows_memory_of(param) else weight.contiguous()
            every = int(self._group.get(state.start_key, 1)) if state.start_key else 1
            return weight if every == 1 else _sampled(weight, param, every)
        # Rows that begin to count have been there for all earlier steps.
        start = float(entry.get(STEP, 0)) if state.kind == "count" else self.start_of(state)
        return torch.full_like(form, start, device=device)

    def create(self, param: Tensor) -> Entry:
        entry, states = {STEP: new_counter(param, 0)}, self.states_for(param, {})
        self.refuse_what_is_not_built(param)
        if self.is_packed:
            entry.update(self.new_blocks(param, self.moments))
            starts = [self.start_of(state) for state in self.moments]
            if any(starts) and not (param.is_meta or is_fake(param)):
                shape = local(param).shape
                values = [torch.full((), own, device="cpu").expand(shape) for own in starts]
                blocks.pack(self.rule, param, dict(zip(self.moments, values)), entry)
        for state in (own for own in states if not (self.is_packed and own.is_moment)):
            entry[state.key] = placed(state, param, self.first_value(state, param, {}))
        return self.settled(entry, param)

    def misplaced(self, entry: Entry, param: Tensor) -> list[str]:
        """The keys of the tensors that are in pinned memory and should not be, or the reverse."""
        # The states of a model that was moved to the CPU may stay where they are.
        if pinned.gpu_of(param) is None or is_fake(param):
            return []
        moved = self.offloaded_keys
        return [
            key
            for key in self.rule.offloaded_keys
            if isinstance(value := entry.get(key), Tensor)
            and value.layout == torch.strided
            and local(value).numel() > 0
            and pinned.is_ours(value) != (key in moved)
        ]

    def settled(self, entry: Entry, param: Tensor) -> Entry:
        """An entry that was made on `device_for(param)`, in pinned memory if it is offloaded."""
        gpu = pinned.gpu_of(param)
        if not self.offloads or gpu is None:
            return entry
        return {**entry, **{k: pinned.copy_of(entry[k], gpu) for k in self.misplaced(entry, param)}}


def placed(state: State, param: Tensor, shard: Tensor) -> Tensor:
    """This rank's part of a state, as a DTensor if its parameter is one and sharding cuts it."""
    if not state.is_sharded:
        return shard
    is_alike = state.extent == "element" and state.key != RESIDUAL
    return _dtensor.like(param, shard, None if is_alike else state.shape_for(param, {}))


def pinned_bytes(rule: Rule, groups: Sequence[Group]) -> int:
    """What the offloaded states of all trainable parameters take."""
    total = 0
    for group in groups:
        schema = Schema(rule, group)
        for param in group["params"]:
            if (param.requires_grad or param.grad is not None) and schema.is_offloaded(param):
                entry = schema.create(torch.empty_like(local(param), device="meta"))
                total += sum(entry[key].nbytes for key in schema.offloaded_keys & entry.keys())
    return total


@contextmanager
def explaining_shortage(rule: Rule, groups: Sequence[Group]) -> Iterator[None]:
    try:
        yield
    except pinned.Shortage as error:
        raise error.explained("offload", pinned_bytes(rule, groups), "the state") from None
