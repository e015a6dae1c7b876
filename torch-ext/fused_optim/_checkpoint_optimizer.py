"""Saving and loading, for every optimizer class."""

from __future__ import annotations

from collections import defaultdict
from typing import Any
from weakref import WeakSet

import torch

from ._optimizer import FusedOptimizer
from ._options import check_group
from ._state import loading, pinned, saved_groups, saving, storage
from ._state.layout import explaining_shortage
from ._types import Group

# A loaded state may use the checkpoint's memory, but not that of another optimizer.
_ALL_OPTIMIZERS: WeakSet[FusedOptimizer] = WeakSet()


class CheckpointOptimizer(FusedOptimizer):
    def _attach(self) -> None:
        super()._attach()
        self.register_state_dict_post_hook(type(self)._to_checkpoint, prepend=True)  # type: ignore[arg-type]
        _ALL_OPTIMIZERS.add(self)

    def _required_keys(self) -> list[str]:
        """A checkpoint whose groups lack one of these is from another optimizer."""
        return list({option.key: True for option in self._rule.options if option.type == "number"})

    def _adopt_group(self, group: Group) -> None:
        """Edits a group that is being loaded."""

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, as tensors and plain values that any tool can store."""
        pinned.wait_for_steps()
        # A checkpoint's groups must describe its tensors, so changed options take effect now.
        self._fitter.in_place(self.param_groups, self.state, self._name_tensor)
        checkpoint = super().state_dict()
        if self._record["template"]:
            self._record["template"].hand_out(checkpoint["state"])
        return checkpoint

    def _to_checkpoint(self, packed: dict[str, Any]) -> dict[str, Any]:
        return saving.save(packed, self._rule, self.param_groups, self._built_with())

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a checkpoint. Unlike torch's, it keeps each dtype, and checks before it changes.

        Args:
            state_dict: from `state_dict()` of this class, or of its counterpart in torch or timm.
        """
        if self._record["refusal"] != _HALF_LOADED:
            self._refuse_while_blocked()
        pinned.wait_for_steps()
        pre_hooks, post_hooks = self._load_hooks()
        state_dict = state_dict.copy()
        for hook in pre_hooks:
            state_dict = hook(self, state_dict) or state_dict
        groups, readings, unowned = self._read_checkpoint(state_dict)

        others = [other for other in _ALL_OPTIMIZERS if other is not self]
        own = storage.addresses(self.state.values())
        # The old state goes as the new one comes, so running out of memory leaves neither.
        self._record["refusal"] = _HALF_LOADED if self.state else self._record["refusal"]
        with explaining_shortage(self._rule, groups):
            state = loading.make_state(readings, self.state, others, self._record["was_captured"])
        taken = storage.addresses(state.values()) - own
        self._record["borrowed"] += loading.borrowed_tensors(
            state_dict["state"].values(), taken, self._rule
        )
        saved_groups.reuse_lr_tensors(groups, self.param_groups)
        self.__setstate__(
            {"state": defaultdict(dict, {**state, **unowned}), "param_groups": groups}
        )
        self._record.update(refusal=None, template=None, is_in_use=True)
        if self._record["backward"]:
            self._record["backward"].abandon_round()
        for hook in post_hooks:
            hook(self)

    def _read_checkpoint(
        self, state_dict: dict[str, Any]
    ) -> tuple[list[Group], list[loading.Reading], dict[Any, Any]]:
        """The new groups, each parameter's state, and the entries that belong to no parameter."""
        if not {"state", "param_groups"} <= set(state_dict):
            raise ValueError(
                f"checkpoint: expected the keys 'state' and 'param_groups', got {list(state_dict)}"
            )
        if len(state_dict["param_groups"]) != len(self.param_groups):
            raise ValueError(
                "loaded state dict has a different number of parameter groups: "
                f"expected {len(self.param_groups)}, got {len(state_dict['param_groups'])}"
            )
        groups, readings, state = [], list[loading.Reading](), dict(state_dict["state"])
        all_built_with = self._built_with()
        if template := self._record["template"]:
            state = template.loaded_part(state)
        for number, (raw, current) in enumerate(zip(state_dict["param_groups"], self.param_groups)):
            entry, live, built_with = None, None, all_built_with[number]
            # Until it is used, a program may still be setting the optimizer up through its groups.
            is_set_up = self._record["is_in_use"] and not template
            asked = built_with if is_set_up else saved_groups.sticky_options(current)
            try:
                saved = saved_groups.read(raw, current, built_with, self._required_keys())
                group = saved_groups.merge(saved, current, asked, self.defaults)
                self._adopt_group(group)
                check_group(self._rule, group, is_new=False)
                self._check_members(group, number)
                groups.append(group)
                for key, param in zip(raw["params"], group["params"]):
                    entry, live = state.pop(key, None) or {}, self.state.get(param, {})
                    adopted = self._adopt_entry(entry, saved) if entry else entry
                    all_three = saved, group, asked
                    readings.append(loading.read_entry(adopted, param, self._rule, all_three, live))
            except (TypeError, ValueError) as error:
                if isinstance(error, loading.LostInTemplate) and storage.shares_memory(entry, live):
                    self._record["refusal"] = _HALF_LOADED
                subject = (
                    f"group {number}" if entry is None else self._name_tensor("", len(readings))
                )
                raise ValueError(f"checkpoint, {subject}: {error}") from None
        return groups, readings, state


_HALF_LOADED = (
    "a checkpoint that failed to load had already been written into this optimizer's state; "
    "build a new optimizer, or load another checkpoint"
)
