"""Makes missing state, and brings live state in line with options that have changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from .._options import check_group
from .._rules import AVERAGE, BLOCK_LAYOUT, RESIDUAL, STEP, Rule
from .._types import Entry, Group, Namer
from . import format_1, pinned
from .conversion import Conversion, checked, is_packed, moments_in
from .graphs import GraphMemory, graph_refusal
from .layout import Layout, explaining_shortage, is_16_bit, pinned_bytes, row_square_dtype


def has_own_state(entry: Mapping[str, object] | None, rule: Rule) -> bool:
    """A wrapper may have put its own entries there before the first step."""
    return entry is not None and any(entry.get(key) is not None for key in rule.state_keys)


def _moments_fit(entry: Entry, param: Tensor, layout: Layout) -> bool:
    found = moments_in(entry, layout.rule)
    if any(state not in found for state in layout.moments):
        return False
    if is_packed(entry):
        is_live = all(getattr(entry.get(state.scales), "ndim", 0) == 1 for state in found)
        return layout.is_packed and is_live and getattr(entry[BLOCK_LAYOUT], "is_cpu", False)
    for state in found:
        dtype = getattr(entry[state.key], "dtype", param.dtype)
        dims = getattr(entry[state.key], "ndim", 0)
        if state == layout.row_squares:
            if dims > 1 or dtype != row_square_dtype(param):
                return False
            continue
        if state.per_row_with and (
            dims < param.dim() or dtype != getattr(entry[found[0].key], "dtype", dtype)
        ):
            return False
        wanted = layout.moment_dtype(param, dtype)
        # A dtype that no option explains is left for the step to refuse.
        if dtype != wanted and (is_16_bit(dtype) or wanted != param.dtype or layout.state_dtype):
            return False
    return True


def fits(entry: Entry, param: Tensor, layout: Layout) -> bool:
    """Whether the entry has the layout's keys and dtypes. The step checks the rest."""
    needed = [
        STEP,
        *[AVERAGE] * layout.averages,
        *([layout.row_steps.key] if layout.row_steps else []),
    ]
    return (
        all(entry.get(key) is not None for key in needed)
        and (layout.master_weights if RESIDUAL in entry else not layout.has_residual(param))
        and not format_1.is_format_1(entry)
        and _moments_fit(entry, param, layout)
        and not layout.misplaced(entry, param)
    )


def _was_widened(entry: Entry, param: Tensor, layout: Layout) -> bool:
    """Whether only the parameter has changed, as when a 16-bit model is evaluated in float32."""
    dtypes = (torch.bfloat16, torch.float16) if layout.state_dtype is None else ()
    earlier = (torch.empty(param.shape, dtype=dtype, device="meta") for dtype in dtypes)
    return not is_16_bit(param.dtype) and any(fits(entry, own, layout) for own in earlier)


class Fitter:
    def __init__(
        self, rule: Rule, adopt: Callable[[Entry, Group], Entry], graphs: GraphMemory
    ) -> None:
        """`adopt` gives an entry from another library this class's keys."""
        self.rule, self.adopt, self.graphs = rule, adopt, graphs

    def for_step(
        self,
        groups: Sequence[Group],
        state: Mapping[Tensor, Entry],
        name: Namer,
        is_due: Callable[[Tensor], bool] | None = None,
    ) -> dict[Tensor, Entry]:
        """New entries for those that are due, and whose state is missing or does not fit."""

        def takes_part(param: Tensor) -> bool:
            return param.grad is not None or AVERAGE in state.get(param, {})

        unfit = list(self._unfit(groups, state, is_due or takes_part))
        if unfit and pinned.is_capturing():
            raise RuntimeError(
                "a CUDA graph would make new state at every replay: take one step before capturing"
            )
        for position, param, _, layout in unfit:
            entry, rows = state.get(param, {}), layout.row_steps
            # Code that rebuilds the state may have lost it, and a guess would be silently wrong.
            if rows and has_own_state(entry, self.rule) and rows.key not in entry:
                subject = name("param", position)
                raise ValueError(f"{subject}: expected the state {rows.key!r}, got {list(entry)}")
        new = [{**g, "params": [p]} for _, p, g, own in unfit if own.offloads and not state.get(p)]
        with explaining_shortage(self.rule, groups):
            if new:
                pinned.expect_available(pinned_bytes(self.rule, new))
            return {
                param: self._fit(state.get(param, {}), param, group, layout, name, position)
                for position, param, group, layout in unfit
            }

    def in_place(self, groups: Sequence[Group], state: dict[Tensor, Entry], name: Namer) -> None:
        """Converts the state that there is, one parameter at a time."""
        with explaining_shortage(self.rule, groups):
            for position, param, group, layout in self._unfit(groups, state, lambda _: True):
                entry = state.get(param, {})
                if has_own_state(entry, self.rule) and not _was_widened(entry, param, layout):
                    state[param] = self._fit(entry, param, group, layout, name, position)

    def _unfit(
        self,
        groups: Sequence[Group],
        state: Mapping[Tensor, Entry],
        is_due: Callable[[Tensor], bool],
    ) -> Iterator[tuple[int, Tensor, Group, Layout]]:
        position = -1
        for group in groups:
            layout = Layout(self.rule, group)
            for param in group["params"]:
                position += 1
                if is_due(param) and not fits(state.get(param, {}), param, layout):
                    yield position, param, group, layout

    @torch.no_grad()
    def _fit(
        self, entry: Entry, param: Tensor, group: Group, layout: Layout, name: Namer, position: int
    ) -> Entry:
        if param in self.graphs:
            raise graph_refusal(f"{name('param', position)} needs another state for its options")
        try:
            if not has_own_state(entry, self.rule):
                return {**entry, **layout.create(param)}
            check_group(self.rule, group, is_new=False)
            layout.moment_dtype(param)
            pinned.wait_for_steps()
            entry = checked(self.adopt(entry, group), param, layout.rule)
            return layout.settled(Conversion(param, layout, lambda _: True).convert(entry), param)
        except ValueError as error:
            raise ValueError(f"{name('param', position)}: {error}") from None
