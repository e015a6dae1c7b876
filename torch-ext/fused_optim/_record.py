"""What an optimizer knows of its own run, beside its groups and its state."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ._state.graphs import GraphMemory
from ._state.loans import Loans
from ._state.template import Template
from ._types import Group


# torch.compile drops assignments to an optimizer's attributes, but not to those of this object.
@dataclass
class Record:
    # For each group, the options that it was given and that stay through a load.
    given: list[Group] = field(default_factory=list)
    gave_rounding: bool = False  # whether the constructor was given one
    grad_norm: Tensor | None = None
    skips: Tensor | None = None  # see _step/skips.py
    refusal: str | None = None  # why no step may be taken now
    has_stepped: bool = False
    checked_keys: int = 0  # how many the groups had when none was another class's
    own_state: Any = None  # the dict, which others may swap for a time
    template: Template | None = None  # while a distributed checkpoint may fill the state
    loans: Loans = field(default_factory=Loans)
    graphs: GraphMemory = field(default_factory=GraphMemory)
    backward: Any = None  # the handle, while parameters are stepped in backward
