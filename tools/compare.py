"""Times the CPU kernels of two builds in alternation, and fails if the second is slower."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from kernels import get_local_kernel

Step = Callable[[], object]
_Formats = list[tuple[torch.dtype, dict[str, Any]]]

# Small enough for the caches, where memory does not hide slow code.
_SHAPE = (4096, 45)
_ROUNDS, _STEPS = 31, 3

_DENSE_OPTIMIZERS = ("AdamW", "Adafactor", "Adan", "Lamb", "Lion", "Muon", "Prodigy", "SGD")
# Muon without its iteration is the passes alone.
_OWN_OPTIONS: dict[str, dict[str, Any]] = {
    "Adafactor": {"relative_step": False},
    "SGD": {"momentum": 0.9},
    "Muon": {"ns_steps": 0},
}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_SHARED_FORMATS: _Formats = [
    *((dtype, {}) for dtype in _FLOATS),
    (torch.bfloat16, {"rounding": "nearest"}),
    (torch.bfloat16, {"state_dtype": torch.float32}),
    (torch.float32, {"state_dtype": torch.bfloat16}),
    (torch.bfloat16, {"max_grad_norm": 1.0}),
    (torch.bfloat16, {"master_weights": True}),
    (torch.bfloat16, {"master_weights": True, "state_dtype": torch.bfloat16}),
]
_ROW_FORMATS: _Formats = [
    *_SHARED_FORMATS,
    (torch.float32, {"second_moment": "per_row"}),
    (torch.float32, {"second_moment": "per_row", "state_dtype": torch.bfloat16}),
]
_DENSE_FORMATS: _Formats = [
    *_SHARED_FORMATS,
    (torch.float32, {"state_dtype": torch.int8}),
    (torch.bfloat16, {"master_weights": True, "state_dtype": torch.int8}),
    (torch.bfloat16, {"state_dtype": torch.int8}),
]


def _parameter(dtype: torch.dtype) -> torch.Tensor:
    torch.manual_seed(0)
    parameter = torch.randn(_SHAPE).to(dtype)
    parameter.grad = torch.randn(_SHAPE).to(dtype)
    return parameter


def _cases(optim: ModuleType) -> Iterator[tuple[str, Step]]:
    def title(name: str, dtype: torch.dtype, options: dict[str, Any]) -> str:
        words = [name, str(dtype), *(f"{key}={value}" for key, value in options.items())]
        return " ".join(words).replace("torch.", "")

    def spelled_out(dtype: torch.dtype, options: dict[str, Any]) -> dict[str, Any]:
        """An earlier release has other defaults."""
        half = {"rounding": "nearest"} if dtype == torch.float16 else {}
        return {"rounding": "stochastic", **half, **options}

    for dtype in _FLOATS:
        yield title("grad_norm", dtype, {}), partial(optim.grad_norm, [_parameter(dtype)])
    for name in _DENSE_OPTIMIZERS:
        # An earlier release may lack it.
        for dtype, options in _DENSE_FORMATS if hasattr(optim, name) else ():
            own = {**_OWN_OPTIONS.get(name, {}), **spelled_out(dtype, options)}
            optimizer = getattr(optim, name)([_parameter(dtype)], lr=1e-3, **own)
            yield title(name, dtype, options), optimizer.step
    for dtype, options in _ROW_FORMATS:
        optimizer = optim.SelectiveAdam([_parameter(dtype)], **spelled_out(dtype, options))
        visible = torch.rand(_SHAPE[0]) < 0.3
        yield title("SelectiveAdam", dtype, options), partial(optimizer.step, visible)


def _seconds(step: Step) -> float:
    step()  # brings its tensors back into the cache
    # This thread's time, so that other programs on the machine matter little.
    start = time.thread_time()
    for _ in range(_STEPS):
        step()
    return time.thread_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs=2, type=Path, help="what LOCAL_KERNELS would name")
    parser.add_argument("--limit", type=float, default=1.1, help="the highest ratio that passes")
    args = parser.parse_args()
    torch.set_num_threads(1)
    first, second = map(get_local_kernel, args.variants)
    if first.__name__ == second.__name__:
        sys.exit("both paths hold the same build")

    instruction_set = import_module(f"{second.__name__}._native").cpu_instruction_set()
    print(f"| {instruction_set} | Second over first | Quartiles |\n|---|---|---|")
    slower = []
    candidates = dict(_cases(second))
    for title, baseline in _cases(first):
        candidate = candidates[title]
        ratios = [_seconds(candidate) / _seconds(baseline) for _ in range(_ROUNDS)]
        low, median, high = statistics.quantiles(ratios)
        print(f"| {title} | {median:.2f} | {low:.2f} to {high:.2f} |", flush=True)
        if median > args.limit:
            slower.append(title)
    if slower:
        sys.exit(f"More than {args.limit} times as slow: {'; '.join(slower)}")


if __name__ == "__main__":
    main()
