"""Whole training steps, to show how much of the optimizer's gain reaches the user."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from examples.gpt import GPT

from .cases import RULES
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


def _sdxl_lora() -> Any:
    """SDXL's UNet with random bfloat16 weights, and float32 adapters of rank 16."""
    from diffusers import UNet2DConditionModel
    from peft import LoraConfig

    config: dict[str, Any] = {
        "block_out_channels": (320, 640, 1280), "transformer_layers_per_block": (1, 2, 10),
        "down_block_types": ("DownBlock2D", *["CrossAttnDownBlock2D"] * 2),
        "up_block_types": (*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"),
        "attention_head_dim": (5, 10, 20), "cross_attention_dim": 2048,
        "use_linear_projection": True,
    }  # fmt: skip
    with torch.device("cuda"):
        unet: Any = UNet2DConditionModel(**config)
        unet.bfloat16().requires_grad_(False)
        layers = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2"]
        unet.add_adapter(LoraConfig(r=16, target_modules=layers))
    for param in (own for own in unet.parameters() if own.requires_grad):
        param.data = param.data.float()
    return unet


def measure_sdxl_lora(rounds: Rounds) -> Iterator[dict[str, Any]]:
    """Each rule's step takes turns with one that has no optimizer."""
    unet = _sdxl_lora()
    params = [param for param in unet.parameters() if param.requires_grad]
    latents, text = (torch.randn(shape).cuda() for shape in ((1, 4, 128, 128), (1, 77, 2048)))

    def step(optimizer: Any = None) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            unet(latents, 500, text).sample.float().square().mean().backward()
        if optimizer:
            optimizer.step()
        for param in params:
            param.grad = None

    names = ("Adafactor", "CAME", "Prodigy")
    optimizers = [getattr(optim, name)(params, lr=1e-4, **RULES[name][1]) for name in names]
    steps = [partial(step, optimizer) for optimizer in (None, *optimizers)]
    without, *times = in_alternation(steps, "cuda", rounds._replace(steps=1))
    row = {"section": "Training", "case": f"SDXL LoRA of {len(params)} tensors, one image"}
    yield {**row, "optimizer": "none", "ms": statistics.median(without.wall)}
    for name, own in zip(names, times):
        yield {
            **row,
            "optimizer": name,
            "ms": statistics.median(own.wall),
            **ratio_of(own, without),
        }
