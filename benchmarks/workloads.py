"""The shapes of real models, and visibility masks."""

from __future__ import annotations

from pathlib import Path

import numpy
import torch
from torch import Tensor

Shape = tuple[int, ...]

SPLAT_ROWS = 3_000_000


def _llama_projections(width: int, kv_width: int, hidden: int) -> list[Shape]:
    attention = [(width, width), (kv_width, width), (kv_width, width), (width, width)]
    return [*attention, (hidden, width), (hidden, width), (width, hidden)]


def _gpt2() -> list[Shape]:
    norm: list[Shape] = [(768,), (768,)]
    attention = [(768, 2304), (2304,), (768, 768), (768,)]
    mlp = [(768, 3072), (3072,), (3072, 768), (768,)]
    return [(50257, 768), (1024, 768), *[*norm, *attention, *norm, *mlp] * 12, *norm]


def _resnet50() -> list[Shape]:
    convolutions, inputs = [(64, 3, 7, 7)], 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            convolutions += [(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            convolutions += [(4 * width, inputs, 1, 1)] * (block == 0)
            inputs = 4 * width
    return [*(s for c in convolutions for s in (c, c[:1], c[:1])), (1000, 2048), (1000,)]


def _sdxl_lora() -> list[Shape]:
    layers = []
    for w in [640] * 10 + [1280] * 60:
        layers += [*[(w, w)] * 6, *[(w, 2048)] * 2, (8 * w, w), (w, 4 * w)]
    return [shape for outputs, inputs in layers for shape in ((16, inputs), (outputs, 16))]


WORKLOADS: dict[str, list[Shape]] = {
    "llama1b": [
        (128256, 2048),
        *[*_llama_projections(2048, 512, 8192), (2048,), (2048,)] * 16,
        (2048,),
    ],
    "gpt2": _gpt2(),
    "resnet50": _resnet50(),
    "lora": [s for o, i in _llama_projections(4096, 1024, 14336) * 32 for s in ((8, i), (o, 8))],
    "sdxl lora": _sdxl_lora(),
    "small matrices": [(8, 64)] * 400,
    "tiny": [(1024,)] * 1000,
    "splats": [(SPLAT_ROWS, width) for width in (3, 3, 4, 1, 3, 45)],
    # What Muon steps of a model: neither its embeddings nor its vectors.
    "llama1b matrices": _llama_projections(2048, 512, 8192) * 16,
    "llama8b matrices": _llama_projections(4096, 1024, 14336) * 32,
    "gpt2 matrices": [shape for shape in _gpt2()[2:] if len(shape) == 2],
    "moe": [(768, 2048)] * 768,
}


def masks(file: Path | None) -> dict[str, Tensor]:
    """`file` is a .npy or .npz whose first array is one mask or several. The first is repeated."""
    noise = torch.rand(SPLAT_ROWS, generator=torch.Generator().manual_seed(0))
    found = {"all": noise < 2}
    if file:
        array = numpy.load(file)
        array = array[array.files[0]] if file.suffix == ".npz" else array
        first = array.reshape(-1, array.shape[-1])[0] != 0
        found[f"{file.stem} {first.mean():.0%}"] = torch.from_numpy(numpy.resize(first, SPLAT_ROWS))
    found.update({f"random {share:.0%}": noise < share for share in (0.3, 0.1, 0.02)})
    found["runs of 250, 10%"] = (noise[: SPLAT_ROWS // 250] < 0.1).repeat_interleave(250)
    return found


def frequent_ids(count: int, rows: int) -> Tensor:
    """As in text and clicks, the nth most frequent id has a share of about 1 / n."""
    noise = torch.rand(count, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return (rows**noise).long() * 2_654_435_761 % rows  # a prime scatters them over the table


def visible_sector_bytes(mask: Tensor, row_bytes: int) -> int:
    """The bytes of the 64-byte sectors that hold a visible element."""
    starts = mask.nonzero().flatten() * row_bytes
    first, last = starts // 64, (starts + row_bytes - 1) // 64
    return 64 * int((last - first + 1).sum() - (first[1:] == last[:-1]).sum())
