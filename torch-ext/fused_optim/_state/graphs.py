"""The memory that captured steps write. A CUDA graph knows only its addresses."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from .._torch_internals import local
from .._types import Entry
from .storage import tensors_in


def graph_refusal(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what}, but a captured CUDA graph would go on with the old state; "
        "delete the graph, call optimizer.forget_graphs(), and capture again afterwards"
    )


class GraphMemory:
    def __init__(self) -> None:
        # Storages, because a tensor can be given other memory.
        self._held: dict[Tensor, set[Any]] = {}

    def __contains__(self, param: Tensor) -> bool:
        return param in self._held

    def __bool__(self) -> bool:
        return bool(self._held)

    def hold(self, params: Iterable[Tensor], state: Mapping[Tensor, Entry], unscales: bool) -> None:
        """A step that unscales writes the gradients too."""
        for param in params:
            if tensors := tensors_in([state.get(param)]):
                written = [*tensors, param, param.grad if unscales else None]
                dense = (t for t in written if t is not None and not t.is_sparse)
                self._held.setdefault(param, set()).update(
                    local(t).untyped_storage() for t in dense
                )
