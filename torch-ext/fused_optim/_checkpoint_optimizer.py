"""Saving and loading, for every optimizer class."""

from __future__ import annotations

from collections import defaultdict
from itertools import chain, repeat
from typing import Any

import torch

from ._optimizer import FusedOptimizer
from ._options import check_group
from ._state import loading, loans, pinned, saved_entries, saved_groups, saving, storage
from ._state.layout import Layout, explaining_shortage
from ._state.saved_entries import LostInTemplate, Reading, Source
from ._types import Group


class CheckpointOptimizer(FusedOptimizer):
    def _attach(self) -> None:
        super()._attach()
        self.register_state_dict_post_hook(type(self)._to_checkpoint, prepend=True)  # type: ignore[arg-type]

    def _required_keys(self) -> list[str]:
        """A checkpoint whose groups lack one of these is from another optimizer."""
        return list({option.key: True for option in self._rule.options if option.type == "number"})

    def _adopt_group(self, group: Group) -> None:
        """Edits a group that is being loaded."""

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, as tensors and plain values that any tool can store."""
        self._refuse_while_averaged()
        self._prepare_to_write()  # a distributed checkpoint loads into what this returns
        # A checkpoint's groups must describe its tensors, so changed options take effect now.
        self._fitter.in_place(self.param_groups, self.state, self._name_tensor)
        loans.mark_as_live(storage.tensors_in(self.state.values()))
        checkpoint = super().state_dict()
        if self._record.template:
            self._record.template.hand_out(checkpoint["state"])
        return checkpoint

    def _to_checkpoint(self, packed: dict[str, Any]) -> dict[str, Any]:
        saved = saving.save(packed, self._rule, self.param_groups, self._optional_keys)
        # A graph's replay would not end the loans.
        lender = None if self._record.graphs else self._record.loans
        state = saving.as_snapshot(saved["state"], packed["state"], self._rule, lender)
        return {**saved, "state": state}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a checkpoint. Unlike torch's, it keeps each dtype, and checks before it changes.

        Args:
            state_dict: from `state_dict()` of this class, or of its counterpart in torch or timm.
        """
        record = self._record
        if record.refusal != _HALF_LOADED:
            self._refuse_while_blocked()
        pinned.wait_for_steps()
        pre_hooks, post_hooks = self._load_hooks()
        state_dict = state_dict.copy()
        for hook in pre_hooks:
            state_dict = hook(self, state_dict) or state_dict
        groups, readings, unowned = self._read_checkpoint(state_dict)
        loading.refuse_what_graphs_miss(readings, self.state, record.graphs)

        given = storage.tensors_in(state_dict["state"].values())
        record.loans.end(but=given)
        own = storage.addresses(self.state.values())
        # The old state goes as the new one comes, so running out of memory leaves neither.
        record.refusal = _HALF_LOADED if self.state else record.refusal
        with explaining_shortage(self._rule, groups):
            state = loading.make_state(readings, self.state, record.graphs)
        ours = ({k: e[k] for k in self._rule.state_keys if k in e} for e in state.values())
        taken = storage.addresses(ours) - own
        record.loans.add(tensor for tensor in given if storage.address_of(tensor) in taken)
        saved_groups.reuse_lr_tensors(groups, self.param_groups)
        self.__setstate__(
            {"state": defaultdict(dict, {**state, **unowned}), "param_groups": groups}
        )
        record.refusal = record.template = None
        if record.backward:
            record.backward.abandon_round()
        for hook in post_hooks:
            hook(self)

    def _read_checkpoint(
        self, state_dict: dict[str, Any]
    ) -> tuple[list[Group], list[Reading], dict[Any, Any]]:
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
        saved_groups.refuse_another_order(state_dict["param_groups"], self.param_groups)
        whole = saved_entries.by_position(
            state_dict["state"], state_dict["param_groups"], self._rule
        )
        template = self._record.template
        is_in_place = not storage.addresses(whole.values()).isdisjoint(
            storage.addresses(self.state.values())
        )
        is_template = is_in_place or bool(template and template.is_behind(whole))
        state = dict(template.loaded_part(whole) if template else whole)
        # A program may have appended a group by hand.
        all_given = chain(self._record.given, repeat({}))
        groups, readings = list[Group](), list[Reading]()
        for raw, current, given in zip(state_dict["param_groups"], self.param_groups, all_given):
            subject = f"group {len(groups)}"
            try:
                saved = saved_groups.read(raw, current, self._rule, self._required_keys())
                group = saved_groups.merge(saved.options, current, given, self.defaults)
                self._adopt_group(group)
                check_group(self._rule, group, is_new=False)
                self._check_members(group, len(groups))
                source = Source(saved, Layout(self._rule, group), given, is_template)
                for key, param in zip(raw["params"], group["params"]):
                    subject = self._name_tensor("", len(readings))
                    entry, live = state.pop(key, None) or {}, self.state.get(param, {})
                    entry = self._adopt_entry(entry, saved.options) if entry else entry
                    readings.append(saved_entries.read_entry(entry, param, source, live))
                subject, entries = f"group {len(groups)}", map(whole.get, raw["params"])
                saved_entries.refuse_missing(saved, entries, group["params"], self._rule)
                groups.append(group)
            except (TypeError, ValueError) as error:
                if isinstance(error, LostInTemplate) and is_template:
                    self._record.refusal = _HALF_LOADED
                raise ValueError(f"checkpoint, {subject}: {error}") from None
        return groups, readings, state


_HALF_LOADED = (
    "a checkpoint that failed to load had already been written into this optimizer's state; "
    "build a new optimizer, or load another checkpoint"
)
