"""What all optimizer classes share: groups, state and the step."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from . import _dtensor
from ._options import check_group, has_foreign_keys, needs_norm, plain, state_dtype_of
from ._record import Record
from ._rules import RULES, STEP, Rule
from ._state import pinned, saved_groups
from ._state import rows as row_states
from ._state.conversion import Conversion, has_saved_scales, step_in
from ._state.fitting import Fitter, has_own_state
from ._state.graphs import GraphMemory, graph_refusal
from ._state.gsplat import ready_for_gsplat
from ._state.layout import Layout, explaining_shortage
from ._state.template import Template
from ._step.functional import refuse_negative
from ._step.live import LiveRequest, parameter_name, step_gathered
from ._step.skips import new_counts
from ._torch_internals import (
    COMPILER_MODULE,
    TorchOptimizer,
    add_param_group,
    is_managed_by_fsdp1,
    is_watched,
    local,
)
from ._types import Closure, Entry, Group, Masks, Number, Params

HOLDS_AVERAGES = "the parameters hold their averages inside ema_weights()"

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
    # A group has these keys only where they differ from these values. A distributed checkpoint
    # does not load into an optimizer that has a key which it lacks, so every new option is here.
    _optional_keys: ClassVar[Group] = {"ema_decay": None, "ema_warmup": True, "offload": False}

    def __init__(self, params: Params, arguments: Mapping[str, Any]) -> None:
        defaults = {
            key: tuple(value) if key.endswith("betas") else value
            for key, value in arguments.items()
            if key not in ("self", "params", "__class__")
            and (isinstance(value, Tensor) or (key, value) not in self._optional_keys.items())
        }
        self._record = Record(gave_rounding=defaults["rounding"] is not None)
        defaults["rounding"] = (
            "stochastic" if defaults["rounding"] is None else defaults["rounding"]
        )
        check_group(self._rule, defaults, is_new=True)
        super().__init__(
            params, {**defaults, saved_groups.VERSION_KEY: saved_groups.FORMAT_VERSION}
        )
        self._record.own_state = self.state = ready_for_gsplat(self.state)
        self._attach()

    def _attach(self) -> None:
        """What a copy of the optimizer needs again."""
        self._follow_grad_scaler()

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_while_averaged()
        pinned.wait_for_steps()
        return {
            **super().__getstate__(),
            "_given": (self._record.given, self._record.gave_rounding),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_record" not in vars(self):
            given, gave_rounding = vars(self).pop("_given")
            self._record = Record(list(given), gave_rounding)
            self._attach()
        self._record.own_state = self.state = ready_for_gsplat(self.state)

    @property
    def _rule(self) -> Rule:
        return RULES[self._rule_name]

    @property
    def _fitter(self) -> Fitter:
        return Fitter(self._rule, self._adopt_entry, self._record.graphs)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm before clipping, if that step measured or was given one."""
        return self._record.grad_norm

    @grad_norm.setter
    def grad_norm(self, value: Any) -> None:
        self._record.grad_norm = value

    @property
    def skipped_steps(self) -> int:
        """How many steps `skip_nonfinite` has skipped. Reading it waits for the GPU."""
        return 0 if self._record.skips is None else int(self._record.skips[0])

    def forget_graphs(self) -> None:
        """Promises that no CUDA graph of an earlier step will be replayed.

        Until then, the optimizer keeps the memory that they write, and refuses to replace it.
        """
        self._record.graphs = GraphMemory()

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
        gave_rounding = self._record.gave_rounding
        if isinstance(param_group, dict):
            check_group(self._rule, {**self.defaults, **param_group}, is_new=True)
            gave_rounding |= param_group.get("rounding") is not None
        add_param_group(self, param_group)
        group = self.param_groups.pop()
        self._check_members(group, len(self.param_groups))
        self.param_groups.append(group)
        group["state_dtype"] = state_dtype_of(group)
        self._record.given.append(saved_groups.given_options(group, gave_rounding))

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
        if old in self._record.graphs:
            raise graph_refusal("replace_parameter makes a new state")
        self._prepare_to_write()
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

    def _prepare_to_write(self) -> None:
        """For whatever edits the state outside a step."""
        pinned.wait_for_steps()
        self._record.loans.end()

    def _name_tensor(self, key: str, position: int) -> str:
        return parameter_name(self.param_groups, position)

    def _fit_states(self) -> None:
        self._prepare_to_step()
        self.state.update(self._fitter.for_step(self.param_groups, self.state, self._name_tensor))

    def _make_state(self, is_wanted: Callable[[Tensor], bool]) -> list[Tensor]:
        """For the wanted parameters that have none yet, which it returns."""

        def is_due(param: Tensor) -> bool:
            return is_wanted(param) and not has_own_state(self.state.get(param), self._rule)

        made = self._fitter.for_step(self.param_groups, self.state, self._name_tensor, is_due)
        self.state.update(made)
        return list(made)

    def _set_backward(self, handle: object) -> None:
        self._record.backward = handle
        # A scaler would otherwise fail on the missing gradients, without saying why.
        self._follow_grad_scaler(always=handle is not None)

    def _refuse_while_blocked(self) -> None:
        if self._record.refusal:
            raise RuntimeError(self._record.refusal)

    def _refuse_while_averaged(self) -> None:
        if self._record.refusal == HOLDS_AVERAGES:
            raise RuntimeError(
                f"{HOLDS_AVERAGES}, so a checkpoint would lose the trained weights; save outside it"
            )

    def _prepare_to_step(self) -> None:
        record, groups = self._record, self.param_groups
        if self.state is not record.own_state and any(map(has_saved_scales, self.state.values())):
            raise RuntimeError(
                "8-bit states cannot be stepped inside a state_dict, whose scales have another "
                "form; use load_state_dict"
            )
        if self.state is record.own_state:
            record.loans.end()
        # Looking at every key of many groups would take a fifth of a step.
        if record.checked_keys != (keys := sum(map(len, groups))):
            foreign = [has_foreign_keys(self._rule, group) for group in groups]
            record.checked_keys = 0 if any(foreign) else keys
        if record.skips is None and self._skips_nonfinite():
            params = (param for group in groups for param in group["params"])
            record.skips = new_counts(local(next(params, torch.empty(0))).device)

    def _skips_nonfinite(self) -> bool:
        return any([group.get("skip_nonfinite") for group in self.param_groups])

    def _has_sparse_gradients(self) -> bool:
        """torch.compile breaks its graph at those, and torch 2.10 then loses the recorded norm."""
        groups = self.param_groups if self._rule.by_rows else []
        grads = [param.grad for group in groups for param in group["params"]]
        return any([grad is not None and grad.is_sparse for grad in grads])

    def _take_step(self, mask: Masks, grad_norm: Number | None) -> None:
        if torch.compiler.is_compiling() and not self._has_sparse_gradients():
            self._refuse_while_blocked()
            self._fit_states_while_compiling()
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
        is_first = not (record.has_stepped or self.state)
        if not record.has_stepped:
            self._refuse_what_fsdp1_breaks(measures=grad_norm is None)
        self._prepare_to_step()
        request = self._request(mask, grad_norm)
        request.only = only
        if is_watched() or not request.run():
            step_gathered(request, self._fitter)
        if pinned.is_capturing():
            params = [param for group in self.param_groups for param in group["params"]]
            record.graphs.hold(params, self.state)
            record.graphs.hold_gradients(params if request.grad_scale is not None else ())
        template = Template.after_first_step(self._rule, self.param_groups) if is_first else None
        record.has_stepped, record.template = True, template

    def _request(self, mask: Masks, grad_norm: Number | None) -> LiveRequest:
        if grad_norm is not None:
            grad_norm = _dtensor.whole(plain(grad_norm))
            refuse_negative("grad_norm", grad_norm)
            if isinstance(grad_norm, (int, float)):
                grad_norm = torch.tensor(grad_norm, dtype=torch.float64, device="cpu")
        skips = self._record.skips
        request = LiveRequest(
            self._rule_name,
            self.param_groups,
            self.state,
            mask=mask,
            # GradScaler sets these two.
            grad_scale=getattr(self, "grad_scale", None),
            found_inf=getattr(self, "found_inf", None),
            grad_norm=grad_norm,
            skip_counts=skips if skips is not None and self._skips_nonfinite() else None,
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
