"""Trains one GPT with every precision option, from several seeds, and compares the losses."""

from __future__ import annotations

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm

from examples.gpt import GPT, as_rows, standard_library, warmup_and_cosine

from .cases import BF16, F32
from .ours import optim
from .timing import synchronize

BASELINE, CONTROL = "float32 (torch)", "nearest, the control"
OPTIONS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    BASELINE: (F32, {}),
    "float32": (F32, {}),
    "float32, bfloat16 states": (F32, {"state_dtype": BF16}),
    "float32, int8": (F32, {"state_dtype": torch.int8}),
    CONTROL: (BF16, {"rounding": "nearest"}),
    "stochastic": (BF16, {}),
    "master": (BF16, {"master_weights": True}),
    "stochastic, int8": (BF16, {"state_dtype": torch.int8}),
    "master, int8": (BF16, {"master_weights": True, "state_dtype": torch.int8}),
    "stochastic, float32 states": (BF16, {"state_dtype": F32}),
    "master, bfloat16 states": (BF16, {"master_weights": True, "state_dtype": BF16}),
}
MUON_OPTIONS = {name: OPTIONS[name] for name in (BASELINE, "float32", "master, int8", CONTROL)}
MUON_OPTIONS["float32, NorMuon"] = F32, {"normuon_beta": 0.95}
CONTEXT, BATCH, PEAK_LR, VALIDATIONS = 128, 32, 6e-4, 8
BETAS, DECAY, LR_RULE = (0.9, 0.99), 0.1, "match_rms_adamw"


def _muon_groups(model: GPT) -> list[dict[str, Any]]:
    return optim.Muon.groups(model, adamw=[model.tokens, model.positions])


def _ours(model: GPT, muon: bool, lr: Tensor, **options: Any) -> Any:
    if not muon:
        return optim.AdamW(model.parameters(), lr, BETAS, weight_decay=DECAY, **options)
    groups = _muon_groups(model)
    return optim.Muon(groups, lr, DECAY, adjust_lr_fn=LR_RULE, adamw_betas=BETAS, **options)


def _torchs(model: GPT, muon: bool, lr: Tensor) -> list[torch.optim.Optimizer]:
    matrices, *rest = _muon_groups(model)
    adamw = torch.optim.AdamW(
        rest if muon else model.parameters(),
        lr,
        BETAS,
        weight_decay=DECAY,
        fused=True,
        capturable=lr.is_cuda,
    )
    if not muon:
        return [adamw]
    rate: Any = lr  # torch takes a tensor too, which its annotation leaves out
    return [adamw, torch.optim.Muon([matrices], rate, DECAY, adjust_lr_fn=LR_RULE)]


