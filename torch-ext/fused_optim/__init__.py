"""Fused AdamW, selective Adam and Adan for CUDA and the CPU."""

from . import _fake, compat  # noqa: F401  (_fake registers the ops' fake implementations)
from ._adam import Adam, AdamW, fused_adamw
from ._adan import Adan, adan
from ._norm import grad_norm
from ._selective import SelectiveAdam, selective_adam

__all__ = [
    "Adam",
    "AdamW",
    "Adan",
    "SelectiveAdam",
    "adan",
    "compat",
    "fused_adamw",
    "grad_norm",
    "selective_adam",
]
