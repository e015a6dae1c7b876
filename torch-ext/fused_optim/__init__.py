"""Fused optimizers for CUDA and the CPU: AdamW, Muon, selective Adam and others."""

from . import _name, compat
from ._name import _new_optimizer  # noqa: F401 (pickles look for it here)
from ._step.norm import grad_norm
from ._trainer.arguments import for_trainer
from .optimizers.adafactor import Adafactor
from .optimizers.adagrad import Adagrad
from .optimizers.adam import Adam, AdamW, fused_adamw
from .optimizers.adan import Adan, adan
from .optimizers.ademamix import AdEMAMix
from .optimizers.came import CAME
from .optimizers.lamb import Lamb
from .optimizers.lion import Lion
from .optimizers.muon import Muon
from .optimizers.prodigy import Prodigy
from .optimizers.radam import RAdam
from .optimizers.rmsprop import RMSprop
from .optimizers.schedule_free import AdamWScheduleFree
from .optimizers.selective_adam import SelectiveAdam, selective_adam
from .optimizers.sgd import SGD

__all__ = [
    "SGD",
    "CAME",
    "AdEMAMix",
    "Adafactor",
    "Adagrad",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adan",
    "Lamb",
    "Lion",
    "Muon",
    "SelectiveAdam",
    "adan",
    "compat",
    "for_trainer",
    "fused_adamw",
    "grad_norm",
    "selective_adam",
]

_name.claim(__name__)
