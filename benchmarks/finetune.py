"""Fine-tunes a pretrained bfloat16 model at a small rate, in three precisions."""

from __future__ import annotations

import argparse
import copy
import json
from dataclasses import dataclass
from typing import Any

import torch
from kernels import get_kernel
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from examples.gpt import as_rows, language_reference, standard_library, warmup_and_cosine

optim = get_kernel("org/fused-optim", version=1)

RUNS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "float32": (torch.float32, {}),
    "bfloat16, the default": (torch.bfloat16, {}),
    'bfloat16, `rounding="nearest"`': (torch.bfloat16, {"rounding": "nearest"}),
}
SHAPES: dict[str, dict[str, Any]] = {
    "smollm2-135m": {
        "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
        "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3,
    },
    "tiny": {
        "vocab_size": 256, "hidden_size": 64, "intermediate_size": 128,
        "num_hidden_layers": 2, "num_attention_heads": 2,
    },
}  # fmt: skip
CONTEXT, PRETRAINING_LR = 128, 6e-4


@dataclass
class Result:
    fall: float  # of the held-out loss
    unmoved: float  # the share of the weights that had their first value after every step


def _step(model: Any, optimizer: torch.optim.Optimizer, rows: Tensor) -> None:
    model(rows, labels=rows, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def _cast(model: Any, dtype: torch.dtype) -> Any:
    """`to` would also round the float32 buffers of the rotary embedding."""
    for param in model.parameters():
        param.data = param.data.to(dtype)
    return model


def _batches(rows: Tensor, steps: int, batch: int) -> Tensor:
    if len(rows) < steps * batch:
        raise SystemExit(f"the text has too few rows for {steps} steps of {batch}")
    return rows[: steps * batch].view(steps, batch, -1)


def downloaded(args: argparse.Namespace) -> tuple[Any, Tensor]:
    """The model, and the rows of the text to tune it on."""
    text = language_reference().decode()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    rows = tokens[: len(tokens) // CONTEXT * CONTEXT].view(-1, CONTEXT)
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    return model.to(args.device), rows[torch.randperm(len(rows))]


def trained_here(args: argparse.Namespace) -> tuple[Any, Tensor]:
    """The same, from random weights that first learn another text in float32, byte by byte."""
    shape = {**SHAPES[args.model], "tie_word_embeddings": True, "initializer_range": 1 / 24}
    with torch.device(args.device):
        model: Any = AutoModelForCausalLM.from_config(LlamaConfig(**shape), dtype=torch.float32)
    optimizer = optim.AdamW(model.parameters(), PRETRAINING_LR, max_grad_norm=1.0)
    rows = as_rows(standard_library(), CONTEXT - 1).to(args.device)
    for step, batch in enumerate(_batches(rows, args.pretraining_steps, args.batch)):
        rate = PRETRAINING_LR * warmup_and_cosine(step, args.pretraining_steps)
        optimizer.param_groups[0]["lr"] = rate
        _step(model, optimizer, batch)
    return _cast(model, torch.bfloat16), as_rows(language_reference(), CONTEXT - 1)


@torch.no_grad()
def score(model: Any, rows: Tensor) -> float:
    """Always in float32, so that the runs differ only by their weights."""
    wide = copy.deepcopy(model).float().eval()
    losses = [wide(part, labels=part, use_cache=False).loss * len(part) for part in rows.split(8)]
    return float(sum(losses)) / len(rows)


def tune(model: Any, batches: Tensor, rule: str, **options: Any) -> float:
    """Returns the share of the weights that never moved."""
    params = list(model.train().parameters())
    starts = [param.detach().clone() for param in params]
    unmoved = [torch.ones_like(param, dtype=torch.bool) for param in params]
    optimizer = getattr(optim, rule)(params, **options)
    for batch in batches:
        _step(model, optimizer, batch)
        for still, param, start in zip(unmoved, params, starts):
            still &= param == start
    return sum(int(still.count_nonzero()) for still in unmoved) / sum(map(torch.numel, params))


def study(args: argparse.Namespace) -> dict[str, Result]:
    torch.manual_seed(0)
    pretrained, rows = trained_here(args) if args.model in SHAPES else downloaded(args)
    rows = rows.to(args.device)
    held_out, batches = (
        rows[: args.held_out],
        _batches(rows[args.held_out :], args.steps, args.batch),
    )
    before, results = score(pretrained, held_out), {}
    print(f"{pretrained.num_parameters():,} parameters, held-out loss {before:.4f}\n")
    print("| Run | Fall in held-out loss | Of float32's | Weights that never moved |")
    print("|---" * 4 + "|")
    for name, (dtype, options) in RUNS.items():
        model = _cast(copy.deepcopy(pretrained), dtype)
        unmoved = tune(model, batches, args.optimizer, **{"lr": args.lr, **args.options, **options})
        own = results[name] = Result(before - score(model, held_out), unmoved)
        share = own.fall / results["float32"].fall
        print(f"| {name} | {own.fall:.4f} | {share:.1%} | {unmoved:.1%} |", flush=True)
    return results


def parse(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help=f"a Hub name, a folder, or one of {[*SHAPES]}, which need no network",
    )
    parser.add_argument("--optimizer", default="AdamW")
    parser.add_argument(
        "--options", type=json.loads, default={}, help="its other arguments, as JSON"
    )
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=1, help=f"rows of {CONTEXT} tokens in a step")
    parser.add_argument("--held-out", type=int, default=16, help="rows")
    parser.add_argument("--pretraining-steps", type=int, default=100, help="for random weights")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args(words)


if __name__ == "__main__":
    study(parse())
