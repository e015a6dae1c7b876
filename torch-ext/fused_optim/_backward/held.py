"""Lets backward go on while an offloaded bucket's state crosses the link."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import increment_version


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The link idles while a step's short kernels wait, so they go before backward's."""
    return torch.cuda.Stream(device, priority=-1)


class HeldBucket:
    """A full bucket whose step is launched only when the next one is full too.

    The GPU lags behind the host, so there the step still runs beside the next bucket's backward.
    But backward's stream can at once be told to wait for it. A backward that fails calls no hook,
    and could otherwise leave a step running beside code that saves or loads the weights.
    """

    def __init__(self, params: list[Tensor], stream: torch.cuda.Stream | None) -> None:
        """`stream` has made the gradients."""
        self._params, self._grads = params, [param.grad for param in params]
        self._stream, self._ready = stream, stream.record_event() if stream else None
        # The rest of backward must take them for stepped, because it runs beside their step.
        increment_version(params)
        for param in params:
            param.grad = None

    def release(self) -> list[Tensor]:
        """The parameters, with their gradients again."""
        for param, grad in zip(self._params, self._grads):
            param.grad = grad
        return self._params

    @contextmanager
    def beside_backward(self) -> Iterator[None]:
        """Work inside waits only for the gradients. What backward launches later waits for it."""
        if self._stream is None or self._ready is None:
            yield
            return
        side = _side_stream(self._stream.device)
        side.wait_event(self._ready)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            self._stream.wait_stream(side)
