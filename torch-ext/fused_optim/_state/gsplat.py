"""Keeps the state right while gsplat's strategies edit it by hand."""

from __future__ import annotations

import sys
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from .._rules import AVERAGE
from .._types import Entry
from .conversion import is_packed


class _StateUnderGsplat(defaultdict[Tensor, Entry]):
    """gsplat's strategies delete an entry, edit each tensor as if it were a float32 moment, and put
    the entry back under the new parameter. They call no method of the optimizer."""

    # The entry that gsplat holds now, and the dtypes that its tensors had.
    _lent: tuple[Entry, dict[str, torch.dtype]] | None = None

    def __delitem__(self, param: Tensor) -> None:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("gsplat."):
            entry = self[param]
            _refuse_what_gsplat_breaks(entry)
            self._lent = entry, {k: v.dtype for k, v in entry.items() if isinstance(v, Tensor)}
        super().__delitem__(param)

    def __setitem__(self, param: Tensor, entry: Entry) -> None:
        if self._lent and self._lent[0] is entry:
            # Appending float32 zeros has widened them, so this rounds nothing.
            entry.update({key: entry[key].to(dtype) for key, dtype in self._lent[1].items()})
            self._lent = None
        super().__setitem__(param, entry)

    def __reduce__(self) -> tuple[Any, ...]:
        """As torch's plain dict, which any build opens. The optimizer wraps it again."""
        return defaultdict, (dict,), None, None, iter(self.items())


def _refuse_what_gsplat_breaks(entry: Entry) -> None:
    """8-bit blocks cross rows, and an average of zeros is not that of a new row."""
    if is_packed(entry) or AVERAGE in entry:
        option = "state_dtype=torch.int8" if is_packed(entry) else "ema_decay"
        raise ValueError(
            f"gsplat's strategies cannot carry the state of {option}; "
            "leave that option out, or densify with the optimizer's replace_parameter"
        )


def ready_for_gsplat(state: defaultdict[Tensor, Entry]) -> defaultdict[Tensor, Entry]:
    """An optimizer's state. Programs without gsplat keep torch's plain dict."""
    return _StateUnderGsplat(dict, state) if "gsplat" in sys.modules else state
