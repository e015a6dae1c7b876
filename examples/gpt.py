"""A GPT and the text that it learns, byte by byte."""

from __future__ import annotations

import math
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    """GPT-2's architecture. Called on rows of tokens, it returns the next-token loss."""

    def __init__(
        self, width: int, layers: int, heads: int, context: int, vocabulary: int = 256
    ) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def forward(self, rows: Tensor) -> Tensor:
        x = functional.embedding(rows[:, :-1], self.tokens) + self.positions
        logits = functional.linear(self.norm(self.blocks(x)), self.tokens)
        return functional.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten())


def language_reference() -> bytes:
    """About 0.5 MB of English: the part of Python's manual that `help()` shows."""
    return "\n".join(topics.values()).encode()


def standard_library() -> bytes:
    """About 10 MB of code and its documentation."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "encodings"}
    files = sorted(f for f in root.rglob("*.py") if not left_out & set(f.relative_to(root).parts))
    return b"".join(file.read_bytes() for file in files)


def as_rows(text: bytes, context: int) -> Tensor:
    """The text in rows of `context + 1` bytes, always shuffled the same way."""
    count = len(text) // (context + 1)
    if count < 64:
        raise SystemExit(f"the text must have at least {64 * (context + 1)} bytes")
    rows = torch.frombuffer(bytearray(text[: count * (context + 1)]), dtype=torch.uint8).view(
        count, -1
    )
    return rows[torch.randperm(count, generator=torch.Generator().manual_seed(0))].long()


def warmup_and_cosine(step: int, steps: int) -> float:
    return min(1, 20 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2
