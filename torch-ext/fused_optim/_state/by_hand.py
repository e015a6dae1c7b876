"""Keeps the state right while code such as gsplat's strategies moves it to a new parameter."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from .._rules import AVERAGE, BLOCK_LAYOUT, RULES
from .._types import Entry
from . import pinned

_LIKE_WEIGHTS = {s.key for rule in RULES.values() for s in rule.states if s.start is None}


class GuardedState(defaultdict[Tensor, Entry]):
    """Such code deletes an entry, edits each tensor as if it were a float32 moment, and puts the
    entry back under the new parameter. It calls no method of the optimizer."""

    # The id of the entry that was deleted last, the dtypes that its tensors had, and the GPU of
    # each that was offloaded.
    _deleted: tuple[int, dict[str, torch.dtype], dict[str, int]] = 0, {}, {}

    def __delitem__(self, param: Tensor) -> None:
        entry = self.get(param)
        if isinstance(entry, dict):
            # These blocks cross rows, and zeros are wrong for a state that starts as the weight.
            found = ["state_dtype=torch.int8"] * (BLOCK_LAYOUT in entry)
            for key in (*found, *_LIKE_WEIGHTS.intersection(entry)):
                raise ValueError(
                    f"the state of {'ema_decay' if key == AVERAGE else key} cannot be moved by "
                    "hand; use the optimizer's replace_parameter, or to drop it, state.pop"
                )
            plain = {key: value for key, value in entry.items() if type(value) is Tensor}
            gpus = {key: pinned.gpu_with(own) for key, own in plain.items() if pinned.is_ours(own)}
            # That code works on the parameter's device.
            entry.update({key: pinned.seen_from_gpu(entry[key]) for key in gpus})
            dtypes = {key: value.dtype for key, value in entry.items() if torch.is_tensor(value)}
            self._deleted = id(entry), dtypes, gpus
        super().__delitem__(param)

    def __setitem__(self, param: Tensor, entry: Entry) -> None:
        (deleted, dtypes, gpus), self._deleted = self._deleted, (0, {}, {})
        if deleted == id(entry) and dtypes.keys() <= entry.keys():
            # Appending float32 zeros has widened them, so this rounds nothing.
            entry.update({key: entry[key].to(dtype) for key, dtype in dtypes.items()})
            for key in (own for own in gpus if entry[own].numel() > 0):
                entry[key] = pinned.copy_of(entry[key].contiguous(), gpus[key])
        super().__setitem__(param, entry)

    def __reduce__(self) -> tuple[Any, ...]:
        """As torch's plain dict, which any build opens. The optimizer wraps it again."""
        return defaultdict, (dict,), None, None, iter(self.items())
