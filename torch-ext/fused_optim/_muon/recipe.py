"""The options of a Muon group that say what its matrices are, and how they are orthogonalised."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .._options import plain
from .._rules import RECIPE_KEYS, RULES, count_long_sides

Triple = tuple[float, float, float]
Shape = tuple[int, ...]
_Refusal = Callable[[str, str, Any], ValueError]

_LR_RATIOS = {
    None: lambda h, w: math.sqrt(max(1, h / w)),
    "original": lambda h, w: math.sqrt(max(1, h / w)),
    "match_rms_adamw": lambda h, w: 0.2 * math.sqrt(max(h, w)),
    "spectral_unclamped": lambda h, w: math.sqrt(h / w),
}
_MOST_STEPS = 99  # as in torch


class Recipe(NamedTuple):
    coefficients: tuple[Triple, ...]
    eps: float
    adjust_lr_fn: str | None
    matrices: str | None
    split: tuple[int, ...] | None
    normuon_beta: float | None

    def lr_ratio(self, height: int, width: int) -> float:
        return _LR_RATIOS[self.adjust_lr_fn](height, width)

    def batch_dims(self, shape: Sequence[int]) -> int:
        """How many leading dimensions count matrices."""
        return len(shape) - 2 if self.matrices == "batched" else 0

    def long_sides(self, shape: Sequence[int]) -> int:
        return count_long_sides(shape, self.matrices, self.split)

    def check_shape(self, shape: Sequence[int], name: Callable[[], str]) -> None:
        if len(shape) < 2:
            raise ValueError(
                f"{name()}: expected a matrix, got shape {list(shape)}; "
                "put it in a group with use_muon=False, as Muon.groups(model) does"
            )
        if len(shape) > 2 and self.matrices is None:
            raise ValueError(
                f"{name()}: expected a matrix, got shape {list(shape)}; give its group "
                "matrices='flatten' for filters, or matrices='batched' for experts"
            )
        rows = shape[self.batch_dims(shape)]
        if self.split and sum(self.split) != rows:
            raise ValueError(f"{name()}: expected {sum(self.split)} rows for its split, got {rows}")


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_triple(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and len(value) == 3 and all(map(_is_finite, value))


def _coefficients(given: Any, steps: Any, refusal: _Refusal) -> tuple[Triple, ...]:
    if _is_triple(given):
        if type(steps) is not int or not 0 <= steps <= _MOST_STEPS:
            raise refusal("ns_steps", f"an int from 0 to {_MOST_STEPS}", steps)
        given = [given] * steps
    elif not isinstance(given, (list, tuple)) or not given or not all(map(_is_triple, given)):
        raise refusal("ns_coefficients", "three numbers, or three for each iteration", given)
    return tuple((float(a), float(b), float(c)) for a, b, c in given)


def _in_python(value: Any) -> Any:
    """These options shape the work, so a tensor among them is read."""
    value = plain(value)
    if isinstance(value, (list, tuple)):
        return [_in_python(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def uses_muon(group: Mapping[str, Any]) -> bool:
    return RULES["muon"].of(group) is RULES["muon"]


def recipe_of(group: Mapping[str, Any], number: int) -> Recipe:
    def refusal(key: str, expected: str, value: Any) -> ValueError:
        return ValueError(f"{key} of group {number}: expected {expected}, got {value!r}")

    given, steps, eps, adjust_lr_fn, matrices, split = (
        _in_python(group.get(key)) for key in RECIPE_KEYS
    )
    if not _is_finite(eps) or eps < 0:
        raise refusal("eps", "a finite number >= 0", eps)
    if adjust_lr_fn not in list(_LR_RATIOS):
        raise refusal("adjust_lr_fn", f"one of {list(_LR_RATIOS)}", adjust_lr_fn)
    if matrices not in (None, "flatten", "batched"):
        raise refusal("matrices", "None, 'flatten' or 'batched'", matrices)
    if split is not None:
        if not (isinstance(split, list) and split and all(type(n) is int and n > 0 for n in split)):
            raise refusal("split", "a number of rows for each part", split)
        split = tuple(split)
    coefficients, beta = _coefficients(given, steps, refusal), _in_python(group.get("normuon_beta"))
    if not (beta is None or _is_finite(beta)):
        raise refusal("normuon_beta", "a number or None", beta)
    return Recipe(coefficients, float(eps), adjust_lr_fn, matrices, split, beta)
