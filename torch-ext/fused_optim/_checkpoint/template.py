"""Tells what torch.distributed.checkpoint has really loaded.

It makes a template by stepping a new optimizer once, with lr=0 and gradients of zero, and loads
into that. A full or a partial load keeps the template's tensor where the checkpoint has none.
"""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._rules import AVERAGE, RESIDUAL, STEP, Rule
from .._torch_internals import local, version_of
from .._types import Entry


class Template:
    def __init__(self, rule: Rule, norm: Tensor) -> None:
        # The norm tells a template from a warm-up. It is read only at a load, which may wait.
        self._rule, self._norm = rule, norm
        self._versions, self._keys = WeakIdKeyDictionary(), set[str]()

    def _tensors(self, *entries: Any) -> list[tuple[str, Tensor]]:
        keys = self._rule.state_keys
        items = (item for entry in entries if isinstance(entry, dict) for item in entry.items())
        return [(key, value) for key, value in items if key in keys and isinstance(value, Tensor)]

    def _is_unwritten(self, tensor: Tensor) -> bool:
        return tensor in self._versions and self._versions[tensor] == version_of(local(tensor))

    def hand_out(self, state: dict[Any, Entry]) -> None:
        for key, tensor in self._tensors(*state.values()):
            if not local(tensor).is_inference():
                self._keys.add(key)
                self._versions[tensor] = version_of(local(tensor))

    def is_behind(self, state: dict[Any, Any]) -> bool:
        """Whether the state has tensors that this handed out."""
        return any(tensor in self._versions for _, tensor in self._tensors(*state.values()))

    def loaded_part(self, state: dict[Any, Any]) -> dict[Any, Any]:
        tensors = self._tensors(*state.values())
        if not self.is_behind(state) or self._norm != 0:
            return state
        filled = {
            number: entry
            for number, entry in state.items()
            if not (own := self._tensors(entry)) or not all(self._is_unwritten(t) for _, t in own)
        }
        # torch's SGD without a momentum has no state to load.
        has_moments = any(k not in (STEP, RESIDUAL, AVERAGE) for k, _ in tensors)
        if has_moments and not self._tensors(*filled.values()):
            raise ValueError(
                "checkpoint: none of the optimizer's state was loaded; is it under another key?"
            )
        # An empty shard is never written, so it follows the other tensors of its key.
        tensors = self._tensors(*filled.values())
        unfilled = {key for key, t in tensors if local(t).numel() and self._is_unwritten(t)}
        # torch's SGD has no counter, and a residual of zero is right for weights without one.
        unfilled -= {STEP, RESIDUAL}
        extra = self._for_first_rank_alone({key for key, _ in tensors})

        def pruned(entry: Entry) -> Entry:
            own = self._tensors(entry)
            gone = extra | {key for key, t in own if key in unfilled and self._is_unwritten(t)}
            return {key: value for key, value in entry.items() if key not in gone}

        return {
            n: pruned(entry) if isinstance(entry, dict) else entry for n, entry in filled.items()
        }

    def _for_first_rank_alone(self, keys: set[str]) -> set[str]:
        """A broadcast gives the others nothing that the template lacks, and all must agree."""
        extra = keys - self._keys if dist.is_initialized() and dist.get_world_size() > 1 else set()
        if AVERAGE in extra:
            raise ValueError(
                "checkpoint: it has averages; load it into an optimizer built with ema_decay"
            )
        return extra
