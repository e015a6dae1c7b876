"""Hands an optimizer to transformers' Trainer, with the hyperparameters of its arguments."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._optimizer import FusedOptimizer
from .._options import plain
from .._rules import RULES, is_on
from .._types import Group
from ..optimizers.adam import AdamW
from ..optimizers.muon import Muon
from .backward import InBackward
from .loss import check_loss, groups_with_loss

# For an option of ours, the fields of TrainingArguments that make it up.
Fields = dict[str, tuple[str, ...]]

_BETAS = ("adam_beta1", "adam_beta2")
_DEFAULT_BETAS = (0.9, 0.999)  # of TrainingArguments
_FIELDS: Fields = {
    "lr": ("learning_rate",),
    "weight_decay": ("weight_decay",),
    **dict.fromkeys(("betas", "adamw_betas"), _BETAS),
    **dict.fromkeys(("eps", "adamw_eps"), ("adam_epsilon",)),
}


def for_trainer(
    args: Any,
    cls: type[FusedOptimizer] = AdamW,
    *,
    loss: nn.Module | Mapping[str, nn.Module] | None = None,
    step_in_backward: bool = False,
    max_param_grad_norm: float | None = None,
    **options: Any,
) -> tuple[Any, Mapping[str, Any]]:
    """The value for `optimizer_cls_and_kwargs` of transformers' `Trainer` and its subclasses.

    The learning rate, decay, betas and eps come from `args`, as far as `cls` has them, and are read
    when the Trainer builds the optimizer. Muon takes those betas and eps for its AdamW groups. Adan
    keeps its own three betas. The Trainer clips by `args.max_grad_norm`, as it always does.

    Args:
        args: the very object that the Trainer keeps: its `TrainingArguments`, or for `SFTTrainer`
            an `SFTConfig`. It is not changed.
        cls: one of this package's classes. Muon gets `Muon.groups` of the Trainer's model.
        loss: for sentence-transformers, which needs it: the trainer's loss, or its dict of losses.
            Their own parameters are then trained too, and `learning_rate_mapping` is honoured.
        step_in_backward: step each parameter in the last backward of a step, and free its gradient.
            The Trainer then has nothing to clip, so `args.max_grad_norm` must be 0.
        max_param_grad_norm: with `step_in_backward`, clip each gradient alone to this norm.
        **options: the other arguments of `cls`, and for Muon also `adamw` of `Muon.groups`. One
            that `args` sets is refused, and so is `max_grad_norm` unless that of `args` is 0.
    """
    if isinstance(options.get("adamw"), Iterator):  # each run of the Trainer reads it anew
        options["adamw"] = list(options["adamw"])
    keywords = _Keywords(args, cls, options)
    if max_param_grad_norm is not None and not step_in_backward:
        raise ValueError("max_param_grad_norm: expected step_in_backward=True beside it")
    in_backward = InBackward(args, plain(max_param_grad_norm)) if step_in_backward else None
    check_loss(args, loss)
    _check_for_another_optimizer(args, cls)
    given = dict(keywords)
    if issubclass(cls, Muon):
        given.pop("adamw", None)
    # The Trainer would find a bad option only after the model and the data have been prepared.
    inspect.signature(cls).bind([], **given)
    sample = cls([{"params": []}], **given)
    if in_backward:
        in_backward.check(sample)
    if "betas" in sample.defaults.keys() - given and _read(args, _BETAS) != _DEFAULT_BETAS:
        warnings.warn(
            f"{cls.__name__} does not use adam_beta1 and adam_beta2; "
            "pass its three `betas` to for_trainer",
            stacklevel=2,
        )
    build = _Builder(cls, args, loss, in_backward)
    if issubclass(cls, Muon):
        return _MuonFactory(cls, build), keywords
    if loss is None and in_backward is None:
        return cls, keywords
    return _TakesGroups, _Keywords(args, cls, {**options, "build": build})


@dataclass
class _Builder:
    cls: type[FusedOptimizer]
    args: Any = field(repr=False)
    loss: Any = field(repr=False)
    in_backward: InBackward | None = field(repr=False)

    def __call__(self, groups: list[Group], **options: Any) -> FusedOptimizer:
        if self.loss is not None:
            groups = groups_with_loss(groups, self.args, self.loss, issubclass(self.cls, Muon))
        optimizer = self.cls(groups, **options)
        if self.in_backward:
            self.in_backward.attach(optimizer)
        return optimizer


class _TakesGroups(Optimizer):
    """Only to a subclass of Optimizer does the Trainer give its groups."""

    def __new__(cls, groups: list[Group], *, build: _Builder, **options: Any) -> Any:
        return build(groups, **options)


class _Keywords(Mapping[str, Any]):
    """Follows `args`, because `Trainer.hyperparameter_search` edits them for each trial."""

    def __init__(self, args: Any, cls: type[FusedOptimizer], options: dict[str, Any]) -> None:
        if not hasattr(args, "learning_rate"):
            raise TypeError(f"args: expected TrainingArguments, got {type(args).__name__}")
        self._args, self._cls, self._options = args, cls, options
        self._fields = _fields_of(cls)
        for key in sorted(options.keys() & self._fields):
            instead = ", ".join(f"{name}=..." for name in self._fields[key])
            raise ValueError(
                f"{key}: the Trainer's arguments decide this; set TrainingArguments({instead})"
            )
        if "params" in options:
            raise ValueError(
                "params: the Trainer chooses them; for groups of your own, build the optimizer "
                "and pass Trainer(optimizers=(optimizer, None))"
            )

    def _now(self) -> dict[str, Any]:
        _refuse_what_deepspeed_breaks(self._args, self._cls, self._options)
        if is_on(self._options.get("max_grad_norm")) and (self._args.max_grad_norm or 0) > 0:
            raise ValueError(
                f"max_grad_norm: the Trainer would clip to {self._args.max_grad_norm} first; "
                "set the limit in TrainingArguments(max_grad_norm=...) alone, or set that to 0"
            )
        taken = {key: _read(self._args, fields) for key, fields in self._fields.items()}
        if 0 <= taken["lr"] < self._cls._trainer_lowest_lr:
            raise ValueError(
                f"learning_rate: {self._cls.__name__} finds its own rate and multiplies it by "
                f"{taken['lr']}, so it would not learn; set TrainingArguments(learning_rate=1.0)"
            )
        return {**self._cls._trainer_defaults, **taken, **self._options}

    def __getitem__(self, key: str) -> Any:
        return self._now()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._now())

    def __len__(self) -> int:
        return len(self._now())

    def __repr__(self) -> str:
        return repr(self._now())


class _MuonFactory:
    """Only to a factory does the Trainer show its model: it calls `factory()(model, **kwargs)`."""

    def __init__(self, cls: type[Muon], build: _Builder) -> None:
        self._cls, self._build = cls, build

    def __call__(self, model: Any = None, _: Any = None, *, adamw: Any = (), **options: Any) -> Any:
        """axolotl also passes its arguments, after the model."""
        if model is None:
            return self
        if not isinstance(model, nn.Module):
            raise TypeError(
                "Muon needs the model, which this version of transformers does not pass; upgrade "
                "it, or pass Trainer(optimizers=(Muon(Muon.groups(model), lr=...), None))"
            )
        groups = self._cls.groups(model, adamw=adamw)
        if not any(group.get("use_muon", True) for group in groups):
            raise ValueError(
                "Muon found no trainable hidden matrix, so AdamW would step everything; use AdamW, "
                "or FSDP2 if FSDP1 has flattened the matrices"
            )
        return self._build(groups, **options)


def _fields_of(cls: Any) -> Fields:
    if isinstance(cls, type) and issubclass(cls, FusedOptimizer):
        return {key: _FIELDS[key] for key in cls._trainer_options}
    raise TypeError(f"cls: expected one of this package's optimizer classes, got {cls!r}")


def _read(args: Any, fields: tuple[str, ...]) -> Any:
    # A YAML file may give an int, and Adam refuses betas that are not floats.
    values = tuple(float(getattr(args, name)) for name in fields)
    return values if len(values) > 1 else values[0]


def _check_for_another_optimizer(args: Any, cls: type) -> None:
    """A script that changes over may still ask for options, or for 8-bit states, in its old way."""
    if getattr(args, "optim_args", None):
        raise ValueError(
            f"optim_args: {cls.__name__} would not get {args.optim_args!r}; "
            "remove it, and pass those options to for_trainer"
        )
    chosen = getattr(args, "optim", "adamw_torch")
    if (name := getattr(chosen, "value", chosen)) not in ("adamw_torch", "adamw_torch_fused"):
        warnings.warn(
            f"{cls.__name__} takes the place of optim={name!r}, and gets none of its options",
            stacklevel=3,
        )


def _refuse_what_deepspeed_breaks(
    args: Any, cls: type[FusedOptimizer], options: Mapping[str, Any]
) -> None:
    plugin = getattr(args, "deepspeed_plugin", None)
    if plugin is None:
        return
    if "optimizer" in plugin.deepspeed_config:
        raise ValueError(
            f"the Trainer would build DeepSpeed's optimizer in place of {cls.__name__}; "
            "remove 'optimizer' from the DeepSpeed config"
        )
    rule = RULES[cls._rule_name]
    if options.get("offload_gradients"):
        raise ValueError("offload_gradients would move gradients that DeepSpeed keeps itself")
    if rule.needs_whole_rows(options) or rule.needs_whole_tensors(options):
        raise ValueError(f"{cls.__name__} needs the parameters' shapes, which DeepSpeed flattens")
    if any(state.kind == "weight" for state in rule.states):
        raise ValueError(f"{cls.__name__} sets the model's weights, and DeepSpeed gives it copies")
    for key in ("max_grad_norm", "skip_nonfinite"):
        if is_on(options.get(key)):
            raise ValueError(
                f"{key} would see one rank's part of the gradients under DeepSpeed; "
                "to clip, set 'gradient_clipping' in its config"
            )
    if options.get("ema_decay") is not None:
        raise ValueError(
            "ema_decay would average DeepSpeed's flat copies, and not the model's own weights"
        )
