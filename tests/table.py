"""The optimizers that every test in contract/ runs on.

Each exported class has a row by itself. `_VARIANTS` adds options under which a rule has other
states.
"""

import inspect
from typing import ClassVar, NamedTuple

import pytest
import torch
from support import (
    BF16,
    FORMATS,
    PRECISIONS,
    make_params,
    optim,
    private_module,
)


class MuonOfAnyShape(optim.Muon):
    """The tests step vectors and scalars too. This takes them as matrices of one column."""

    GROUP: ClassVar = {"matrices": "flatten", "adjust_lr_fn": "original"}

    def add_param_group(self, group):
        super().add_param_group({**self.GROUP, **group})


class MuonAsAdamW(MuonOfAnyShape):
    GROUP: ClassVar = {"use_muon": False}


def _check_other_shapes(recipe, *arguments):
    if not MuonOfAnyShape.GROUP.items() <= recipe._asdict().items():
        _check_shape(recipe, *arguments)


_Recipe = private_module("_muon.recipe").Recipe
_check_shape, _Recipe.check_shape = _Recipe.check_shape, _check_other_shapes


class Row(NamedTuple):
    label: str
    cls: type
    options: dict

    def __call__(self, params, **options):
        return self.cls(params, **{**self.options, **options})

    def __repr__(self):
        return self.label

    @property
    def by_rows(self):
        return issubclass(self.cls, optim.SelectiveAdam)

    @property
    def is_elementwise(self):
        return self.cls is not MuonOfAnyShape

    @property
    def rule(self):
        return private_module("_rules").RULES[self.cls._rule_name]

    @property
    def adds_floats(self):
        """Devices, layouts and shardings add up in different orders. Caution only counts."""
        is_always = not (self.by_rows or self.rule._stage_option)
        return self.rule.first_stage in ("measure", "factor") and is_always

    @property
    def is_same_on_every_device(self):
        """A row's own bias correction takes expm1 in float32, which CUDA rounds in its own way."""
        is_per_row = self.options.get("bias_correction") == "per_row"
        return self.is_elementwise and not (self.adds_floats or is_per_row)

    def is_loose_on_a_gpu(self, options):
        """With 8-bit states, the rules that build on Adam approximate its arithmetic there."""
        kinds = optim.Adam, optim.SelectiveAdam, optim.AdEMAMix, optim.RAdam, MuonAsAdamW
        return issubclass(self.cls, kinds) and options.get("state_dtype") == torch.int8

    @property
    def states(self):
        """The rows of its rule's table that are in use."""
        optimizer = self(make_params("cpu", shapes=[(2, 3)]))
        (group,) = optimizer.param_groups
        return [state for state in optimizer._rule.of(group).states if state.is_used_by(group)]

    @property
    def moments(self):
        return [state.key for state in self.states if state.is_moment]


def _usual_options(cls):
    """With these a class follows `lr`, and no clip ties one tensor's step to the others'."""
    defaults = {key: own.default for key, own in inspect.signature(cls).parameters.items()}
    unclipped = {"max_grad_norm": None} if defaults["max_grad_norm"] else {}
    rate = {} if isinstance(defaults["lr"], float) else {"lr": 1e-3}
    rate = {"lr": 1e-3, "d0": 1.0} if "d0" in defaults else rate
    return {**cls._trainer_defaults, **unclipped, **rate}


_VARIANTS = [
    Row("AMSGrad", optim.AdamW, {"amsgrad": True}),
    Row("CautiousAdamW", optim.AdamW, {"caution": True, "cautious_decay": True}),
    Row("CentredRMSprop", optim.RMSprop, {"centered": True}),
    Row("MomentumSGD", optim.SGD, {"momentum": 0.9}),
    Row("MuonAsAdamW", MuonAsAdamW, {}),
    Row("NorMuon", MuonOfAnyShape, {"normuon_beta": 0.95}),
    Row("NoFirstMoment", optim.AdamW, {"betas": (0.0, 0.99)}),
    Row("PerRowAdam", optim.SelectiveAdam, {"bias_correction": "per_row"}),
    Row("RowWiseAdam", optim.SelectiveAdam, {"second_moment": "per_row"}),
]
_EXPORTS = {name: getattr(optim, name) for name in optim.__all__} | {"Muon": MuonOfAnyShape}
CLASSES = [Row(k, cls, _usual_options(cls)) for k, cls in _EXPORTS.items() if isinstance(cls, type)]
ALL = CLASSES + _VARIANTS
DENSE = [row for row in ALL if not row.by_rows]
ELEMENTWISE = [row for row in DENSE if row.is_elementwise]
# A parameter's step does not depend on the others'.
SEPARABLE = [row for row in DENSE if not row.rule.shared_keys]
BY_LABEL = {row.label: row for row in ALL}
# For the tests of formats. At a rate of 0 these leave any weight alone, even an infinite one.
PLAIN = [BY_LABEL[name] for name in ("AdamW", "Adan", "Lion", "Muon", "SGD")]


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=repr)


def format_name(dtype, options):
    values = [key if value is True else str(value) for key, value in options.items()]
    return "-".join([str(dtype), *values]).replace("torch.", "")


def _some_formats(row, formats):
    """AdamW has every format. The others have the usual ones, and share out the rest."""
    usual = [(torch.float32, {}), (BF16, {}), (BF16, PRECISIONS["master_int8"])]
    rest = [own for own in formats if own not in usual]
    if row.label == "AdamW":
        return formats
    return [own for own in formats if own in usual] + rest[ALL.index(row) % 7 :: 7]


def each_format(rows, keep=lambda dtype, options: True, every=False):
    """Parametrizes `row`, `dtype` and `options`. With `every`, each row has each of its formats."""
    kept = [(row, [own for own in FORMATS if keep(*own)]) for row in rows]
    cases = [
        pytest.param(row, dtype, options, id=f"{row}-{format_name(dtype, options)}")
        for row, formats in kept
        for dtype, options in (formats if every else _some_formats(row, formats))
    ]
    return pytest.mark.parametrize(("row", "dtype", "options"), cases)


def is_packed(dtype, options):
    return options.get("state_dtype") == torch.int8
