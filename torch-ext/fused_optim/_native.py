"""The one place that calls the step ops. They do the validation that concerns tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from . import _dtensor
from ._loan import call_lent
from ._settings import (
    BFLOAT16_STATES,
    FIRST_NUMBER,
    INT8_STATES,
    STOCHASTIC,
    Groups,
    Number,
    Settings,
)

_NOISY = STOCHASTIC | BFLOAT16_STATES | INT8_STATES


class Operands(NamedTuple):
    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    states: Sequence[Tensor]  # those of the first parameter, then those of the second, ...
    steps: Sequence[Tensor]
    masks: Sequence[Tensor] = ()
    noise_ids: Sequence[int] = ()  # empty for the parameters' indices
    has_dtensors: bool = False


def expect_tensors(name: str, items: Iterable[object]) -> None:
    for index, item in enumerate(items):
        if not isinstance(item, Tensor):
            raise TypeError(f"{name}[{index}]: expected a tensor, got {type(item).__name__}")


def expect_list(name: str, items: object) -> None:
    if not isinstance(items, (list, tuple)):
        raise TypeError(f"{name}: expected a list of tensors, got {type(items).__name__}")


def operands_from_lists(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    states: dict[str, Sequence[Tensor]],
    steps: Sequence[Tensor] | None,
    mask: Tensor | None = None,
) -> Operands:
    """From the functions' arguments: a list for each kind of tensor."""
    lists = {"params": params, "grads": grads, **states}
    if steps is not None:
        lists["state_steps"] = steps
    for name, items in lists.items():
        expect_list(name, items)
        if len(items) != len(params):
            raise ValueError(f"{name}: expected length {len(params)} like params, got {len(items)}")
        if not all(issubclass(kind, Tensor) for kind in set(map(type, items))):
            expect_tensors(name, items)
    flat = [state for own in zip(*states.values()) for state in own]
    operands = Operands(params, grads, flat, steps or [], [] if mask is None else [mask])
    if not any(
        _dtensor.has_dtensors(set(map(type, items))) for items in [*lists.values(), operands.masks]
    ):
        return operands
    for name, items in states.items():
        _dtensor.expect_placed_alike(name, items, params)
    operands = operands._replace(steps=_dtensor.local_tensors(operands.steps), has_dtensors=True)
    return operands._replace(grads=_dtensor.align_grads(params, grads))


def _localize(operands: Operands, groups: Groups, by_rows: bool) -> Operands:
    params = operands.params
    noise_ids = operands.noise_ids
    if any(settings.flags & _NOISY for settings in groups.settings):
        noise_ids = _dtensor.noise_ids(params, noise_ids or range(len(params)))
    return Operands(
        _dtensor.local_tensors(params),
        _dtensor.local_tensors(operands.grads),
        _dtensor.local_tensors(operands.states),
        operands.steps,
        _dtensor.local_masks(params, operands.masks) if by_rows else (),
        noise_ids,
    )


def _split_numbers(groups: Groups) -> tuple[list[Any], list[Tensor], list[int]]:
    """All numbers in one list, with the tensors among them taken out, and those tensors' places."""
    numbers: list[Any] = list(groups.lrs)
    for settings in groups.settings:
        numbers += settings[FIRST_NUMBER:]
    tensors, places = [], []
    if not set(map(type, numbers)) <= {float, int}:
        names = ["lr"] * len(groups.lrs) + list(Settings._fields[FIRST_NUMBER:]) * len(
            groups.settings
        )
        for place, number in enumerate(numbers):
            if isinstance(number, Tensor):
                tensors.append(number)
                places.append(place)
                numbers[place] = 0.0
            elif not isinstance(number, (float, int, Real)):
                raise TypeError(
                    f"{names[place]}: expected a number or a tensor, got {type(number).__name__}"
                )
    return numbers, [_dtensor.local(tensor) for tensor in tensors], places


def as_tensor(name: str, value: Number | None) -> Tensor | None:
    if value is None or type(value) is Tensor:
        return value
    if isinstance(value, Tensor):
        return _dtensor.whole(value)
    if not isinstance(value, (float, int)):
        raise TypeError(f"{name}: expected a number or a tensor, got {type(value).__name__}")
    return torch.tensor(value, dtype=torch.float64, device="cpu")


def run_step(
    op: Any,
    operands: Operands,
    groups: Groups,
    *,
    by_rows: bool = False,
    grad_scale: Number | None = None,
    found_inf: Number | None = None,
    grad_norm: Tensor | None = None,
) -> None:
    """DTensor gradients must be placed like their parameters."""
    params = operands.params
    if not params:
        return
    if operands.has_dtensors:
        operands = _localize(operands, groups, by_rows)
    numbers, number_tensors, number_places = _split_numbers(groups)
    scale = as_tensor("grad_scale", grad_scale)
    # GradScaler passes the int 0 when there are no gradients to check.
    skip = (
        None if isinstance(found_inf, int) and found_inf == 0 else as_tensor("found_inf", found_inf)
    )

    lists: list[Sequence[Any]] = [
        operands.params,
        operands.grads,
        operands.states,
        operands.steps,
        groups.sizes,
        groups.rows,
        numbers[: len(groups.lrs)],
        numbers[len(groups.lrs) :],
        [settings.flags for settings in groups.settings],
        [settings.seed for settings in groups.settings],
        number_tensors,
        number_places,
        operands.noise_ids,
        operands.masks,
    ]
    controls = (scale, skip, grad_norm)
    if torch.compiler.is_compiling():
        with torch.no_grad():
            op(*lists, *controls)
        return

    if not call_lent(op, lists, controls):
        try:
            op(*lists, *controls)
        except RuntimeError:
            # Autograd can leave a gradient lazily conjugated, which torch refuses to pass on.
            if scale is not None or not any(g.is_conj() or g.is_neg() for g in operands.grads):
                raise
            resolved = [grad.resolve_conj().resolve_neg() for grad in operands.grads]
            op(operands.params, resolved, *lists[2:], *controls)
    increment_version(params)
    if operands.has_dtensors:
        increment_version(operands.params)
