"""What all optimizer classes share: groups, state and the step."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from . import _dtensor
from ._options import check_group, needs_norm, plain, state_dtype_of
from ._rules import RULES, STEP, Rule
from ._state import loading, pinned, saved_groups
from ._state import rows as row_states
from ._state.conversion import Conversion, step_in
from ._state.fitting import Fitter, has_own_state
from ._state.gsplat import ready_for_gsplat
from ._state.layout import Layout, explaining_shortage
from ._state.template import Template
from ._step.functional import refuse_negative
from ._step.live import LiveRequest, parameter_name, step_gathered
from ._torch_internals import (
    COMPILER_MODULE,
    TorchOptimizer,
    add_param_group,
    is_managed_by_fsdp1,
    is_watched,
    local,
)
from ._types import Closure, Entry, Group, Masks, Number, Params

# An option that is newer than release 1 is in a group only where it is set. A distributed
# checkpoint does not load into an optimizer that has a key which it lacks.
_ONLY_WHERE_SET = {"ema_decay": None, "offload": False}

never_compiled = functools.cache(torch.compiler.disable)


def evaluate(closure: Closure | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


class FusedOptimizer(TorchOptimizer):
    """A subclass names its rule, and passes its constructor's `locals()` as `arguments`."""

    _rule_name: ClassVar[str]
    # Whether other libraries keep "step" in this optimizer's state. Without it, one is assumed.
    _others_count_steps: ClassVar[bool] = True

    def __init__(self, params: Params, arguments: Mapping[str, Any]) -> None:
        defaults = {
            key: tuple(value) if key.endswith("betas") else value
            for key, value in arguments.items()
            if key not in ("self", "params", "__class__")
            and not (key in _ONLY_WHERE_SET and value is _ONLY_WHERE_SET[key])
        }
        check_group(self._rule, defaults, is_new=True)
        self._start_record()
        super().__init__(
            params, {**defaults, saved_groups.VERSION_KEY: saved_groups.FORMAT_VERSION}
        )
        self.state = ready_for_gsplat(self.state)
        self._attach()

    def _attach(self) -> None:
        """What a copy of the optimizer needs again."""
        self._follow_grad_scaler()

    def _start_record(self) -> None:
        # torch.compile drops assignments to an optimizer's attributes, but not to a dict in one.
        self._record: dict[str, Any] = {
            "grad_norm": None,
            "built_with": [],  # for each group
            "refusal": None,  # why no step may be taken now
            "borrowed": [],  # the tensors of a checkpoint whose memory the state is using
            "has_stepped": False,
            "is_in_use": False,  # whether it has been stepped or loaded
            "template": None,  # while the state is one that a distributed checkpoint may fill
            "was_captured": False,
            "backward": None,  # the handle, while parameters are stepped in backward
        }

    def __getstate__(self) -> dict[str, Any]:
        pinned.wait_for_steps()
        return {**super().__getstate__(), "_built_with": self._record["built_with"]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.state = ready_for_gsplat(self.state)
        if "_record" not in vars(self):
            self._start_record()
            self._record["built_with"] = list(vars(self).pop("_built_with", ()))
            self._attach()

    @property
    def _rule(self) -> Rule:
        return RULES[self._rule_name]

    @property
    def _fitter(self) -> Fitter:
        return Fitter(self._rule, self._adopt_entry)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm before clipping, if that step measured or was given one."""
        return self._record["grad_norm"]

    @grad_norm.setter
    def grad_norm(self, value: Any) -> None:
        self._record["grad_norm"] = value

    def _check_members(self, group: Group, number: int) -> None:
        """Refuses a group that is being added or loaded, if its parameters do not suit it."""

    def _adopt_entry(self, entry: Entry, saved_group: Group) -> Entry:
        """A state that another library saved, under this class's keys."""
        if self._others_count_steps or self._rule.of(saved_group) is not self._rule:
            return entry
        # A partial load fills the moments and leaves the counter, which at 0 says they are new.
        moments = [entry.get(state.key) for state in self._rule.moments]
        is_used = any(isinstance(moment, Tensor) and local(moment).any() for moment in moments)
        if STEP in entry and not (is_used and step_in(entry) == 0):
            return entry
        present = {key: value for key, value in entry.items() if value is not None}
        return {**present, STEP: 1} if has_own_state(present, self._rule) else present

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group of parameters. Its options are checked first, and default to the class's.

        Args:
            param_group: a dict with "params" and any of the constructor's options.
        """
        if isinstance(param_group, dict):
            check_group(self._rule, {**self.defaults, **param_group}, is_new=True)
        add_param_group(self, param_group)
        group = self.param_groups.pop()
        self._check_members(group, len(self.param_groups))
        self.param_groups.append(group)
        group["state_dtype"] = state_dtype_of(group)
        self._record["built_with"].append(saved_groups.sticky_options(group))

    def replace_parameter(self, old: Tensor, new: Tensor, rows: Tensor | Sequence[int]) -> None:
        """Puts `new` in the place of `old`, with the state of chosen rows, in any precision.

        It densifies, prunes, reorders, or grows a vocabulary. With DTensors, all ranks call it.

        Args:
            old: a parameter of this optimizer.
            new: a parameter with rows of the same shape, or `old` itself after its data changed.
            rows: for each row of `new`, the row of `old` whose state it gets, or -1 for a new one.
        """
        self._refuse_while_blocked()
        places = {
            id(param): (group, index)
            for group in self.param_groups
            for index, param in enumerate(group["params"])
        }
        if id(old) not in places:
            raise ValueError("old: expected a parameter of this optimizer, got another tensor")
        if not isinstance(new, Tensor) or not new.is_leaf or (new is not old and id(new) in places):
            raise ValueError("new: expected a leaf tensor that is not yet in this optimizer")
        (group, index), entry = places[id(old)], self.state.get(old, {})
        pinned.wait_for_steps()
        layout = Layout(self._rule, {**group, "offload": False})
        if Layout(self._rule, group).is_offloaded(old):
            entry = layout.on_device(entry, old)
        before = row_states.as_it_was(old, entry, layout)
        rows = row_states.checked_rows(rows, before, new)
        if has_own_state(entry, self._rule):
            entry = row_states.state_for(new, before, entry, layout, rows, new is not old)
            if (wanted := Layout(self._rule, group)).is_offloaded(new):
                with explaining_shortage(self._rule, self.param_groups):
                    entry = wanted.settled(
                        Conversion(new, wanted, lambda _: True).convert(entry), new
                    )
        group["params"][index] = new
        self.state.pop(old, None)
        if entry:
            self.state[new] = entry

    def _built_with(self) -> list[Group]:
        """A program may have appended a group by hand."""
        known = self._record["built_with"]
        return known + [{}] * (len(self.param_groups) - len(known))

    def _name_tensor(self, key: str, position: int) -> str:
        return parameter_name(self.param_groups, position)

    def _fit_states(self) -> None:
        loading.release(self._record["borrowed"])
        self.state.update(self._fitter.for_step(self.param_groups, self.state, self._name_tensor))

    def _make_state(self, is_wanted: Callable[[Tensor], bool]) -> list[Tensor]:
        """For the wanted parameters that have none yet, which it returns."""

        def is_due(param: Tensor) -> bool:
            return is_wanted(param) and not has_own_state(self.state.get(param), self._rule)

        made = self._fitter.for_step(self.param_groups, self.state, self._name_tensor, is_due)
        self.state.update(made)
        return list(made)

    def _set_backward(self, handle: object) -> None:
        self._record["backward"] = handle
        # A scaler would otherwise fail on the missing gradients, without saying why.
        self._follow_grad_scaler(always=handle is not None)

    def _refuse_while_blocked(self) -> None:
        if self._record["refusal"]:
            raise RuntimeError(self._record["refusal"])

    def _has_sparse_gradients(self) -> bool:
        """torch.compile breaks its graph at those, and torch 2.10 then loses the recorded norm."""
        groups = self.param_groups if self._rule.by_rows else []
        grads = [param.grad for group in groups for param in group["params"]]
        return any([grad is not None and grad.is_sparse for grad in grads])

    def _take_step(self, mask: Masks, grad_norm: Number | None) -> None:
        if torch.compiler.is_compiling() and not self._has_sparse_gradients():
            self._refuse_while_blocked()
            self._fit_states_while_compiling()
            self._record["is_in_use"] = True
            step_gathered(self._request(mask, grad_norm), self._fitter)
        # Where torch.compile has given up on this function, it would still compile those that it
        # calls, and they would make no state. If nobody has imported it, it is not running.
        elif COMPILER_MODULE in sys.modules:
            never_compiled(FusedOptimizer._step_eagerly)(self, mask, grad_norm)
        else:
            self._step_eagerly(mask, grad_norm)

    def _step_eagerly(
        self, mask: Masks, grad_norm: Number | None, only: Sequence[int] | None = None
    ) -> None:
        """`only` has the positions of the parameters to step, if those are not all."""
        self._refuse_while_blocked()
        record = self._record
        is_first = not (record["has_stepped"] or self.state)
        if not record["has_stepped"]:
            self._refuse_what_fsdp1_breaks(measures=grad_norm is None)
        loading.release(record["borrowed"])
        record["was_captured"] |= pinned.is_capturing()
        request = self._request(mask, grad_norm)
        request.only = only
        if is_watched() or not request.run():
            step_gathered(request, self._fitter)
        template = Template.after_first_step(self._rule, self.param_groups) if is_first else None
        record.update(has_stepped=True, is_in_use=True, template=template)

    def _request(self, mask: Masks, grad_norm: Number | None) -> LiveRequest:
        if grad_norm is not None:
            grad_norm = _dtensor.whole(plain(grad_norm))
            refuse_negative("grad_norm", grad_norm)
            if isinstance(grad_norm, (int, float)):
                grad_norm = torch.tensor(grad_norm, dtype=torch.float64, device="cpu")
        request = LiveRequest(
            self._rule_name,
            self.param_groups,
            self.state,
            mask=mask,
            # GradScaler sets these two.
            grad_scale=getattr(self, "grad_scale", None),
            found_inf=getattr(self, "found_inf", None),
            grad_norm=grad_norm,
        )
        request.record = self._record
        return request

    def _refuse_what_fsdp1_breaks(self, measures: bool) -> None:
        for group in self.param_groups:
            shards = [param for param in group["params"] if is_managed_by_fsdp1(param)]
            layout = Layout(self._rule, group)
            if shards and (layout.is_packed or any(map(layout.has_residual, shards))):
                option = "state_dtype=torch.int8" if layout.is_packed else "master_weights=True"
                raise ValueError(
                    f"{option} is not built for FSDP1, which cannot save it; use FSDP2"
                )
            if shards and measures and needs_norm(group) and torch.distributed.get_world_size() > 1:
                raise ValueError(
                    "max_grad_norm and skip_nonfinite would see one rank's part of the gradients "
                    "under FSDP1; pass step(grad_norm=...), or use its own clip_grad_norm_"
                )
