"""Moves gradients between a GPU and their homes, beside backward.

`.grad` is right at every moment. It changes only when a copy *lands*: backward's stream waits for
the copy, whose target then takes the place of its source. Autograd does the adding itself, on the
GPU if the old gradient was fetched in time, and otherwise through the link.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._state import pinned
from .._torch_internals import at_end_of_backward, backward_id, version_of
from .home import Home

# What may be on its way in each direction. It must hold a few gradients, to keep the link busy.
WINDOW_BYTES = 256 << 20
_MOST_AHEAD = 8


@dataclass(eq=False)
class _Copy:
    home: Home
    source: Tensor
    target: Tensor
    version: int  # of the source
    done: Any
    stream: Any  # whose memory it uses on the GPU


def _bytes_of(copies: deque[_Copy]) -> int:
    return sum(copy.source.nbytes for copy in copies)


class Traffic:
    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, torch.get_device_module(device)
        self._up, self._down = self._api.Stream(), self._api.Stream()
        self._lock = threading.RLock()  # a backward may end on another thread
        self._backward = -1
        self._last: Home | None = None
        # Gradients on the GPU that are to go down, each with the stream that made it.
        self._due: dict[Home, Any] = {}
        self._sent, self._fetched = deque[_Copy](), deque[_Copy]()
        # What `.grad` was before it was fetched. A sum goes back into that very tensor.
        self._vacated: dict[Home, Tensor] = {}

    def on_gradient(self, home: Home) -> None:
        with self._lock:
            # A reentrant checkpoint runs a backward of its own.
            if self._backward != backward_id():
                self._distrust_copies()
                self._backward, self._last = backward_id(), None
                at_end_of_backward(self._finish)
            # This one waits for the next, so that all its hooks have run.
            self._due.pop(home, None)
            self._send_due()
            self._due[home] = self._api.current_stream(self._device)
            if self._last is not None:
                self._last.successor = weakref.ref(home)
            self._last = home
            self._fetch_after(home)

    def _start(self, link: Any, stream: Any, home: Home, target: Tensor) -> _Copy:
        source, memory = home.param.grad, home.memory
        assert source is not None and memory is not None
        link.wait_stream(stream)
        # As a tensor of the CPU, the memory is copied by an engine that backward does not use.
        to, origin = (memory, source) if link is self._down else (target, memory)
        with self._api.stream(link), torch.no_grad():
            to.copy_(origin, non_blocking=True)
        return _Copy(home, source, target, version_of(source), link.record_event(), stream)

    def _wait_for(self, copy: _Copy) -> None:
        copy.stream.wait_event(copy.done)
        self._api.current_stream(self._device).wait_event(copy.done)

    def _land(self, copy: _Copy) -> bool:
        """False if the gradient has changed since the copy began."""
        self._wait_for(copy)
        param = copy.home.param
        if is_current := param.grad is copy.source and version_of(copy.source) == copy.version:
            param.grad = copy.target
        return is_current

    def _send_due(self) -> None:
        while self._due:
            home, stream = self._due.popitem()
            grad, gpu, room = (
                home.param.grad,
                pinned.gpu_of(home.param),
                self._vacated.pop(home, None),
            )
            if gpu is None or grad is None or not home.may_move(grad):
                continue
            # A second gradient in one backward has overtaken the copy of the first.
            for copy in [own for own in self._sent if own.home is home]:
                self._wait_for(copy)
                self._sent.remove(copy)
                room = copy.target
            target = room if room is not None and home.holds(room) else home.room_for(grad, gpu)
            self._sent.append(self._start(self._down, stream, home, target))
            while len(self._sent) > 1 and _bytes_of(self._sent) > WINDOW_BYTES:
                self._land(self._sent.popleft())

    def _fetch_after(self, home: Home) -> None:
        """The order of the last backward tells which old gradients will be needed next."""
        stream, coming = self._api.current_stream(self._device), list[Home]()
        room, ahead = WINDOW_BYTES, home.successor and home.successor()
        while ahead and ahead not in (home, *coming) and len(coming) < _MOST_AHEAD:
            if not ahead.holds(ahead.param.grad) or (room := room - ahead.param.nbytes) < 0:
                break
            coming.append(ahead)
            ahead = ahead.successor and ahead.successor()
        while self._fetched and self._fetched[0].home not in coming[:1]:
            self._wait_for(self._fetched.popleft())
        for own in coming[len(self._fetched) :]:
            target = torch.empty_like(own.param.grad)  # type: ignore[arg-type]
            self._fetched.append(self._start(self._up, stream, own, target))
        if self._fetched and self._land(copy := self._fetched.popleft()):
            copy.home.claim(copy.target)
            self._vacated[copy.home], self._due[copy.home] = copy.source, stream

    def _distrust_copies(self) -> None:
        """A backward that fails calls no hook, and its gradients may have been edited since."""
        for copy in (*self._sent, *self._fetched):
            self._wait_for(copy)
        self._due.update({copy.home: copy.stream for copy in self._sent})
        for held in (self._sent, self._fetched, self._vacated):
            held.clear()

    def _finish(self) -> None:
        with self._lock:
            self._send_due()
            while self._sent:
                self._land(self._sent.popleft())
            self._distrust_copies()
            self._backward, self._last = -1, None


traffic_of = functools.cache(Traffic)
