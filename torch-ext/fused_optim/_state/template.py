"""Finds the tensors that torch.distributed.checkpoint has left unfilled.

It makes a template by stepping a new optimizer once with lr=0, and loads into that. A full or a
partial load keeps the template's tensor where the checkpoint has none, and says nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._rules import AVERAGE, RESIDUAL, STEP, Rule
from .._torch_internals import local, version_of
from .._types import Entry, Group
from .saved_groups import BUILT_WITH


def is_made_by(first_step_groups: Sequence[Group]) -> bool:
    rates = [group["lr"] for group in first_step_groups]
    return all(getattr(lr, "is_cpu", True) and lr == 0 for lr in rates)


class Template:
    def __init__(self, rule: Rule) -> None:
        self._rule, self._versions = rule, WeakIdKeyDictionary()
        self._keys: set[str] = set()

    def _tensors(self, entries: Iterable[Any]) -> list[tuple[str, Tensor]]:
        keys = self._rule.state_keys
        items = (item for entry in entries if isinstance(entry, dict) for item in entry.items())
        return [(key, value) for key, value in items if key in keys and isinstance(value, Tensor)]

    def _is_unwritten(self, tensor: Any) -> bool:
        is_known = isinstance(tensor, Tensor) and tensor in self._versions
        return is_known and self._versions[tensor] == version_of(local(tensor))

    def hand_out(self, state: dict[Any, Entry]) -> None:
        for key, tensor in self._tensors(state.values()):
            self._keys.add(key)
            if not local(tensor).is_inference():
                self._versions[tensor] = version_of(local(tensor))

    def as_filled(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """What was really loaded. A broadcast gives keys that the template lacks to rank 0 alone,
        so those must not decide anything."""
        if not self._keys:
            return checkpoint
        if AVERAGE in {key for key, _ in self._tensors(checkpoint["state"].values())} - self._keys:
            raise ValueError(
                "checkpoint: it has averages; load it into an optimizer built with ema_decay"
            )
        groups = [
            {key: value for key, value in group.items() if key != BUILT_WITH}
            for group in checkpoint["param_groups"]
        ]
        return {"state": self._without_unfilled(checkpoint["state"]), "param_groups": groups}

    def _without_unfilled(self, state: dict[Any, Entry]) -> dict[Any, Entry]:
        # An empty shard is never written, so it follows the other tensors of its key.
        tensors = [
            (key, value) for key, value in self._tensors(state.values()) if local(value).numel()
        ]
        unfilled = [key for key, tensor in tensors if self._is_unwritten(tensor)]
        if len(unfilled) == len(tensors):  # nothing was loaded into it
            return state
        # torch's SGD has no counter, and a residual may be one from `set_master_weight`.
        dropped = set(unfilled) - {STEP, RESIDUAL}
        return {
            number: {k: v for k, v in entry.items() if not (k in dropped and self._is_unwritten(v))}
            if isinstance(entry, dict)
            else entry
            for number, entry in state.items()
        }
