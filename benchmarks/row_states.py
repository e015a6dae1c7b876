"""What SelectiveAdam's small states cost in quality, on Gaussians and on word embeddings."""

from __future__ import annotations

import argparse
import re
import statistics
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from examples import gaussians
from examples.gpt import standard_library

from .ours import optim

BASELINE = "float32"
STATES: dict[str, dict[str, Any]] = {
    BASELINE: {},
    "bfloat16": {"state_dtype": torch.bfloat16},
    "float32, per row": {"second_moment": "per_row"},
    "bfloat16, per row": {"state_dtype": torch.bfloat16, "second_moment": "per_row"},
}
VOCABULARY, WIDTH, WINDOW, NEGATIVES, BATCH = 20_000, 64, 4, 5, 1024
PASSAGE, HELD_OUT_PAIRS = 200, 50_000

# From a seed and the optimizer's options to a score and the optimizer.
Trial = Callable[[int, dict[str, Any]], tuple[float, Any]]


def fit_gaussians(steps: int, seed: int, options: dict[str, Any]) -> tuple[float, Any]:
    target = gaussians.load_image(None)
    fitted, optimizer = gaussians.fit(target, steps, seed, **options)
    return gaussians.psnr(gaussians.render_all(fitted), target), optimizer


def as_passages(text: bytes) -> Tensor:
    """Rows of word numbers, always shuffled the same way. Rare words are left out."""
    words = re.findall(rb"[a-z]{2,}", text.lower())
    common = Counter(words).most_common(VOCABULARY)
    numbers = {word: number for number, (word, _) in enumerate(common)}
    known = torch.tensor([numbers[word] for word in words if word in numbers])
    count = len(known) // PASSAGE
    if count < 10:
        raise SystemExit(f"the text must have at least {10 * PASSAGE} words")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return known[: count * PASSAGE].view(count, PASSAGE)[order]


def draw_pairs(passages: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Words, and for each a neighbour followed by words from anywhere."""
    rows = torch.randint(len(passages), (count,))
    places = torch.randint(WINDOW, PASSAGE - WINDOW, (count,))
    distances = torch.randint(1, WINDOW + 1, (count,)) * (2 * torch.randint(2, (count,)) - 1)
    strangers = passages.flatten()[torch.randint(passages.numel(), (count, NEGATIVES))]
    neighbours = passages[rows, places + distances]
    return passages[rows, places], torch.cat([neighbours[:, None], strangers], 1)


class SkipGram(nn.Module):
    """word2vec with negative sampling. It returns the loss of telling a neighbour from the rest."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.contexts = (nn.Embedding(VOCABULARY, WIDTH, sparse=True) for _ in range(2))
        for table in self.parameters():
            nn.init.normal_(table, std=0.05)

    def forward(self, words: Tensor, candidates: Tensor) -> Tensor:
        logits = (self.words(words)[:, None] * self.contexts(candidates)).sum(-1)
        neighbours, strangers = logits[:, 0], logits[:, 1:]
        return (functional.softplus(-neighbours) + functional.softplus(strangers).sum(1)).mean()


def fit_embeddings(
    passages: Tensor, steps: int, lr: float, seed: int, options: dict[str, Any]
) -> tuple[float, Any]:
    held_out, training = passages.tensor_split([len(passages) // 10])
    torch.manual_seed(0)
    validation = draw_pairs(held_out, HELD_OUT_PAIRS)
    torch.manual_seed(seed + 1)
    model = SkipGram()
    optimizer = optim.SelectiveAdam(model.parameters(), lr, seed=seed, **options)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        model(*draw_pairs(training, BATCH)).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        scheduler.step()
    with torch.no_grad():
        return float(model(*validation)), optimizer


def state_bytes_per_element(optimizer: Any) -> float:
    held = sum(tensor.nbytes for entry in optimizer.state.values() for tensor in entry.values())
    return held / sum(param.numel() for param in optimizer.state)


def compare(score_name: str, trial: Trial, seeds: int, digits: int) -> None:
    print(f"\n| states | bytes | {score_name} | range | against float32, by seed |")
    print("|---" * 5 + "|")
    scores: dict[str, list[float]] = {}
    for name, options in STATES.items():
        results = [trial(seed, options) for seed in range(seeds)]
        own = scores[name] = [score for score, _ in results]
        gaps = ", ".join(f"{a - b:+.{digits}f}" for a, b in zip(own, scores[BASELINE]))
        cells = [
            f"{state_bytes_per_element(results[0][1]):.2f}",
            *(f"{value:.{digits}f}" for value in (statistics.mean(own), max(own) - min(own))),
            "" if name == BASELINE else gaps,
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["gaussians", "embeddings"])
    parser.add_argument("--text", type=Path, help="default: Python's standard library")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lr", type=float, default=0.02, help="of the embeddings")
    args = parser.parse_args()
    if args.only != "embeddings":
        compare("PSNR, dB", partial(fit_gaussians, args.steps), args.seeds, digits=2)
    if args.only != "gaussians":
        passages = as_passages(args.text.read_bytes() if args.text else standard_library())
        print(f"\n{passages.numel():,} words, {int(passages.max()) + 1:,} of them distinct")
        trial = partial(fit_embeddings, passages, args.steps, args.lr)
        compare("held-out loss", trial, args.seeds, digits=4)


if __name__ == "__main__":
    main()
