"""Keeps the state right while code such as gsplat's strategies moves it to a new parameter."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from .._rules import AVERAGE, RULES
from .._types import Entry
from .checks import is_packed

_LIKE_WEIGHTS = {s.key for rule in RULES.values() for s in rule.states if s.start is None}


class GuardedState(defaultdict[Tensor, Entry]):
    """Such code deletes an entry, edits each tensor as if it were a float32 moment, and puts the
    entry back under the new parameter. It calls no method of the optimizer."""

    # The id of the entry that was deleted last, and the dtypes that its tensors had.
    _deleted: tuple[int, dict[str, torch.dtype]] = 0, {}

    def __delitem__(self, param: Tensor) -> None:
        entry = self.get(param)
        if isinstance(entry, dict):
            # 8-bit blocks cross rows, and zeros are wrong for a state that starts as the weight.
            found = ["state_dtype=torch.int8"] * is_packed(entry)
            for key in (*found, *_LIKE_WEIGHTS.intersection(entry)):
                raise ValueError(
                    f"the state of {'ema_decay' if key == AVERAGE else key} cannot be moved by "
                    "hand; use the optimizer's replace_parameter, or to drop it, state.pop"
                )
            self._deleted = id(entry), {k: v.dtype for k, v in entry.items() if torch.is_tensor(v)}
        super().__delitem__(param)

    def __setitem__(self, param: Tensor, entry: Entry) -> None:
        (deleted, dtypes), self._deleted = self._deleted, (0, {})
        if deleted == id(entry) and dtypes.keys() <= entry.keys():
            # Appending float32 zeros has widened them, so this rounds nothing.
            entry.update({key: entry[key].to(dtype) for key, dtype in dtypes.items()})
        super().__setitem__(param, entry)

    def __reduce__(self) -> tuple[Any, ...]:
        """As torch's plain dict, which any build opens. The optimizer wraps it again."""
        return defaultdict, (dict,), None, None, iter(self.items())
