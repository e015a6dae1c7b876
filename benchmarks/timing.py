"""Ways to measure a step."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil
import torch

Step = Callable[[], object]


class Rounds(NamedTuple):
    repeats: int = 5
    steps: int = 10


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def wall_and_host_ms(step: Step, device: str, rounds: Rounds) -> tuple[float, float]:
    """Medians over the rounds. The host time ends when the last call returns."""
    for _ in range(max(rounds.steps // 3, 1)):
        step()
    walls, hosts = [], []
    for _ in range(rounds.repeats):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(rounds.steps):
            step()
        hosts.append(time.perf_counter() - start)
        synchronize(device)
        walls.append(time.perf_counter() - start)
    to_ms = 1e3 / rounds.steps
    return statistics.median(walls) * to_ms, statistics.median(hosts) * to_ms


def replay_ms(step: Step, rounds: Rounds) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        step()
        graph.capture_end()
    return wall_and_host_ms(graph.replay, "cuda", rounds)[0]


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
    held = peak = 0
    for event in sorted(profile.events() or (), key=lambda event: event.time_range.start):
        held += event.self_cpu_memory_usage
        peak = max(peak, held)
    return peak


def bandwidth(device: str, rounds: Rounds) -> float:
    """Bytes read and written per second, by a 4 GiB copy on a GPU or a 1 GiB `add_` on the CPU."""
    size = min(4 * 2**30, free_bytes(device) // 4) if device == "cuda" else 2**30
    a, b = torch.ones(size // 4, device=device), torch.ones(size // 4, device=device)
    operation, passes = (a.copy_, 2) if device == "cuda" else (a.add_, 3)
    return passes * a.nbytes / wall_and_host_ms(lambda: operation(b), device, rounds)[0] * 1e3


def free_bytes(device: str) -> int:
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]
    return int(psutil.virtual_memory().available)
