"""Finds the parameter groups whose options are equal, so that they can share their settings."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from operator import itemgetter
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode, has_torch_function_unary

from ._checkpoint import Group

# Comparing beats hashing for many groups of few kinds.
_MANY_GROUPS, _FEW_KINDS = 32, 8


class _TensorCompared(Exception):
    pass


class _NoTensorCompared(TorchFunctionMode):
    """Comparing a tensor would wait for its device, and equal values need not stay equal."""

    def __torch_function__(self, *_: Any, **__: Any) -> NoReturn:
        raise _TensorCompared


def _rows_by_comparing(groups: Sequence[Group], keys: Sequence[str]) -> list[int] | None:
    options_of = itemgetter(*keys)
    kinds: list[Any] = []
    rows: list[int] = []
    with suppress(_TensorCompared), _NoTensorCompared():
        # A caller may have switched modes off.
        while has_torch_function_unary(None) and len(kinds) < _FEW_KINDS:
            kinds.append(options_of(groups[len(rows)]))
            with suppress(ValueError):  # at the first group of a new kind
                rows.extend(map(kinds.index, map(options_of, islice(groups, len(rows), None))))
                return rows
    return None


def _rows_by_hashing(groups: Sequence[Group], keys: Sequence[str]) -> list[int]:
    options = list(map(itemgetter(*keys), groups))
    seen: dict[Any, int] = {}
    try:
        return [seen.setdefault(key, len(seen)) for key in options]
    except TypeError:  # betas in a list
        seen.clear()
        place = keys.index("betas")
        flat = [(*key[:place], *key[place], *key[place + 1 :]) for key in options]
        return [seen.setdefault(key, len(seen)) for key in flat]


def distinct_groups(groups: list[Group], keys: Sequence[str]) -> tuple[list[int], list[Group]]:
    """For every group the index of its like, and one group for each set of values of `keys`."""
    if len(groups) == 1 or torch.compiler.is_compiling():
        return list(range(len(groups))), groups
    rows = _rows_by_comparing(groups, keys) if len(groups) > _MANY_GROUPS else None
    rows = rows or _rows_by_hashing(groups, keys)
    return rows, [groups[rows.index(row)] for row in range(len(set(rows)))]
