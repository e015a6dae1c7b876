"""What the rules declare in csrc/rules, as the library reports it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ._native import DECLARED

BLOCK_SIZE: int = DECLARED["block_size"]
# The keys of a parameter's state that belong to no rule.
STEP: str = DECLARED["step"]
RESIDUAL: str = DECLARED["residual"]
AVERAGE: str = DECLARED["average"]
REPEATS: str = DECLARED["repeats"]
BLOCK_LAYOUT: str = DECLARED["block_layout"]
# The keys of a group that Python reads between Muon's passes.
RECIPE_KEYS = ("ns_coefficients", "ns_steps", "eps", "adjust_lr_fn", "matrices", "split")


def is_on(value: Any) -> bool:
    """A tensor counts as on, because reading it might wait for a GPU."""
    return isinstance(value, Tensor) or bool(value)


class Option(NamedTuple):
    key: str
    type: str
    element: int  # in a sequence such as betas, or -1
    lowest: float
    beyond: float


class State(NamedTuple):
    key: str
    # Its keys when it has 8 bits.
    codes: str
    scales: str
    is_squared: bool
    is_normalized: bool
    counts_rows: bool
    only_with: str | None
    only_choice: str | None
    per_row_with: str | None

    def is_per_row(self, group: Mapping[str, Any]) -> bool:
        return self.per_row_with is not None and group.get(self.per_row_with) == "per_row"

    def is_used_by(self, group: Mapping[str, Any]) -> bool:
        if self.only_with is None:
            return True
        value = group.get(self.only_with)
        return is_on(value) if self.only_choice is None else value == self.only_choice


class Rule:
    def __init__(self, declared: dict[str, Any]) -> None:
        self.name: str = declared["name"]
        self.by_rows: bool = declared["by_rows"]
        self.has_two_passes: bool = declared["has_two_passes"]
        self.options = [Option(**own) for own in declared["options"] if own["type"] != "fixed"]
        self.states = [State(**state) for state in declared["states"]]
        # Moments are the states that have a value for each element.
        self.moments = [state for state in self.states if not state.counts_rows]

        conditions = [state.only_with for state in self.states if state.only_with]
        keys = [*(option.key for option in self.options), *conditions]
        keys += RECIPE_KEYS if self.has_two_passes else ()
        self.group_keys = list(
            dict.fromkeys([*keys, "seed", "offload", *["lr_scale"] * self.by_rows])
        )

        # The tensors that are sharded like their parameter, and all of a parameter's own state.
        self.sharded_keys = [state.key for state in self.states] + [RESIDUAL, AVERAGE]
        self.sharded_keys += [state.codes for state in self.moments]
        self.state_keys = [STEP, *self.sharded_keys, BLOCK_LAYOUT]
        self.state_keys += [state.scales for state in self.moments]
        # What `offload` keeps in host memory. The counter stays where the kernel counts.
        self.offloaded_keys = [key for key in self.state_keys if key not in (STEP, BLOCK_LAYOUT)]

        # A group that turns `only_with` off has another rule. The lists of keys cover both.
        self.only_with: str | None = declared["only_with"]
        self.otherwise = Rule(declared["otherwise"]) if self.only_with else self
        if self.only_with:
            self.group_keys = [*{*self.group_keys, *self.otherwise.group_keys, self.only_with}]
            self.group_keys.sort()
            self.sharded_keys = list(dict.fromkeys(self.sharded_keys + self.otherwise.sharded_keys))
            self.state_keys = list(dict.fromkeys(self.state_keys + self.otherwise.state_keys))

    def of(self, group: Mapping[str, Any]) -> Rule:
        """The rule that steps this group."""
        value = group.get(self.only_with) if self.only_with else None
        return self if value is None or value else self.otherwise


RULES = {declared["name"]: Rule(declared) for declared in DECLARED["rules"]}
