"""What the library is asked to step. csrc/host/request.h reads it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from .. import _native
from .._dtensor import Sharding
from .._muon.members import survey_of
from .._muon.waves import Stage, stages_of
from .._rules import REPEATS, RULES, STEP
from .._torch_internals import grads_of
from .._types import Group, Masks, Number
from . import selection, skips
from .repeats import repeats_of
from .signals import signals_held_back
from .sums import LineSums, TensorSums

# For each key a list with an item for each parameter of the groups, or None where it has none.
# The keys are "param", "grad", those of the states or else "entry" for the dicts that hold them,
# and for DTensors "mask" and "noise_id".
Columns = dict[str, Sequence[Any]]


# What the library says of a request. Under the last two it has written nothing, and Python is to
# come back with columns in place of a tensor subclass, or with the state that was missing.
STEPPED, HAS_SUBCLASS, NEEDS_STATE = range(3)


def name_in_lists(key: str, index: int) -> str:
    """A tensor as a function's caller knows it, such as exp_avgs[2]."""
    return f"{'state_step' if key == 'step' else key.removesuffix('s')}s[{index}]"


@dataclass
class Request:
    """Without `columns`, the library walks the groups, their gradients and `state` itself."""

    rule: str
    groups: Sequence[Group]
    state: Any = None
    columns: Columns | None = None
    mask: Masks = None
    grad_scale: Number | None = None
    found_inf: Number | None = None
    grad_norm: Any = None
    narrow_states: bool = False
    # Only validates, before there are gradients. The column "grad" then has the parameters.
    rehearses: bool = False
    # For an optimizer: the positions of the parameters to step, if those are not all.
    only: Sequence[int] | None = None
    # For an optimizer with `skip_nonfinite`: see skips.py.
    skip_counts: Tensor | None = None
    # The rule's scalars for all parameters, if it has any.
    shared: Tensor | None = None
    # Whether a state that is missing or unfit is reported as NEEDS_STATE, and not refused.
    may_fit: bool = False
    # For Muon: the name of the replicas' process group.
    replicas: str | None = None
    # For each parameter whose rule needs all of it, how it is sharded.
    shardings: Sequence[Sharding | None] | None = None
    outcome: int = STEPPED

    sparse_rows = staticmethod(selection.sparse_rows)
    sorted_rows = staticmethod(selection.sorted_rows)
    to_dense = staticmethod(selection.to_dense)
    spread_over_a_row = staticmethod(selection.spread_over_a_row)

    def run(self) -> int:
        rule, columns = RULES[self.rule], self.columns
        if columns and STEP not in columns and "entry" not in columns:
            tensors = zip(columns["param"], *(columns[state.key] for state in rule.moments))
            is_noisy = self.groups[0]["rounding"] != "nearest"
            columns[REPEATS] = [repeats_of(*own) if is_noisy else None for own in tensors]
        runs_python = rule.first_stage == "external" or self.joins_sums
        with signals_held_back() if runs_python else nullcontext():
            self.outcome = _native.step(self)
            if self.shared is not None and self.outcome == STEPPED:
                self._sums.keep_shared()
        counts = self.skip_counts if self.outcome == STEPPED and not self.rehearses else None
        if counts is not None and skips.count(counts, self.grad_norm):
            grads = columns["grad"] if columns else grads_of(self.live_params())
            raise skips.refusal(grads, self.name_tensor)
        return self.outcome

    def live_params(self) -> list[Tensor]:
        return [param for group in self.groups for param in group["params"]]

    @property
    def joins_sums(self) -> bool:
        return bool(self.shardings) or self.shared is not None

    @cached_property
    def _sums(self) -> TensorSums:
        return TensorSums(sum(len(group["params"]) for group in self.groups), self.shared)

    @cached_property
    def _line_sums(self) -> LineSums:
        return LineSums(self.shardings or (), RULES[self.rule].factored_moments)

    def new_sums(self, param: Tensor, position: int) -> Tensor:
        return self._sums.on(param.device, position)

    def add_up_sums(self) -> None:
        self._sums.add_up(self.shardings or ())

    def line_sums(self, position: int, moment: int) -> tuple[Tensor, int]:
        return self._line_sums.room(position, moment)

    def add_up_line_sums(self, moment: int) -> None:
        self._line_sums.add_up(moment)

    def waves(self, positions: Sequence[int], copied: tuple[int, ...]) -> Iterator[Stage]:
        params = self.columns["param"] if self.columns else self.live_params()
        stepped = set(positions)
        survey = survey_of(
            self.groups, params, stepped, self.shardings, self.replicas, self.name_tensor
        )

        def find(key: str, position: int) -> Tensor | None:
            if position not in stepped:
                return None
            if self.columns and "entry" not in self.columns:
                return self.columns[key][position]
            entry = (
                self.columns["entry"][position] if self.columns else self.state[params[position]]
            )
            return entry[key]

        if self.rehearses:
            return iter(())
        return stages_of(survey, stepped, copied, find, self.name_tensor)

    def mask_of_each(self) -> list[Any]:
        """For each parameter of the groups."""
        masks = self.mask if isinstance(self.mask, list) else [self.mask] * len(self.groups)
        return [mask for mask, group in zip(masks, self.groups) for _ in group["params"]]

    def name_tensor(self, key: str, position: int) -> str:
        return name_in_lists(key, position)

    def name_option(self, key: str, group: int) -> str:
        if key.startswith("betas["):
            return f"beta{int(key[6:-1]) + 1}"
        # A function has several groups only for its list of learning rates.
        return f"lr[{group}]" if key == "lr" and len(self.groups) > 1 else key

    def check(self) -> None:
        """With a column of entries, the library calls this before it validates them afresh."""

    def commit(self, params: Sequence[Tensor], norm: Number | None) -> None:
        """The library calls this when all is valid, and runs the step as soon as it returns."""
        increment_version(params)
