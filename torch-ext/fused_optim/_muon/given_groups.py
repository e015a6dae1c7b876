"""Sorts a group that comes without its model, by shapes and by names where it has any."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._types import Group
from . import names
from .model_groups import GROUPS, is_padded_vector, refuse_fsdp1

# The widest filters in use, such as wav2vec 2.0's. Real experts are larger in both directions.
_WIDEST_FILTER = 128


def is_unsorted(group: Any) -> bool:
    """Whether its maker has left open how it is to be stepped."""
    return isinstance(group, dict) and not group.keys() & {"use_muon", "matrices", "split"}


def _kind(name: str, param: Tensor, goes_by_shape: bool) -> str:
    role = names.plain_name(name).rpartition(".")[2]
    is_padded = goes_by_shape and is_padded_vector(param) and role != "weight"
    if param.dim() < 2 or is_padded or "bias" in role:
        return "vectors"
    is_filter = param.dim() > 2 and role == "weight"
    if (goes_by_shape and param.is_complex()) or (names.is_table(name) and not is_filter):
        return "embeddings"
    is_stack = param.dim() == 3 and ("expert" in name or min(param.shape[1:]) > _WIDEST_FILTER)
    # Filters stay with the matrices, since a trainer may count on the number of its groups.
    return "experts" if is_stack else "matrices"


def _kinds(params: Sequence[Tensor], own_names: Sequence[str]) -> list[str]:
    # Matrices alone are what torch's Muon takes, and its checkpoints have them in one group.
    goes_by_shape = any(param.dim() != 2 for param in params)
    kinds = [_kind(name, param, goes_by_shape) for name, param in zip(own_names, params)]
    layers = {i: names.layer_of(own_names[i]) for i, kind in enumerate(kinds) if kind != "vectors"}
    ends = names.end_layers(layers.values())
    return ["embeddings" if layers.get(i) in ends else kind for i, kind in enumerate(kinds)]


def sorted_parts(
    group: Group, params: Sequence[Tensor], param_names: Sequence[Any] | None
) -> list[Group]:
    """New groups with the options of `group`, which together have its parameters."""
    refuse_fsdp1("params", params)
    if param_names and len(param_names) != len(params):
        raise ValueError(f"param_names: expected {len(params)}, got {len(param_names)}")
    kinds = _kinds(params, list(map(str, param_names or [""] * len(params))))
    if "weight_decay" in group:  # it holds for the vectors too
        kinds = ["embeddings" if kind == "vectors" else kind for kind in kinds]

    parts: list[Group] = []
    for kind in (own for own in GROUPS if own in kinds):
        members = [index for index, own in enumerate(kinds) if own == kind]
        part = {**GROUPS[kind], **group, "params": [params[index] for index in members]}
        if param_names:
            part["param_names"] = [param_names[index] for index in members]
        if kind == "matrices" and any(param.dim() > 2 for param in part["params"]):
            part["matrices"] = "flatten"
        if parts and "name" in group:  # Lightning's monitor refuses two groups of one name
            part["name"] = f"{group['name']}/{kind}"
        parts.append(part)
    return parts or [group]
