"""Lets the AdamW half follow a scheduler that cycles the momentum.

OneCycleLR and CyclicLR write `betas` if an optimizer has that option, and otherwise `momentum`.
"""

from __future__ import annotations

from .._types import Group
from .recipe import uses_muon

# They leave this in each group. It tells their cycle from a warm-up that is for Muon alone.
CYCLE_KEY = "max_momentum"


def following_the_cycle(group: Group) -> Group:
    """The options to step a group with."""
    if CYCLE_KEY not in group or uses_muon(group):
        return group
    return {**group, "adamw_betas": (group["momentum"], group["adamw_betas"][1])}
