"""Hyperparameters in the form that the ops take. It mirrors csrc/core/job.h."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Union

from torch import Tensor

Number = Union[float, Tensor]

MAXIMIZE = 1 << 0
DECOUPLED_DECAY = 1 << 1
AMSGRAD = 1 << 2
SKIP_ZERO_GRADS = 1 << 3
SKIP_NONFINITE = 1 << 4
STOCHASTIC = 1 << 5
MASTER_WEIGHTS = 1 << 6
BFLOAT16_STATES = 1 << 7
INT8_STATES = 1 << 8
NO_BIAS_CORRECTION = 1 << 9
PER_ROW_STEPS = 1 << 10
GIVEN_STEP = 1 << 11
GIVEN_CORRECTIONS = 1 << 12


def flag(bit: int, enabled: object) -> int:
    return bit if enabled else 0


def signed_seed(seed: int) -> int:
    """The ops take signed integers, and torch.initial_seed() is unsigned."""
    return seed - 2**64 if seed >= 2**63 else seed


class Settings(NamedTuple):
    """A group's hyperparameters but its learning rate."""

    flags: int
    seed: int = 0
    beta1: Number = 0.0
    beta2: Number = 0.0
    beta3: Number = 0.0
    eps: Number = 0.0
    weight_decay: Number = 0.0
    max_grad_norm: float = 0.0
    step: Number = 1.0
    bias_correction1: float = 1.0
    bias_correction2: float = 1.0
    bias_correction3_sqrt: float = 1.0


# The fields from here on are numbers.
FIRST_NUMBER = 2


class Groups(NamedTuple):
    """Divides a list of parameters. Groups with equal settings share a row of them."""

    sizes: Sequence[int]
    rows: Sequence[int]
    lrs: Sequence[Number]
    settings: Sequence[Settings]


def one_group(size: int, lr: Number, settings: Settings) -> Groups:
    return Groups([size], [0], [lr], [settings])
