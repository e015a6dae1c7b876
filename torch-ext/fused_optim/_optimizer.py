"""What the optimizer classes share: one call of an op for all groups, and checkpoints."""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice
from operator import is_
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from . import _checkpoint, _dtensor, _states
from ._checkpoint import Entry, Group
from ._checks import check_numbers
from ._groups import distinct_groups
from ._layout import Layout
from ._native import Operands, as_tensor, expect_tensors, run_step
from ._norm import distributed_norm, local_norm
from ._settings import SKIP_NONFINITE, Groups, Settings

Closure = Callable[[], Any]
Params = Iterable[Any]

# torch wraps this in a guard that imports its compiler, which takes longer than loading and
# stepping this package.
_add_param_group = inspect.unwrap(Optimizer.add_param_group)

_GROUP_LABELS = ("lr", "beta1", "beta2", "beta3", "eps", "weight_decay", "max_grad_norm")


def evaluate(closure: Closure | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


class FusedOptimizer(Optimizer):
    """Nothing is kept between steps but `state`: users may swap parameters, states and options."""

    _op: ClassVar[Any]
    _by_rows: ClassVar[bool] = False
    _beta_count: ClassVar[int] = 2
    # The keys that `_settings` and `_layout` read.
    _option_keys: ClassVar[tuple[str, ...]]
    # A checkpoint whose groups lack one of these is from another optimizer.
    _saved_keys: ClassVar[tuple[str, ...]] = ("lr", "betas", "eps")

    _was_captured = False

    def __init__(self, params: Params, defaults: Group) -> None:
        self._check_group(defaults)
        super().__init__(params, {**defaults, "format_version": _checkpoint.FORMAT_VERSION})
        # torch.compile drops assignments to an optimizer's attributes, but not to a dict in one.
        self._last_step: dict[str, Tensor | None] = {"grad_norm": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("_last_step", {"grad_norm": None})

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's norm before clipping, if it had `max_grad_norm` or `skip_nonfinite`."""
        return self._last_step["grad_norm"]

    def _settings(self, group: Mapping[str, Any]) -> Settings:
        raise NotImplementedError

    def _layout(self, group: Mapping[str, Any]) -> Layout:
        raise NotImplementedError

    def _adopt_group(self, group: Group) -> None:
        """Edits a group that is being loaded."""

    def _adopt_entry(self, entry: Entry, saved_group: Group) -> Entry:
        """A saved state under this class's keys."""
        return entry

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return bool(self.defaults.get("fused"))

    def _check_group(self, group: Group) -> None:
        check_numbers(group, self._beta_count)
        self._settings(group)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check_group({**self.defaults, **param_group})
        _add_param_group(self, param_group)

    def _init_group(self) -> None:
        """Creates missing state. torch.compile runs a method of this name instead of tracing it."""
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None and not self.state.get(param):
                    self.state[param] = self._layout(group).create(param)

    def _step(self, mask: Tensor | None = None) -> None:
        if torch.compiler.is_compiling():
            self._init_group()
        elif _states.is_capturing():
            self._was_captured = True
        members = [group["params"] for group in self.param_groups]
        everything = list(chain.from_iterable(members))
        params, sizes = everything, list(map(len, members))
        masks = () if mask is None else [mask]
        distributed = _dtensor.has_dtensors({*map(type, everything), *map(type, masks)})
        grads: list[Any] = (
            _dtensor.grads_of(params) if distributed else [param.grad for param in params]
        )
        positions: list[int] = []
        if [grad for grad in grads if grad is None]:  # quicker than any()
            positions = [i for i, grad in enumerate(grads) if grad is not None]
            remaining = iter([grad is not None for grad in grads])
            sizes = [sum(islice(remaining, size)) for size in sizes]
            params, grads = [params[i] for i in positions], [grads[i] for i in positions]

        rows, distinct = distinct_groups(self.param_groups, self._option_keys)
        groups = Groups(
            sizes,
            rows,
            [group["lr"] for group in self.param_groups],
            [self._settings(g) for g in distinct],
        )
        try:
            self._step_params(
                everything,
                Operands(params, grads, (), (), masks, positions, distributed),
                groups,
                distinct,
            )
        except (RuntimeError, TypeError, ValueError) as error:
            self._name_culprits(error, positions or range(len(params)))
            raise

    def _step_params(
        self, everything: list[Tensor], operands: Operands, groups: Groups, distinct: list[Group]
    ) -> None:
        params, distributed = operands.params, operands.has_dtensors
        grads = _dtensor.align_grads(params, operands.grads) if distributed else operands.grads
        grad_scale = as_tensor("grad_scale", getattr(self, "grad_scale", None))
        # The norm comes first, so that a GPU works on it while the states are gathered.
        norm = None
        if any(s.max_grad_norm or s.flags & SKIP_NONFINITE for s in groups.settings):
            norm = (
                distributed_norm(grads, everything, grad_scale)
                if distributed
                else local_norm(grads, grad_scale)
            )

        layouts = [self._layout(group) for group in distinct]
        entries = self._entries(params)
        created = {} if all(entries) else _states.create_entries(params, entries, layouts, groups)
        states, steps = _states.gather(params, entries, layouts, groups)
        operands = operands._replace(grads=self._prepare_grads(grads), states=states, steps=steps)
        found_inf = getattr(self, "found_inf", None)
        try:
            run_step(
                self._op,
                operands,
                groups,
                by_rows=self._by_rows,
                grad_scale=grad_scale,
                found_inf=found_inf,
                grad_norm=norm,
            )
        except RuntimeError:
            for key in ("step", *layouts[0].moments[:2]):
                expect_tensors(key, [entry[key] for entry in entries])
            raise
        # Only now, so that a refused step leaves no trace.
        if created:
            self.state.update(created)
        if norm is not None:
            self._last_step["grad_norm"] = norm

    def _entries(self, params: Sequence[Tensor]) -> list[Any]:
        state = self.state
        # A tensor's hash is a Python call, and the state is usually in the parameters' order.
        if (
            not torch.compiler.is_compiling()
            and len(state) == len(params)
            and all(map(is_, state, params))
        ):
            return list(state.values())
        return [state.get(param) for param in params]

    def _prepare_grads(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        return grads

    def _param_names(self) -> list[str]:
        names = []
        for number, group in enumerate(self.param_groups):
            given = group.get("param_names", ())
            for index in range(len(group["params"])):
                known = (
                    f"parameter {given[index]!r}" if index < len(given) else f"parameter {index}"
                )
                names.append(f"{known} of group {group.get('name', number)!r}")
        return names

    def _name_culprits(self, error: Exception, positions: Sequence[int]) -> None:
        """Rewrites an op's `grads[3]`, which counts through all groups, in the user's terms."""
        names = self._param_names()

        def rename(match: re.Match[str]) -> str:
            label, index = match[1], int(match[2])
            if label in _GROUP_LABELS:
                return f"{label} of group {index}"
            if index >= len(positions) or label in ("betas", "states"):
                return match[0]
            name = names[positions[index]]
            singular = label.removeprefix("state_").removesuffix("s")
            return name if label == "params" else f"{singular} of {name}"

        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (re.sub(r"(\w+)\[(\d+)\]", rename, error.args[0]),)

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        return {
            **saved,
            "param_groups": [_checkpoint.plain_group(group) for group in saved["param_groups"]],
        }

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike torch's, it keeps each state's dtype, and changes nothing if it refuses."""
        state_dict = state_dict.copy()
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        groups, state = self._read_checkpoint(state_dict)

        if self._was_captured:
            for param, entry in state.items():
                _checkpoint.reuse_memory(entry, self.state.get(param, {}))
        _checkpoint.reuse_lr_tensors(groups, self.param_groups)
        self.__setstate__({"state": defaultdict(dict, state), "param_groups": groups})
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _read_checkpoint(self, state_dict: dict[str, Any]) -> tuple[list[Group], dict[Any, Any]]:
        if not {"state", "param_groups"} <= set(state_dict):
            raise ValueError(
                f"checkpoint: expected the keys 'state' and 'param_groups', got {list(state_dict)}"
            )
        if len(state_dict["param_groups"]) != len(self.param_groups):
            raise ValueError(
                "loaded state dict has a different number of parameter groups: "
                f"expected {len(self.param_groups)}, got {len(state_dict['param_groups'])}"
            )
        # As in torch, entries that belong to no parameter are kept as they are.
        groups, state, names = [], dict(state_dict["state"]), iter(self._param_names())
        for number, (raw, current) in enumerate(zip(state_dict["param_groups"], self.param_groups)):
            subject = f"group {number}"
            try:
                saved = _checkpoint.read_group(raw, current, self._saved_keys)
                group = _checkpoint.merge_group(saved, current, self.defaults)
                self._adopt_group(group)
                self._check_group(group)
                groups.append(group)
                unchanged = "format_version" in saved and _checkpoint.same_precision(saved, group)
                for key, param in zip(raw["params"], group["params"]):
                    subject, entry = next(names), state.pop(key, None)
                    if entry:
                        entry = self._adopt_entry(entry, saved)
                        state[param] = _checkpoint.read_entry(
                            entry, param, self._layout(group), saved, unchanged
                        )
            except (TypeError, ValueError) as error:
                raise ValueError(f"checkpoint, {subject}: {error}") from None
        return groups, state
