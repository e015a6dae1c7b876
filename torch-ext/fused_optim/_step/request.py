"""What the library is asked to step. csrc/host/request.h reads it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from .. import _native
from .._muon.members import Sharding, survey_of
from .._muon.stages import Stage, stages_of
from .._rules import REPEATS, RULES, STEP
from .._torch_internals import grads_of
from .._types import Group, Masks, Number
from . import rows, skips
from .repeats import repeats_of
from .signals import signals_held_back

# For each key a list with an item for each parameter of the groups, or None where it has none.
# The keys are "param", "grad", those of the states or else "entry" for the dicts that hold them,
# and for DTensors "mask" and "noise_id".
Columns = dict[str, Sequence[Any]]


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
    # For Muon: the name of the replicas' process group, and for each parameter its `sharding_of`.
    replicas: str | None = None
    shardings: Sequence[Sharding | None] | None = None

    sparse_rows = staticmethod(rows.sparse_rows)
    sorted_rows = staticmethod(rows.sorted_rows)
    to_dense = staticmethod(rows.to_dense)
    spread_over_a_row = staticmethod(rows.spread_over_a_row)

    def run(self) -> bool:
        """False if the library leaves a request without columns to Python."""
        rule, columns = RULES[self.rule], self.columns
        if columns and STEP not in columns and "entry" not in columns:
            tensors = zip(columns["param"], *(columns[state.key] for state in rule.moments))
            is_noisy = self.groups[0]["rounding"] != "nearest"
            columns[REPEATS] = [repeats_of(*own) if is_noisy else None for own in tensors]
        with signals_held_back() if rule.has_two_passes else nullcontext():
            has_run = bool(_native.step(self))
        counts = self.skip_counts if has_run and not self.rehearses else None
        if counts is not None and skips.count(counts, self.grad_norm):
            grads = columns["grad"] if columns else grads_of(self._live_params())
            raise skips.refusal(grads, self.name_tensor)
        return has_run

    def _live_params(self) -> list[Tensor]:
        return [param for group in self.groups for param in group["params"]]

    def stages(self, positions: Sequence[int], copied: tuple[int, ...]) -> Iterator[Stage]:
        params = self.columns["param"] if self.columns else self._live_params()
        stepped = set(positions)
        survey = survey_of(
            self.groups, params, stepped, self.shardings, self.replicas, self.name_tensor
        )
        return iter(()) if self.rehearses else stages_of(survey, stepped, copied)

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
