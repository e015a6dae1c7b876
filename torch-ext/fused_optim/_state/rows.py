"""The state of a parameter that is made of another's rows, as in densification."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _dtensor
from .._rules import AVERAGE, BLOCK_LAYOUT, BLOCK_SIZE, RESIDUAL
from .._torch_internals import local, spec_of
from .._types import Entry
from . import blocks, master, saving
from .conversion import Conversion, checked, is_packed, moments_in
from .layout import Layout


def as_it_was(old: Tensor, entry: Entry, layout: Layout) -> Tensor:
    """`old`, or if its `data` has been resized, a stand-in with the shape that its state has."""
    keys = [key for state in layout.rule.moments for key in (state.codes, state.key)]
    shapes = [entry[key].shape for key in (*keys, AVERAGE) if entry.get(key) is not None]
    shapes += [entry[RESIDUAL].shape[:-1]] if RESIDUAL in entry else []
    if not shapes or shapes[0] == old.shape or spec_of(old) is not None:
        return old
    return old.new_empty(()).expand(shapes[0])


def checked_rows(rows: Any, old: Tensor, new: Tensor) -> Tensor:
    """`rows` as int64 on the parameters' device."""
    kinds = [(t.dim() > 0, t.shape[1:], t.dtype, local(t).device) for t in (old, new)]
    if kinds[0] != kinds[1] or old.dim() == 0 or (spec_of(old) is None) != (spec_of(new) is None):
        expected, got = (f"{list(t.shape)} of {t.dtype} on {t.device}" for t in (old, new))
        raise ValueError(f"new: expected rows like those of {expected}, got {got}")
    rows = torch.as_tensor(_dtensor.whole(rows), device=local(new).device)
    is_integer = rows.dtype in (torch.int8, torch.int16, torch.int32, torch.int64)
    if rows.shape != new.shape[:1] or not (is_integer or rows.numel() == 0):
        raise ValueError(
            f"rows: expected {len(new)} signed integers, one for each row of new, "
            f"got {rows.dtype} of shape {list(rows.shape)}"
        )
    rows = rows.long()
    if len(outside := rows[(rows < -1) | (rows >= len(old))]):
        raise ValueError(f"rows: expected -1 or a row below {len(old)}, got {int(outside[0])}")
    return rows


def _for_rows(flags: Tensor, like: Tensor) -> Tensor:
    return flags.view(-1, *[1] * (like.dim() - 1))


def _take(tensor: Tensor, rows: Tensor) -> Tensor:
    """Zeros for row -1."""
    if len(tensor) == 0:
        return tensor.new_zeros((len(rows), *tensor.shape[1:]))
    return tensor[rows].masked_fill_(_for_rows(rows < 0, tensor), 0)


def _take_packed(entry: Entry, old: Tensor, layout: Layout, rows: Tensor) -> Entry:
    """Rows of whole blocks keep their bits. Other rows are decoded, to be rounded once more."""
    moments, order = moments_in(entry, layout.rule), blocks.order_in(entry[BLOCK_LAYOUT], old)
    codes, scales = [entry[s.codes] for s in moments], [entry[s.scales] for s in moments]
    width = old.shape[1:].numel()
    if width % BLOCK_SIZE != 0 or order[0] != 0:
        values = blocks.unpack(layout.rule, codes, scales, order, BLOCK_SIZE)
        return {state.key: _take(own, rows.cpu()) for state, own in zip(moments, values)}
    taken = {BLOCK_LAYOUT: blocks.new_layout(order, len(rows) * width)}
    for state, own_codes, own_scales in zip(moments, codes, scales):
        taken[state.codes] = _take(own_codes, rows)
        taken[state.scales] = _take(own_scales.view(len(old), width // BLOCK_SIZE), rows).flatten()
    return taken


def _in_form(entry: Entry, param: Tensor, layout: Layout) -> Entry:
    entry = checked(entry, param, layout.rule)
    return Conversion(param, layout, may_keep=lambda _: True).convert(entry)


@torch.no_grad()
def state_for(
    new: Tensor, old: Tensor, entry: Entry, layout: Layout, rows: Tensor, has_old_weights: bool
) -> Entry:
    """`entry` is that of `old`, and stays as it is. Rows may change ranks, so all are gathered."""
    rule = layout.rule
    if spec_of(old) is not None:
        saved = saving.save_entry(entry, old, rule)
        entry = {k: _dtensor.whole(v) if k in rule.state_keys else v for k, v in saved.items()}
    old, weights = _dtensor.whole(old), _dtensor.whole(new)
    entry = _in_form(entry, old, layout)

    packed = [BLOCK_LAYOUT, *(key for s in rule.moments for key in (s.codes, s.scales))]
    taken = {
        key: _take(value, rows) if key in rule.sharded_keys else value
        for key, value in entry.items()
        if key not in packed
    }
    if is_packed(entry):
        taken.update(_take_packed(entry, old, layout, rows))
    if RESIDUAL in taken and has_old_weights:
        # A residual belongs to its weight, which a split may have moved.
        taken[RESIDUAL].masked_fill_((weights != _take(old, rows)).unsqueeze(-1), 0)
    if AVERAGE in taken:
        fresh = master.exact_weight(weights, None)
        taken[AVERAGE] = torch.where(_for_rows(rows < 0, fresh), fresh, taken[AVERAGE])
    if spec_of(new) is not None:
        taken = saving.save_entry(_in_form(taken, weights, layout), weights, rule)
    return _in_form(taken, new, layout)
