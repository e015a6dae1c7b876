"""The states of a step's parameters: creating the missing ones, and listing all for an op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._checkpoint import Entry
from ._layout import Layout
from ._settings import Groups


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized()) and torch.cuda.is_current_stream_capturing()


def _expand(layouts: list[Layout], groups: Groups) -> list[Layout]:
    """A layout for each parameter."""
    return [layouts[row] for row, size in zip(groups.rows, groups.sizes) for _ in range(size)]


def create_entries(
    params: Sequence[Tensor], entries: list[Any], layouts: list[Layout], groups: Groups
) -> dict[Tensor, Entry]:
    """Fills the gaps in `entries`, and returns what it made."""
    if is_capturing():
        raise RuntimeError(
            "a CUDA graph would zero new state at every replay: take one step before capturing"
        )
    created: dict[Tensor, Entry] = {}
    for index, (param, layout) in enumerate(zip(params, _expand(layouts, groups))):
        if not entries[index]:
            try:
                entries[index] = created[param] = layout.create(param)
            except ValueError as error:
                raise ValueError(f"params[{index}]: {error}") from None
    return created


def gather(
    params: Sequence[Tensor], entries: list[Entry], layouts: list[Layout], groups: Groups
) -> tuple[list[Tensor], list[Tensor]]:
    """The states and the step counters, as the ops take them."""
    try:
        steps = [entry["step"] for entry in entries]
        first = layouts[0]
        if all(layout == first for layout in layouts):
            residuals = (
                {p.dtype == torch.bfloat16 for p in params} if first.master_weights else {False}
            )
            if len(residuals) == 1:
                keys = first.keys(True in residuals)
                states = steps * len(keys)
                for place, key in enumerate(keys):
                    states[place :: len(keys)] = [entry[key] for entry in entries]
                return states, steps
        own = zip(params, entries, _expand(layouts, groups))
        return [
            entry[key] for p, entry, layout in own for key in layout.keys(layout.has_residual(p))
        ], steps
    except KeyError:
        for index, (param, entry, layout) in enumerate(
            zip(params, entries, _expand(layouts, groups))
        ):
            wanted = ["step", *layout.keys(layout.has_residual(param))]
            if not set(wanted) <= set(entry):
                raise ValueError(
                    f"params[{index}]: expected the state {wanted}, got {list(entry)}"
                ) from None
        raise
