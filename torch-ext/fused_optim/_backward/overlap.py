"""Lets backward go on while an offloaded bucket's state crosses the link."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The link idles while a step's short kernels wait, so they go before backward's."""
    return torch.cuda.Stream(device, priority=-1)


class Overlap:
    """Backward runs at most one bucket ahead, which bounds the gradients that are held."""

    def __init__(self) -> None:
        self._running: tuple[torch.cuda.Stream, torch.cuda.Event, list[Tensor | None]] | None = None

    @contextmanager
    def beside(self, stream: torch.cuda.Stream, grads: list[Tensor | None]) -> Iterator[None]:
        """Work inside follows what `stream` has so far, and may use `grads`, which it has made."""
        side = _side_stream(stream.device)
        side.wait_stream(stream)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            self.join()
            self._running = stream, side.record_event(), grads

    def join(self) -> None:
        """The gradients' own stream waits for their step, and so may reuse their memory."""
        if self._running:
            stream, stepped, _ = self._running
            stream.wait_event(stepped)
            self._running = None
