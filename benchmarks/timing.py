"""Ways to measure a step."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil
import torch

Step = Callable[[], object]


class Rounds(NamedTuple):
    repeats: int = 9
    steps: int = 10


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


class Times(NamedTuple):
    """Milliseconds for a step, in each round. The host's end when the last call returns."""

    wall: list[float]
    host: list[float]


def in_alternation(steps: Sequence[Step], device: str, rounds: Rounds) -> list[Times]:
    """A shared host changes its speed within a run, so the contenders take turns."""
    times = [Times([], []) for _ in steps]
    for _ in range(rounds.repeats):
        for step, own in zip(steps, times):
            for _ in range(max(rounds.steps // 5, 1)):
                step()  # brings its objects back into the caches
            synchronize(device)
            start = time.perf_counter()
            for _ in range(rounds.steps):
                step()
            own.host.append((time.perf_counter() - start) * 1e3 / rounds.steps)
            synchronize(device)
            own.wall.append((time.perf_counter() - start) * 1e3 / rounds.steps)
    return times


def ratio_of(times: Times, to: Times) -> dict[str, float | str]:
    """Of each round's two times, as the columns of a row."""
    low, median, high = statistics.quantiles([a / b for a, b in zip(times.wall, to.wall)])
    return {"ratio": median, "quartiles": f"{low:.2f} to {high:.2f}"}


def median_ms(step: Step, device: str, rounds: Rounds) -> float:
    return statistics.median(in_alternation([step], device, rounds)[0].wall)


def replay_ms(step: Step, rounds: Rounds) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        step()
        graph.capture_end()
    return median_ms(graph.replay, "cuda", rounds._replace(repeats=3))


def launches(step: Step) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return sum(
        event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events() or ()
    )


def extra_bytes(step: Step, device: str) -> int:
    """The peak of torch's allocator during a step, beyond what it held before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        step()
    # The summaries for each op would hide what is freed within the step.
    events = profile.profiler.kineto_results.events()
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def bandwidth(device: str, rounds: Rounds) -> float:
    """Bytes read and written per second, by a 4 GiB copy on a GPU or a 1 GiB `add_` on the CPU."""
    size = min(4 * 2**30, free_bytes(device) // 4) if device == "cuda" else 2**30
    a, b = torch.ones(size // 4, device=device), torch.ones(size // 4, device=device)
    operation, passes = (a.copy_, 2) if device == "cuda" else (a.add_, 3)
    return passes * a.nbytes / median_ms(lambda: operation(b), device, rounds) * 1e3


def free_bytes(device: str) -> int:
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]
    return int(psutil.virtual_memory().available)
