"""Time and peak GPU memory with offloading, and when stepping in backward."""

from __future__ import annotations

import argparse
import gc
import json
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from examples.large_model import load_model

from .cases import BF16, PRECISIONS, Case
from .ours import optim
from .peers import LR, installed
from .report import Row, table
from .timing import Rounds, Step, free_bytes, in_alternation, median_ms, ratio_of
from .workloads import masks

ROUNDS = Rounds(repeats=3, steps=2)
SMALL = PRECISIONS["master, int8"]
Make = Callable[[nn.Module], Any]


def link_bandwidth() -> float:
    """Bytes per second each way, with both at once."""
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    hosts = [torch.empty(2**30, dtype=torch.uint8, pin_memory=True) for _ in streams]
    pairs = (hosts[0], hosts[0].cuda()), (hosts[1].cuda(), hosts[1])

    def both_ways() -> None:
        for stream, (target, source) in zip(streams, pairs):
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)

    return 2**30 / median_ms(both_ways, "cuda", ROUNDS) * 1e3


def link_floor_ms(optimizer: Any, bandwidth: float) -> float:
    states = (state for entry in optimizer.state.values() for state in entry.values())
    return sum(state.nbytes for state in states if state.is_cpu) / bandwidth * 1e3


def offloaded_steps(bandwidth: float) -> Iterator[Row]:
    """The optimizer's step alone, checked against the same step without offloading."""
    cases = [
        Case("", "llama1b"),
        *(Case("", "llama1b", dtype=BF16, variation=v) for v in ("", *PRECISIONS)),
    ]
    for case in cases:
        params = case.make_params("cuda")
        twins = [nn.Parameter(param.detach().clone()) for param in params]
        for twin, param in zip(twins, params):
            twin.grad = param.grad
        optimizer = optim.AdamW(params, LR, offload=True, **case.options)
        optimizer.step()
        optim.AdamW(twins, LR, **case.options).step()
        assert all(map(torch.equal, params, twins))
        ms = median_ms(optimizer.step, "cuda", ROUNDS)
        row = {"section": "Offloaded step", "case": case.name, "optimizer": "ours", "ms": ms}
        yield {**row, "link_share": link_floor_ms(optimizer, bandwidth) / ms}


def offloaded_rows(bandwidth: float, mask_file: Path | None) -> Iterator[Row]:
    """Selective Adam's step, checked in the same way. Its floor counts the visible rows."""
    for name, mask in masks(mask_file).items():
        case = Case("", "splats", "SelectiveAdam", variation=name, mask=mask.cuda())
        params, twins = case.make_params("cuda"), []
        for param in params:
            twins.append(param.detach().clone())
            twins[-1].grad = param.grad
        optimizer = optim.SelectiveAdam(params, LR, offload=True)
        optimizer.step(case.mask)
        optim.SelectiveAdam(twins, LR).step(case.mask)
        assert all(map(torch.equal, params, twins))
        ms = median_ms(partial(optimizer.step, case.mask), "cuda", ROUNDS)
        row = {"section": "Offloaded step", "case": case.name, "optimizer": "ours", "ms": ms}
        floor = link_floor_ms(optimizer, bandwidth) * float(mask.float().mean())
        yield {**row, "link_share": floor / ms}


def _ours(model: nn.Module, in_backward: bool = False, **options: Any) -> Any:
    optimizer = optim.AdamW(model.parameters(), 1e-5, **SMALL, **options)
    if in_backward:
        optimizer.step_in_backward(model, max_param_grad_norm=None)
    return optimizer


def _peer(make: Callable[..., Any], **options: Any) -> Make:
    return lambda model: make(model.parameters(), lr=1e-5, **options)


BOTH = "ours, offloaded and in backward"
CONTENDERS: dict[str, Make] = {
    "ours": _ours,
    "ours, in backward": partial(_ours, in_backward=True),
    "ours, offloaded": partial(_ours, offload=True),
    BOTH: partial(_ours, in_backward=True, offload=True),
    "ours, offloaded with the gradients": partial(_ours, offload=True, offload_gradients=True),
    "torch fused, bfloat16 states": _peer(torch.optim.AdamW, fused=True),
    "torchao, offloaded": _peer(installed("torchao.optim", "CPUOffloadOptimizer")),
    "bitsandbytes, 8-bit": _peer(installed("bitsandbytes.optim", "AdamW8bit")),
    "flashoptim": _peer(installed("flashoptim", "FlashAdamW")),
}