class Run:
    """On a GPU, a step is one graph replay on the run's own stream, so that runs overlap."""

    def __init__(self, name: str, seed: int, rows: Tensor, args: argparse.Namespace) -> None:
        (dtype, options), device = {**OPTIONS, **MUON_OPTIONS}[name], rows.device
        torch.manual_seed(seed)
        self.model = GPT(args.width, args.layers, args.width // 64, CONTEXT).to(device, dtype)
        order = torch.cat(
            [torch.randperm(len(rows)) for _ in range(args.steps * BATCH // len(rows) + 1)]
        )
        self.batches = rows[order[: args.steps * BATCH]].view(args.steps, BATCH, -1)
        self.lrs = PEAK_LR * torch.tensor(
            [warmup_and_cosine(s, args.steps) for s in range(args.steps)], device=device
        )
        self.position, self.lr = (
            torch.zeros(1, dtype=torch.long, device=device),
            self.lrs[0].clone(),
        )
        self.clips_itself = name != BASELINE
        self.optimizers = (
            [_ours(self.model, args.muon, self.lr, max_grad_norm=1.0, seed=seed, **options)]
            if self.clips_itself
            else _torchs(self.model, args.muon, self.lr)
        )
        # torch's Muon reads its rate on the host.
        self.may_capture = self.clips_itself or not args.muon
        self.stream = torch.cuda.Stream() if rows.is_cuda else None
        self.graph: torch.cuda.CUDAGraph | None = None
        if self.stream:
            torch.cuda.synchronize()

    def _loss(self, rows: Tensor) -> Tensor:
        mixed = rows.is_cuda and self.model.tokens.dtype == F32
        with torch.autocast(rows.device.type, BF16, enabled=mixed, cache_enabled=False):
            return self.model(rows)

    def _eager_step(self) -> None:
        self.model.zero_grad()
        self._loss(self.batches[self.position][0]).backward()
        self.lr.copy_(self.lrs[self.position].squeeze())
        if not self.clips_itself:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for optimizer in self.optimizers:
            optimizer.step()
        self.position += 1

    def step(self) -> None:
        if not self.stream:
            return self._eager_step()
        with torch.cuda.stream(self.stream):
            if self.graph:
                return self.graph.replay()
            self._eager_step()
            if self.may_capture:
                self.graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph, stream=self.stream):
                    self._eager_step()

    @torch.no_grad()
    def validate(self, rows: Tensor) -> float:
        synchronize(rows.device.type)
        return float(torch.stack([self._loss(part) for part in rows.chunk(4)]).mean())


def report(curves: dict[str, list[list[float]]], steps: int, plot: Path) -> None:
    """`curves` has, for each option and seed, the validation losses along the run."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    baseline = [curve[-1] for curve in curves[BASELINE]]
    print("| option | loss | spread over seeds | against float32 | by seed |\n" + "|---" * 5 + "|")
    for place, (name, own) in enumerate(curves.items()):
        finals = [curve[-1] for curve in own]
        mean, gaps = statistics.mean(finals), [100 * (a / b - 1) for a, b in zip(finals, baseline)]
        spread, mean_gap = (max(finals) - min(finals)) / mean, mean / statistics.mean(baseline) - 1
        by_seed = ", ".join(f"{gap:+.2f}" for gap in gaps)
        print(f"| {name} | {mean:.4f} | {spread:.2%} | {mean_gap:+.2%} | {by_seed} |")
        at = [steps * (part + 1) // VALIDATIONS for part in range(VALIDATIONS)]
        (line,) = left.plot(at, [statistics.mean(losses) for losses in zip(*own)], linewidth=1)
        right.scatter(gaps, [place] * len(gaps), color=line.get_color())
    left.set(xlabel="step", ylabel="validation loss, mean over seeds")
    right.axvspan(-0.5, 0.5, alpha=0.15)
    right.set_yticks(range(len(curves)), list(curves))
    right.set(xlabel="final loss against float32 of the same seed, %", ylim=(len(curves), -1))
    figure.savefig(plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: Python's standard library")
    parser.add_argument("--muon", action="store_true", help="Muon in place of AdamW")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--output", type=Path, default=Path("out"))
    args = parser.parse_args()
    rows = as_rows(args.text.read_bytes() if args.text else standard_library(), CONTEXT)
    held_out = min(4096, len(rows) // 80 * 4)
    validation, training = rows.to("cuda" if torch.cuda.is_available() else "cpu").split(
        [held_out, len(rows) - held_out]
    )

    args.output.mkdir(parents=True, exist_ok=True)
    curves: dict[str, list[list[float]]] = {}
    for name in tqdm(MUON_OPTIONS if args.muon else OPTIONS):
        runs = [Run(name, seed, training, args) for seed in range(args.seeds)]
        curves[name] = [[] for _ in runs]
        for part in torch.arange(args.steps).tensor_split(VALIDATIONS):
            for run in runs * len(part):
                run.step()
            for curve, run in zip(curves[name], runs):
                curve.append(run.validate(validation))
        (args.output / "convergence.json").write_text(json.dumps(curves))

    size = sum(p.numel() for p in runs[0].model.parameters())
    print(f"{size:,} parameters, {rows.numel():,} bytes of text")
    report(curves, args.steps, args.output / "convergence.png")


if __name__ == "__main__":
    main()
