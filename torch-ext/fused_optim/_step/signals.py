"""Keeps Ctrl-C, or a handler that saves a checkpoint, out of the middle of a step."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_USUAL = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGALRM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


@contextmanager
def signals_held_back() -> Iterator[None]:
    """Python's handlers run at the end. They only ever run in the main thread."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {n: h for n in _USUAL if is_main and callable(h := signal.getsignal(n))}
    arrived: list[tuple[int, FrameType | None]] = []
    is_holding = False

    # Outside the step it passes a signal on, so one that falls among the swaps does no harm.
    def hold(number: int, frame: FrameType | None) -> None:
        arrived.append((number, frame))
        if not is_holding:
            deliver()

    def deliver() -> None:
        while arrived:
            number, frame = arrived.pop(0)
            handlers[signal.Signals(number)](number, frame)

    try:
        with ExitStack() as swaps:
            for number, handler in handlers.items():
                swaps.callback(signal.signal, number, handler)
                signal.signal(number, hold)
            is_holding = True
            yield
    finally:
        is_holding = False
        deliver()
