"""What the functions share: they step lists of tensors that their caller keeps."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .. import _dtensor
from .._options import check_seed
from .._types import Group, Rounding
from .columns import has_dtensors, step_columns
from .request import Columns, Request, name_in_lists


def expect_tensors(name: str, items: Iterable[object]) -> None:
    for index, item in enumerate(items):
        if not isinstance(item, Tensor):
            raise TypeError(f"{name}[{index}]: expected a tensor, got {type(item).__name__}")


def expect_list(name: str, items: Any) -> None:
    if not isinstance(items, (list, tuple)):
        raise TypeError(f"{name}: expected a list of tensors, got {type(items).__name__}")
    if not all(issubclass(kind, Tensor) for kind in set(map(type, items))):
        expect_tensors(name, items)


def refuse_negative(name: str, value: Any) -> None:
    """For what the library lets be negative or NaN. A tensor on a GPU is not read."""
    is_readable = isinstance(value, Tensor) and value.is_cpu and not torch.compiler.is_compiling()
    is_number = isinstance(value, (float, Real)) or (
        is_readable and value.numel() == 1 and not value.is_complex()
    )
    if is_number and value < 0:
        raise RuntimeError(f"{name}: expected a number >= 0, got {float(value)}")


def step_lists(
    rule: str,
    columns: Columns,
    groups: Sequence[Group],
    rounding: Rounding,
    seed: int,
    **controls: Any,
) -> None:
    """`groups` divide the columns by the lengths of their "params". See `Request` for the rest."""
    params = columns["param"]
    for key, items in columns.items():
        name = name_in_lists(key, 0).removesuffix("[0]")
        expect_list(name, items)
        if len(items) != len(params):
            raise ValueError(f"{name}: expected length {len(params)} like params, got {len(items)}")
    if not params:
        return
    check_seed(seed)
    groups = [{**group, "rounding": rounding, "seed": seed} for group in groups]
    request = Request(rule, groups, **controls)
    is_sharded = has_dtensors(request, *columns.values())
    if is_sharded:
        columns = {**columns, "grad": _dtensor.align_grads(params, columns["grad"], name_in_lists)}
    step_columns(request, columns, is_sharded)
    if is_sharded and not torch.compiler.is_compiling():
        increment_version(params)
