"""Whole training steps, to show how much of the optimizer's gain reaches the user."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from examples.gpt import GPT

from .ours import optim
from .timing import Rounds, Step, in_alternation, ratio_of


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


def _gpt2(lora: bool, context: int) -> nn.Module:
    model = GPT(width=768, layers=12, heads=12, context=context, vocabulary=50304)
    if lora:
        model.requires_grad_(False)
        for block in model.blocks:
            for name in ("qkv", "mix", "up", "down"):
                setattr(block, name, LoRA(getattr(block, name)))
    return model


def _training_step(model: nn.Module, rows: Tensor, ours: bool) -> Step:
    params, device = [p for p in model.parameters() if p.requires_grad], rows.device.type
    optimizer = (
        optim.AdamW(params, max_grad_norm=1.0) if ours else torch.optim.AdamW(params, fused=True)
    )

    def step() -> None:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(rows)
        loss.backward()
        if not ours:
            nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure_training(device: str, rounds: Rounds) -> Iterator[dict[str, Any]]:
    context, batches = (1024, [2, 16]) if device == "cuda" else (64, [1])
    for lora in (False, True):
        with torch.device(device):
            model = _gpt2(lora, context)
        for batch in batches:
            rows = torch.randint(50257, (batch, context + 1), device=device)
            case = f"GPT-2 small{', LoRA' * lora}, {batch} x {context} tokens, clipped"
            steps = [_training_step(model, rows, is_ours) for is_ours in (True, False)]
            ours, theirs = in_alternation(steps, device, rounds._replace(steps=3))
            row = {"section": "Training", "case": case}
            yield {**row, "optimizer": "ours", "ms": statistics.median(ours.wall)}
            theirs_ms = statistics.median(theirs.wall)
            yield {**row, "optimizer": "torch fused", "ms": theirs_ms, **ratio_of(theirs, ours)}
