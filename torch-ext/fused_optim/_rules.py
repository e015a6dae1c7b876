"""What the rules declare in csrc/rules, as the library reports it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._native import DECLARED

BLOCK_SIZE: int = DECLARED["block_size"]
# The keys of a parameter's state that no table lists.
STEP: str = DECLARED["step"]
REPEATS: str = DECLARED["repeats"]
BLOCK_LAYOUT: str = DECLARED["block_layout"]
# The keys of a group that Python reads between Muon's stages.
RECIPE_KEYS = ("ns_coefficients", "ns_steps", "eps", "adjust_lr_fn", "matrices", "split")


def is_on(value: Any) -> bool:
    """A tensor counts as on, because reading it might wait for a GPU."""
    return isinstance(value, Tensor) or bool(value)


def in_parts(shape: Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
    """To a factored moment, a complex number is two columns."""
    *others, last = shape or [1]
    return (*others, 2 * last) if dtype.is_complex else tuple(shape)


def count_long_sides(shape: Sequence[int], matrices: str | None, split: Any) -> int:
    """Added up over the matrices that Muon makes of a tensor."""
    leading = max(len(shape) - 2, 0) if matrices == "batched" else 0
    height, width = math.prod(shape[leading:][:1]), math.prod(shape[leading:][1:])
    parts = [height] if split is None else split
    return math.prod(shape[:leading]) * sum(max(int(rows), width) for rows in parts)


class Option(NamedTuple):
    key: str
    type: str
    element: int  # in a sequence such as betas, or -1
    lowest: float
    beyond: float
    range_in_words: str | None


class State(NamedTuple):
    """A row of a rule's table of states. csrc/rules/rule.h describes the columns."""

    key: str
    extent: str
    kind: str
    start: float | None  # None for the weight
    start_key: str | None  # of a group's number for it
    option: str | None  # that it depends on
    choice: str | None
    is_default_choice: bool
    or_present: bool
    # Its keys when it has 8 bits.
    codes: str
    scales: str

    @property
    def is_moment(self) -> bool:
        return self.extent == "element" and self.kind in ("signed", "normalized", "squared")

    def is_used_by(self, group: Mapping[str, Any]) -> bool:
        if self.option is None:
            return True
        value = group.get(self.option)
        if self.choice:
            return self.is_default_choice if value is None else value == self.choice
        if self.option in _SEQUENCES and value is not None and not isinstance(value, Tensor):
            value = value[0]
        return value is not None if self.option in _OPTIONAL_NUMBERS else is_on(value)

    @property
    def is_sharded(self) -> bool:
        """Like its parameter. Every rank has all of any other."""
        return self.extent in ("element", "row")

    def start_in(self, group: Mapping[str, Any]) -> float:
        """Zero for a state that starts as the weight."""
        has_own = self.start is not None and self.start_key in group
        return float(group[self.start_key] if self.start_key and has_own else self.start or 0)

    def is_kept_for(self, param: Tensor) -> bool:
        return self.kind != "factored" or (self.extent == "vector") == (param.dim() < 2)

    def shape_for(self, param: Tensor, group: Mapping[str, Any]) -> tuple[int, ...]:
        if self.extent == "long side":
            return (count_long_sides(param.shape, group.get("matrices"), group.get("split")),)
        shape = in_parts(param.shape, param.dtype) if self.kind == "factored" else param.shape
        extents = {
            "element": shape,
            "row": shape[:1],
            "tensor": (),
            "matrix row": shape[:-1],
            "matrix column": (*shape[:-2], *shape[-1:]),
            "vector": shape,
        }
        return (*extents[self.extent], *[2] * (self.kind == "low bits"))


class Rule:
    def __init__(self, declared: Sequence[Any]) -> None:
        self.name, traversal, scales_lr, self.first_stage, self._stage_option = declared[:5]
        options, states, self.switch, otherwise = declared[5:]
        self.by_rows, self.takes_sparse = traversal == "rows", traversal != "dense"
        self.options = [own for own in map(Option._make, options) if own.type != "fixed"]
        self.states = [state for state in map(State._make, states) if state.extent != "all"]
        # The keys of the scalars for all parameters, which are kept in the groups.
        self.shared_keys = [key for key, extent, *_ in states if extent == "all"]
        self.factored_moments = sum(state.extent == "matrix row" for state in self.states)
        self.moments = [state for state in self.states if state.is_moment]
        # A group that turns the switch off has another rule. The lists of keys cover both.
        self.otherwise = Rule(otherwise) if otherwise else self

        keys = [own.key for own in self.options + self.otherwise.options]
        keys += [self.switch, *RECIPE_KEYS] if self.first_stage == "external" else []
        keys += ["seed", "offload", "mask" if self.by_rows else "offload_gradients"]
        keys += ["lr_scale"] * scales_lr
        self.group_keys = list(dict.fromkeys(keys))
        both = self.states + self.otherwise.states
        moments = dict.fromkeys(state for state in both if state.is_moment)
        codes, scales = [s.codes for s in moments], [s.scales for s in moments]
        # The tensors that are sharded like their parameter, those that `offload` moves, and all.
        self.sharded_keys = [*{s.key: True for s in both if s.is_sharded}, *codes]
        self.sharded_keys += scales if self.by_rows else []
        self.offloaded_keys = [*{s.key for s in both if s.extent == "element"}, *codes, *scales]
        self.state_keys = [STEP, *{s.key: True for s in both}, *codes, *scales, BLOCK_LAYOUT]

    def of(self, group: Mapping[str, Any]) -> Rule:
        """The rule that steps this group."""
        value = group.get(self.switch) if self.switch else None
        return self if value is None or value else self.otherwise

    def needs_whole_tensors(self, group: Mapping[str, Any]) -> bool:
        """Whether an element's update depends on the others, wherever sharding has put them."""
        rule = self.of(group)
        has_stages = rule.first_stage != "apply" and not rule.takes_sparse
        return has_stages and (not rule._stage_option or is_on(group.get(rule._stage_option)))

    def needs_whole_rows(self, group: Mapping[str, Any]) -> bool:
        return self.by_rows or any(s.extent == "row" and s.is_used_by(group) for s in self.states)

    def bits_of(self, moments: Iterable[State]) -> int:
        return sum(1 << self.moments.index(state) for state in moments)

    def has_two_extents(self, state: State) -> bool:
        """Whether an option gives it a value for each element or for each row."""
        return sum(other.key == state.key for other in self.states) > 1


RULES = {declared[0]: Rule(declared) for declared in DECLARED["rules"]}
_OPTIONAL_NUMBERS = {
    own.key for rule in RULES.values() for own in rule.options if own.type == "optional number"
}
_SEQUENCES = {own.key for rule in RULES.values() for own in rule.options if own.element >= 0}
CODES = {state.codes for rule in RULES.values() for state in rule.moments}
# Every table ends in these two.
RESIDUAL, AVERAGE = (state.key for state in RULES["adam"].states[-2:])