def _training_step(model: Any, optimizer: Any, tokens: int, batches: int = 1) -> Step:
    row = torch.randint(model.config.vocab_size, (1, tokens), device=model.device)

    def step() -> None:
        for _ in range(batches):
            model(input_ids=row, labels=row).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def training_step(
    name: str, model_name: str, tokens: int, beside: Step | None, bandwidth: float
) -> Row:
    """`beside` takes turns with it. Without that, the model checkpoints its activations."""
    free_bytes("cuda")
    others = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model = load_model(model_name, "cuda", recomputes=beside is None)
    try:
        optimizer = CONTENDERS[name](model)
    except ImportError as error:
        return {"missing": str(error)}
    step = _training_step(model, optimizer, tokens)
    step()
    step()
    row: Row = {"peak_gib": (torch.cuda.max_memory_allocated() - others) / 2**30}
    own, *rest = in_alternation([step, *filter(None, [beside])], "cuda", ROUNDS)
    row["ms"] = statistics.median(own.wall)
    if rest:
        row |= ratio_of(own, rest[0])
    if name in ("ours, offloaded", BOTH):
        row["link_share"] = link_floor_ms(optimizer, bandwidth) / row["ms"]
    return row


def training_steps(bandwidth: float, tokens: list[int]) -> Iterator[Row]:
    model = load_model("llama-3.2-1b", "cuda", recomputes=False)
    optimizer = _ours(model)
    for count in tokens:
        case = {"section": "Training", "case": f"Llama 3.2 1B, {count} tokens"}
        beside = _training_step(model, optimizer, count)
        beside()
        for name in CONTENDERS:
            yield {
                **case,
                "optimizer": name,
                **training_step(name, "llama-3.2-1b", count, beside, bandwidth),
            }


@contextmanager
def _capped(gib: float) -> Iterator[None]:
    free_bytes("cuda")
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, gib * 2**30 / total))
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def large_model(bandwidth: float) -> Iterator[Row]:
    case = {"section": "Training", "case": "Llama 3 8B, 2048 tokens, within 22 GiB"}
    with _capped(22):
        row = training_step(BOTH, "llama-3-8b", 2048, None, bandwidth)
    yield {**case, "optimizer": BOTH, **row}


def large_model_accumulating(bandwidth: float, batches: int = 4) -> Iterator[Row]:
    """The floor has the forward passes, and the link's busier direction in each other phase."""
    with _capped(22):
        torch.cuda.reset_peak_memory_stats()
        model = load_model("llama-3-8b", "cuda")
        optimizer = _ours(model, offload=True, offload_gradients=True, max_grad_norm=1.0)
        step = _training_step(model, optimizer, 2048, batches)
        ms = median_ms(step, "cuda", Rounds(repeats=2, steps=1))
        row = torch.zeros((1, 2048), dtype=torch.long, device="cuda")
        forward_ms = median_ms(lambda: model(input_ids=row, labels=row), "cuda", ROUNDS)
    grads_ms = sum(param.nbytes for param in model.parameters()) / bandwidth * 1e3
    floor = batches * (forward_ms + grads_ms) + grads_ms + link_floor_ms(optimizer, bandwidth)
    yield {
        "section": "Training",
        "case": f"Llama 3 8B, {batches} x 2048 tokens, clipped, within 22 GiB",
        "optimizer": "ours, offloaded with the gradients",
        "ms": ms,
        "link_share": floor / ms,
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # torchao's optimizer never frees its model, so the parts with a cap must come before it.
    every = ["step", "rows", "8b", "accumulated", "1b"]
    parser.add_argument("--only", nargs="+", choices=every, default=every)
    parser.add_argument("--mask", type=Path, help="real visibility masks, as .npy or .npz")
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 4096])
    parser.add_argument("--output", type=Path, default=Path("out"))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")

    bandwidth, rows = link_bandwidth(), list[Row]()
    environment = {
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "link, each way": f"{bandwidth / 1e9:.1f} GB/s",
    }
    results = {"environment": environment, "rows": rows}
    parts = {
        "step": offloaded_steps,
        "rows": partial(offloaded_rows, mask_file=args.mask),
        "1b": partial(training_steps, tokens=args.tokens),
        "8b": large_model,
        "accumulated": large_model_accumulating,
    }
    args.output.mkdir(parents=True, exist_ok=True)
    for part in sorted(args.only, key=every.index):
        for row in parts[part](bandwidth):  # type: ignore[operator]
            rows.append(row)
            # A run that is killed keeps its rows.
            (args.output / "memory.json").write_text(json.dumps(results, indent=1))
        gc.collect()
    print(table(results))


if __name__ == "__main__":
    main()
