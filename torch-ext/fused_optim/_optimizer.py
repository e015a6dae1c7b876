"""What all optimizer classes share. The work itself is in _state, _checkpoint and _step."""

from __future__ import annotations

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from . import _shared_options
from ._checkpoint import format_1, groups, loading, loans, saving
from ._checkpoint.record import HALF_LOADED, Record
from ._gradients.hooks import homes_of
from ._options import check_group, state_dtype_of
from ._rules import RULES, STEP, Rule
from ._state import pinned, replacement, storage
from ._state.by_hand import GuardedState
from ._state.checks import has_own_state, step_in
from ._state.fitting import Fitter
from ._state.graphs import GraphMemory
from ._state.weights import Weights
from ._step import live
from ._step.live import LiveRequest
from ._torch_internals import (
    COMPILER_MODULE,
    TorchOptimizer,
    add_param_group,
    local,
    never_compiled,
)
from ._types import Closure, Entry, Group, Masks, Number, Params

_signature: Any = functools.cache(inspect.signature)


def evaluate(closure: Closure | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


class FusedOptimizer(TorchOptimizer):
    """A subclass names its rule, and passes its constructor's `locals()` as `arguments`."""

    _rule_name: ClassVar[str]
    # The options that `for_trainer` takes from the Trainer's arguments.
    _trainer_options: ClassVar[tuple[str, ...]] = ("lr", "weight_decay")
    # What it passes unless it is told otherwise, so that the Trainer's rate and clip take effect.
    _trainer_defaults: ClassVar[Group] = {}
    # Where `lr` is a factor on the rule's own rate, it would not learn at the Trainer's usual ones.
    _trainer_lowest_lr: ClassVar[float] = 0.0
    # A group has these keys only where they differ from these values. A distributed checkpoint
    # does not load into an optimizer that has a key which it lacks, so every new option is here.
    _optional_keys: ClassVar[Group] = {
        "ema_decay": None,
        "ema_warmup": True,
        "offload": False,
        "offload_gradients": False,
        "second_moment": "per_element",
        "normuon_beta": None,
        "caution": False,
        "cautious_decay": False,
    }
    # How other libraries' checkpoints differ: whether they count steps at all, and for each state
    # that they keep once in the group, its key there.
    _others_count_steps: ClassVar[bool] = True
    _others_keep_in_groups: ClassVar[dict[str, str]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls) and cls.__module__.startswith(f"{__package__}."):
            _shared_options.spell_out(cls)

    def __init__(self, params: Params, arguments: Mapping[str, Any]) -> None:
        own = {
            k: v
            for k, v in arguments.items()
            if k not in ("self", "params", "options", "__class__")
        }
        options = {**own, **_shared_options.with_defaults(type(self), arguments["options"]), **own}
        self._record = Record(gave_rounding=options["rounding"] is not None)
        options["rounding"] = options["rounding"] if self._record.gave_rounding else "stochastic"
        defaults = {
            key: tuple(value) if key.endswith("betas") else value
            for key, value in options.items()
            if isinstance(value, Tensor) or (key, value) not in self._optional_keys.items()
        }
        check_group(self._rule, defaults, is_new=True)
        super().__init__(params, {**defaults, groups.VERSION_KEY: groups.FORMAT_VERSION})
        self._record.own_state = self.state = GuardedState(dict)
        self._attach()

    def _attach(self) -> None:
        """What a copy of the optimizer needs again."""
        self._follow_grad_scaler()
        self.register_state_dict_post_hook(type(self)._to_checkpoint, prepend=True)  # type: ignore[arg-type]

    def __getstate__(self) -> dict[str, Any]:
        self._record.refuse_to_save_averages()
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
        self._record.own_state = self.state = GuardedState(dict, self.state)
        self._house_gradients()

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
        self._record.homes += homes_of([group])
        self.param_groups.append(group)
        group["state_dtype"] = state_dtype_of(group)
        live.share_scalars(self._fitter, self._record)
        self._record.given.append(
            groups.given_options(group, gave_rounding, _signature(type(self)))
        )

    def replace_parameter(self, old: Tensor, new: Tensor, rows: Tensor | Sequence[int]) -> None:
        """Puts `new` in the place of `old`, with the state of chosen rows, in any precision.

        It densifies, prunes, reorders, or grows a vocabulary. With DTensors, all ranks call it.

        Args:
            old: a parameter of this optimizer.
            new: a parameter with rows of the same shape, or `old` itself after its data changed.
            rows: for each row of `new`, the row of `old` whose state it gets, or -1 for a new one.
        """
        replacement.replace(self._for_writing(), old, new, rows)
        self._house_gradients()

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, as tensors and plain values that any tool can store."""
        self._record.refuse_to_save_averages()
        pinned.wait_for_steps()
        self._record.loans.end()  # a distributed checkpoint loads into what this returns
        # A checkpoint's groups must describe its tensors, so changed options take effect now.
        self._fitter.in_place()
        loans.mark_as_live(storage.tensors_in(self.state.values()))
        checkpoint = super().state_dict()
        if self._record.template:
            self._record.template.hand_out(checkpoint["state"])
        return checkpoint

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a checkpoint. Unlike torch's, it keeps each dtype, and checks before it changes.

        Args:
            state_dict: from `state_dict()` of this class, or of its counterpart in torch or timm.
        """
        record = self._record
        record.refuse_while_blocked(but=HALF_LOADED)
        pinned.wait_for_steps()
        pre_hooks, post_hooks = self._load_hooks()
        state_dict = state_dict.copy()
        for hook in pre_hooks:
            state_dict = hook(self, state_dict) or state_dict
        dialect = loading.Dialect(self._required_keys(), self.defaults, self._accept_group)
        loaded, state = loading.load(state_dict, self._fitter, dialect, record)
        self.__setstate__({"state": defaultdict(dict, state), "param_groups": loaded})
        live.share_scalars(self._fitter, record)
        record.refusal = record.template = None
        if record.backward:
            record.backward.abandon_round()
        for hook in post_hooks:
            hook(self)

    def master_weight(self, param: Tensor) -> Tensor:
        """A float32 copy of `param`, exact if it is bfloat16 with `master_weights=True`.

        Args:
            param: a parameter of this optimizer.
        """
        self._record.refuse_while_blocked()
        return Weights(self._fitter).exact(param)

    def set_master_weight(self, param: Tensor, value: Tensor) -> None:
        """Sets `param` to a float32 value without loss. Its moments stay as they are.

        Args:
            param: a parameter of this optimizer that is float32, or has a master weight.
            value: a tensor of the same shape.
        """
        Weights(self._for_writing()).set_exactly(param, value)

    def master_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """`model.state_dict()`, with the exact float32 value of each master weight.

        Those whose state is offloaded are on the CPU.

        Args:
            model: the module with the parameters. Its buffers and frozen ones stay as they are.
        """
        self._record.refuse_while_blocked()
        return Weights(self._fitter).export_masters(model)

    def load_master_state_dict(self, model: torch.nn.Module, state_dict: Mapping[str, Any]) -> None:
        """`model.load_state_dict(state_dict)`, but master weights take float32 values exactly.

        Averages start again from these weights, so load an optimizer's checkpoint afterwards.

        Args:
            model: the module that holds the parameters.
            state_dict: a value for each of its keys. A bfloat16 value clears its residual.
        """
        Weights(self._for_writing()).load(model, state_dict)

    # What a subclass may replace.

    def _required_keys(self) -> list[str]:
        """A checkpoint whose groups lack one of these is from another optimizer."""
        return list({option.key: True for option in self._rule.options if option.type == "number"})

    def _check_members(self, group: Group, number: int) -> None:
        """Refuses a group that is being added or loaded, if its parameters do not suit it."""

    def _adopt_group(self, group: Group) -> None:
        """Edits a group that is being loaded."""

    def _adopt_entry(self, entry: Entry, saved_group: Group) -> Entry:
        """A state that another library saved, under this class's keys."""
        shared = {
            k: saved_group[own]
            for k, own in self._others_keep_in_groups.items()
            if own in saved_group
        }
        entry = {**{k: torch.as_tensor(v, dtype=torch.float64) for k, v in shared.items()}, **entry}
        if self._others_count_steps or self._rule.of(saved_group) is not self._rule:
            return entry
        # A partial load fills the moments and leaves the counter, which at 0 says they are new.
        moments = [entry.get(state.key) for state in self._rule.moments]
        is_used = any(isinstance(moment, Tensor) and local(moment).any() for moment in moments)
        if STEP in entry and not (is_used and step_in(entry) == 0):
            return entry
        present = {key: value for key, value in entry.items() if value is not None}
        return {**present, STEP: 1} if has_own_state(present, self._rule) else present

    def _to_checkpoint(self, packed: dict[str, Any]) -> dict[str, Any]:
        # A graph's replay would not end the loans.
        lender = None if self._record.graphs else self._record.loans
        return saving.save(packed, self._rule, self.param_groups, self._optional_keys, lender)

    def _request(self, mask: Masks, grad_norm: Number | None) -> LiveRequest:
        # GradScaler sets these two.
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        request = LiveRequest(
            self._rule_name, self.param_groups, self.state, None, mask, scale, found_inf
        )
        return request.of(self._record, grad_norm)

    # How the parts reach the optimizer.

    @property
    def _rule(self) -> Rule:
        return RULES[self._rule_name]

    @property
    def _fitter(self) -> Fitter:
        return Fitter(self._rule, self.param_groups, self.state, self._adopt, self._record.graphs)

    def _adopt(self, entry: Entry, param: Tensor, group: Group) -> Entry:
        return format_1.upgrade(self._adopt_entry(entry, group), param, self._rule.of(group))

    def _accept_group(self, group: Group, number: int) -> None:
        for key in self._others_keep_in_groups.values():
            group.pop(key, None)
        self._adopt_group(group)
        check_group(self._rule, group, is_new=False)
        self._check_members(group, number)

    def _for_writing(self) -> Fitter:
        """For whatever edits the weights or the state outside a step."""
        self._record.refuse_while_blocked()
        pinned.wait_for_steps()
        self._record.loans.end()
        return self._fitter

    def _set_backward(self, handle: object) -> None:
        self._record.backward = handle
        # A scaler would otherwise fail on the missing gradients, without saying why.
        self._follow_grad_scaler(always=handle is not None)

    def _house_gradients(self) -> None:
        """Follows the parameters and the option, which a program may have changed by hand."""
        self._record.homes = homes_of(self.param_groups)

    def _prepare(self) -> Fitter:
        """What comes before each step, or before each compilation of one."""
        if live.prepare(fitter := self._fitter, self._record) or self._record.homes:
            self._house_gradients()
        return fitter

    def _fit_states(self) -> None:
        self.state.update(self._prepare().for_step())

    def _take_step(self, mask: Masks, grad_norm: Number | None) -> None:
        if torch.compiler.is_compiling() and not live.has_sparse_gradients(
            self._rule, self.param_groups
        ):
            self._record.refuse_while_blocked()
            self._fit_states_while_compiling()
            live.step_gathered(self._request(mask, grad_norm), None)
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
        self._record.refuse_while_blocked()
        fitter = self._prepare()
        request = self._request(mask, grad_norm)
        request.only = only
        live.step(request, fitter)
