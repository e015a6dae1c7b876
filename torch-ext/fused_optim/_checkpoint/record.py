"""What an optimizer knows of its own run, beside its groups and its state."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._state.graphs import GraphMemory
from .._state.shared import SharedScalars
from .._types import Group
from .loans import Loans
from .template import Template

HOLDS_AVERAGES = "the parameters hold their averages inside ema_weights()"
HALF_LOADED = (
    "a checkpoint that failed to load had already been written into this optimizer's state; "
    "build a new optimizer, or load another checkpoint"
)


# torch.compile drops assignments to an optimizer's attributes, but not to those of this object.
@dataclass
class Record:
    # For each group, the options that it was given and that stay through a load.
    given: list[Group] = field(default_factory=list)
    gave_rounding: bool = False  # whether the constructor was given one
    grad_norm: Tensor | None = None
    skips: Tensor | None = None  # see _step/skips.py
    shared: SharedScalars | None = None
    refusal: str | None = None  # why no step may be taken now
    has_stepped: bool = False
    checked_keys: int = 0  # how many the groups had when none was another class's
    own_state: Any = None  # the dict, which others may swap for a time
    template: Template | None = None  # while a distributed checkpoint may fill the state
    loans: Loans = field(default_factory=Loans)
    graphs: GraphMemory = field(default_factory=GraphMemory)
    homes: list[Any] = field(default_factory=list)  # of the gradients that are offloaded
    backward: Any = None  # the handle, while parameters are stepped in backward

    def refuse_while_blocked(self, but: str | None = None) -> None:
        if self.refusal and self.refusal != but:
            raise RuntimeError(self.refusal)

    def refuse_to_save_averages(self) -> None:
        if self.refusal == HOLDS_AVERAGES:
            raise RuntimeError(
                f"{HOLDS_AVERAGES}, so a checkpoint would lose the trained weights; save outside it"
            )
