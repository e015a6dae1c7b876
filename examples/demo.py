"""Trains a small GPT and a word embedding with our optimizers, each beside its peer."""

from __future__ import annotations

import argparse
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from kernels import get_kernel
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional
from tqdm import trange

from benchmarks.peers import installed, timm_adan
from benchmarks.timing import synchronize

from .gpt import GPT, as_rows, language_reference

optim = get_kernel("org/fused-optim", version=1)

Step = Callable[[], object]
# Gives the parameters, and a function that gives the next batch's loss.
Task = Callable[[bytes, str], tuple[list[Tensor], Callable[[], Tensor]]]


def zeros_like(params: list[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(param) for param in params]


def counters(params: list[Tensor]) -> list[Tensor]:
    return [param.new_zeros(()) for param in params]


def fused_adamw(params: list[Tensor]) -> Step:
    exp_avgs, exp_avg_sqs, steps = zeros_like(params), zeros_like(params), counters(params)
    return lambda: optim.fused_adamw(
        params, [p.grad for p in params], exp_avgs, exp_avg_sqs, [], steps,
        amsgrad=False, beta1=0.9, beta2=0.999, lr=1e-3, weight_decay=0.01, eps=1e-8, maximize=False,
    )  # fmt: skip


def adan(params: list[Tensor]) -> Step:
    states, steps = [zeros_like(params) for _ in range(4)], counters(params)
    return lambda: optim.adan(
        params, [p.grad for p in params], *states, steps,
        beta1=0.98, beta2=0.92, beta3=0.99, lr=2e-3, weight_decay=0.0, eps=1e-8,
    )  # fmt: skip


def selective_adam(params: list[Tensor]) -> Step:
    exp_avgs, exp_avg_sqs, steps = zeros_like(params), zeros_like(params), iter(range(1, 2**62))
    return lambda: optim.selective_adam(
        params, [p.grad for p in params], exp_avgs, exp_avg_sqs,
        mask=None, step=next(steps), lr=0.02, beta1=0.9, beta2=0.999, eps=1e-8,
    )  # fmt: skip


def _matrices_and_rest(params: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The GPT's first two parameters are its embeddings."""
    hidden = params[2:]
    return [p for p in hidden if p.dim() == 2], [*params[:2], *(p for p in hidden if p.dim() == 1)]


def muon(params: list[Tensor]) -> Step:
    matrices, rest = _matrices_and_rest(params)
    groups = [{"params": matrices, "lr": 5e-3}, {"params": rest, "use_muon": False}]
    return optim.Muon(groups).step


def torch_muon(params: list[Tensor]) -> Step:
    matrices, rest = _matrices_and_rest(params)
    first = torch.optim.Muon(matrices, lr=5e-3)
    second = torch.optim.AdamW(rest, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    return lambda: (first.step(), second.step())


def _gpt(device: str) -> GPT:
    # Narrow, because torch's Muon multiplies in bfloat16, which is slow on a CPU with AVX2 alone.
    return GPT(width=64, layers=3, heads=4, context=48).to(device)


def language_model(text: bytes, device: str) -> tuple[list[Tensor], Callable[[], Tensor]]:
    model, rows = _gpt(device), as_rows(text, 48).to(device)
    return list(model.parameters()), lambda: model(rows[torch.randint(len(rows), (12,))])


def in_bfloat16(text: bytes, device: str) -> tuple[list[Tensor], Callable[[], Tensor]]:
    """The same model with bfloat16 weights. It computes in float32, which any CPU does well."""
    model, rows = _gpt(device).bfloat16(), as_rows(text, 48).to(device)

    def loss() -> Tensor:
        wide = {name: param.float() for name, param in model.named_parameters()}
        return torch.func.functional_call(model, wide, rows[torch.randint(len(rows), (12,))])

    return list(model.parameters()), loss


def word_embedding(text: bytes, device: str) -> tuple[list[Tensor], Callable[[], Tensor]]:
    """Learns to tell a word's successor from a random word. The gradient is sparse."""
    ids: dict[bytes, int] = {}
    words = torch.tensor(
        [ids.setdefault(w, len(ids)) for w in re.findall(rb"\S+", text)], device=device
    )
    table = (0.1 * torch.randn(2 * len(ids), 128)).to(device).requires_grad_()

    def loss() -> Tensor:
        places, others = torch.randint(len(words) - 1, (2, 1024))
        rows = torch.stack([words[places], len(ids) + words[places + 1], len(ids) + words[others]])
        word, successor, other = functional.embedding(rows, table, sparse=True)
        return functional.softplus((word * (other - successor)).sum(1)).mean()

    return [table], loss


COMPARISONS: dict[str, tuple[Task, dict[str, Callable[[list[Tensor]], Step]]]] = {
    "GPT, AdamW": (language_model, {
        "fused_adamw": fused_adamw,
        "torch AdamW, fused": lambda params: torch.optim.AdamW(params, fused=True).step,
    }),
    # At a fine-tune's rate, torch rounds most updates away.
    "GPT, bfloat16": (in_bfloat16, {
        "AdamW": lambda params: optim.AdamW(params, lr=2e-5).step,
        "torch AdamW, fused": lambda params: torch.optim.AdamW(params, lr=2e-5, fused=True).step,
    }),
    "GPT, CAME": (language_model, {
        "CAME": lambda params: optim.CAME(params, lr=1e-4).step,
        "came-pytorch": lambda params: installed("came_pytorch", "CAME")(params, lr=1e-4).step,
    }),
    "GPT, Muon": (language_model, {"Muon": muon, "torch Muon, AdamW": torch_muon}),
    "GPT, Adan": (language_model, {
        "adan": adan,
        "timm Adan": lambda params: timm_adan()(params, lr=2e-3).step,
    }),
    "word embedding": (word_embedding, {
        "selective_adam": selective_adam,
        "torch SparseAdam": lambda params: torch.optim.SparseAdam(params, lr=0.02).step,
    }),
}  # fmt: skip


class Run(NamedTuple):
    losses: list[float]
    step_seconds: float


def train(
    name: str, params: list[Tensor], next_loss: Callable[[], Tensor], step: Step, steps: int
) -> Run:
    losses, times, device = [], [], params[0].device.type
    for _ in trange(steps, desc=name, leave=False):
        loss = next_loss()
        loss.backward()
        losses.append(loss.item())
        synchronize(device)
        start = time.perf_counter()
        step()
        synchronize(device)
        times.append(time.perf_counter() - start)
        for param in params:
            param.grad = None
    return Run(losses, statistics.median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", type=Path, default=Path("out/demo.png"))
    args = parser.parse_args()
    text = args.text.read_bytes() if args.text else language_reference()

    figure = Figure(figsize=(16, 8), layout="constrained")
    print(f"on {args.device:13}{'optimizer':20} {'first loss':>10} {'last loss':>10} {'step':>11}")
    for axes, (title, (task, steppers)) in zip(
        figure.subplots(2, len(COMPARISONS) // 2).flat, COMPARISONS.items()
    ):
        for (name, stepper), style in zip(steppers.items(), ["-", ":"]):
            torch.manual_seed(0)
            params, next_loss = task(text, args.device)
            run = train(name, params, next_loss, stepper(params), args.steps)
            last = statistics.mean(run.losses[-10:])
            first, ms = run.losses[0], run.step_seconds * 1e3
            print(f"{title:16}{name:20} {first:10.4f} {last:10.4f} {ms:8.3f} ms")
            axes.plot(run.losses, style, label=name)
        axes.set(title=title, xlabel="step", ylabel="loss")
        axes.legend()
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot)
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
