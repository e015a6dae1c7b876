"""What is measured: a workload, a rule and options, and the fewest bytes that a step must move."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .workloads import WORKLOADS, Shape, frequent_ids, visible_sector_bytes

F32, BF16 = torch.float32, torch.bfloat16

PRECISIONS: dict[str, dict[str, Any]] = {
    "nearest": {"rounding": "nearest"},
    "master": {"master_weights": True},
    "stochastic, int8": {"rounding": "stochastic", "state_dtype": torch.int8},
    "master, int8": {"master_weights": True, "state_dtype": torch.int8},
}
AVERAGED, ONE_EACH = "averaged", "an optimizer each"
CAUTION, CAUTIOUS_DECAY, NORMUON = "caution", "cautious decay", "NorMuon"
ROW_COUNTERS, STRIDED, LR_SCALE = "per-row counters", "a row-strided view", "lr_scale"
_OPTIONS = {
    **PRECISIONS,
    AVERAGED: {"ema_decay": 0.999},
    CAUTION: {"caution": True},
    CAUTIOUS_DECAY: {"cautious_decay": True},
    NORMUON: {"normuon_beta": 0.95},
    ROW_COUNTERS: {"bias_correction": "per_row"},
}
# For each rule, how many states it keeps, and the options that give it those.
RULES: dict[str, tuple[int, dict[str, Any]]] = {
    "AdamW": (2, {}),
    "SelectiveAdam": (2, {}),
    "Adan": (4, {}),
    "AdamWScheduleFree": (2, {}),
    "Lamb": (2, {"max_grad_norm": None}),
    "Adafactor": (0, {"relative_step": False, "scale_parameter": False}),
    "CAME": (1, {}),
    "Prodigy": (4, {}),
    "AdEMAMix": (3, {}),
    "RMSprop": (1, {}),
    "Adagrad": (1, {}),
    "RAdam": (2, {}),
    "Lion": (1, {}),
    "Muon": (1, {}),
    "SGD": (1, {"momentum": 0.9}),
}
MORE_RULES = [
    name for name in RULES if name not in ("AdamW", "SelectiveAdam", "Adan", "Lion", "Muon", "SGD")
]


@dataclass(frozen=True)
class Case:
    section: str
    workload: str
    rule: str = "AdamW"
    dtype: torch.dtype = F32
    clip: bool = False
    # A key of PRECISIONS, a mask's name, one of the names above, "odd sizes", "offset views",
    # "a group each" or "DTensors".
    variation: str = ""
    mask: Tensor | None = None
    own_shapes: list[Shape] = field(default_factory=list)
    ids: Tensor | None = None  # of a sparse gradient, with duplicates

    @property
    def name(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return ", ".join(
            filter(None, [self.rule, self.workload, dtype, "clipped" * self.clip, self.variation])
        )

    @property
    def shapes(self) -> list[Shape]:
        shapes = self.own_shapes or WORKLOADS[self.workload]
        return [(math.prod(s) - 1,) for s in shapes] if self.variation == "odd sizes" else shapes

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def options(self) -> dict[str, Any]:
        return {**RULES[self.rule][1], **_OPTIONS.get(self.variation, {})}

    @property
    def is_beside_our_plain_step(self) -> bool:
        return self.variation in (ROW_COUNTERS, STRIDED, LR_SCALE, CAUTIOUS_DECAY, NORMUON)

    @property
    def extra_reads(self) -> int:
        """How many arrays a rule with sums must read again, less those that it need not write."""
        reads = {"Lamb": 3, "Adafactor": 2, "CAME": 4, "Prodigy": 2, CAUTION: 2}
        return reads.get(self.variation, reads.get(self.rule, 0))

    @property
    def bytes_held(self) -> float:
        """Per element: weight, gradient and state."""
        master = self.options.get("master_weights", False)
        state = (
            1 + 4 / 128 if self.options.get("state_dtype") else 4 if master else self.dtype.itemsize
        )
        average = 4 * (self.variation == AVERAGED)
        weight_and_grad = self.dtype.itemsize * (2 if self.ids is None else 1)
        return float(weight_and_grad + 2 * master + state * RULES[self.rule][0] + average)

    @property
    def floor_bytes(self) -> float:
        size = self.dtype.itemsize
        if self.ids is not None:
            return (len(self.ids) + 6 * len(self.ids.unique())) * self.shapes[0][1] * size
        if self.mask is not None:
            return 7 * sum(
                visible_sector_bytes(self.mask, width * size) for _, width in self.shapes
            )
        # Everything but the gradient is also written. Clipping reads that once more.
        return self.elements * (2 * self.bytes_held + size * (self.clip + self.extra_reads - 1))

    def make_params(self, device: str) -> list[Tensor]:
        offset = int(self.variation == "offset views")
        pool = torch.randn(2**20 + 7, device=device).mul_(0.02).to(self.dtype)

        # Repeating a pool is much quicker than drawing billions of numbers on a CPU.
        def filled(shape: Shape, values: Tensor) -> Tensor:
            flat = torch.empty(math.prod(shape) + offset, dtype=self.dtype, device=device)[offset:]
            whole = len(flat) // len(values) * len(values)
            flat[:whole].view(-1, len(values)).copy_(values)
            flat[whole:] = values[: len(flat) - whole]
            return flat.view(shape).detach()

        params, grads = [], pool.flip(0)
        for shape in self.shapes:
            param = filled(shape, pool)
            if self.ids is None:
                # A pattern that repeats has a low rank, where Muon's rounding errors are large.
                grad = torch.randn_like(param) if self.rule == "Muon" else filled(shape, grads)
            else:
                values = filled((len(self.ids), *shape[1:]), grads)
                grad = torch.sparse_coo_tensor(
                    self.ids[None], values, shape, check_invariants=False
                )
            if self.variation == STRIDED and shape == self.shapes[-1]:
                param = filled((shape[0], 3 + shape[1]), pool)[:, 3:]  # as sh[:, 1:]
            if self.variation == "DTensors":
                param, grad = _sharded(param, grad)
            params.append(torch.nn.Parameter(param))
            params[-1].grad = grad
        return list(params)


_meshes: dict[str, Any] = {}


def _sharded(*tensors: Tensor) -> list[Tensor]:
    """On a mesh of one rank, which costs the host what a larger one does.

    As under FSDP2, a parameter and its gradient share their placement.
    """
    from torch.distributed import HashStore, init_process_group
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    device, placements = tensors[0].device.type, [Shard(0)]
    if device not in _meshes:
        init_process_group(
            "nccl" if device == "cuda" else "gloo", store=HashStore(), rank=0, world_size=1
        )
        _meshes[device] = init_device_mesh(device, (1,))
    return [DTensor.from_local(tensor, _meshes[device], placements) for tensor in tensors]


def all_cases(device: str, masks: dict[str, Tensor]) -> Iterator[Case]:
    large = ["llama1b", "gpt2"] if device == "cuda" else ["gpt2"]
    for dtype in (F32, BF16):
        for workload in [*large, "resnet50", "lora", "tiny"]:
            yield Case("AdamW", workload, dtype=dtype)
    for dtype in (F32, BF16):
        for workload in large:
            yield Case("Clipping", workload, dtype=dtype, clip=True)
            yield Case("Adan", workload, "Adan", dtype)
            yield Case("Adan", workload, "Adan", dtype, clip=True)
        for rule in ("Lion", "SGD"):
            yield Case("Lion, SGD and averages", large[0], rule, dtype)
        yield Case("Lion, SGD and averages", large[0], dtype=dtype, variation=AVERAGED)
        for variation in ("odd sizes", "offset views"):
            yield Case("Layouts", "gpt2", dtype=dtype, variation=variation)
    many = "sdxl lora" if device == "cuda" else "small matrices"
    yield Case("More rules", many)
    for workload, dtype in [(large[0], F32), (large[0], BF16), (many, F32)]:
        yield Case("More rules", workload, dtype=dtype, variation=CAUTION)
        yield Case("More rules", workload, dtype=dtype, variation=CAUTIOUS_DECAY)
        for rule in MORE_RULES:
            yield Case("More rules", workload, rule, dtype)
    yield Case("Clipping", "lora", clip=True)
    for variation in ("a group each", "DTensors"):
        yield Case("Layouts", "lora", variation=variation)
    for variation in PRECISIONS:
        yield Case("Precision", large[0], dtype=BF16, variation=variation)
    yield Case("Precision", "lora", dtype=BF16, variation="master, int8")
    for workload in ["llama1b matrices", "gpt2 matrices", "moe"] * (device == "cuda") + ["lora"]:
        yield Case("Muon", workload, "Muon")
    yield Case(
        "Muon", "llama1b matrices" if device == "cuda" else "lora", "Muon", variation=NORMUON
    )
    for name, mask in masks.items():
        yield Case("Selective", "splats", "SelectiveAdam", variation=name, mask=mask.to(device))
    few = masks["random 30%"][:200_000].to(device)
    shapes: list[Shape] = [(len(few), width) for _, width in WORKLOADS["splats"]]
    yield Case("Selective", "200k splats", "SelectiveAdam", F32, False, ONE_EACH, few, shapes)
    mask = masks["random 30%"][:1_000_000].to(device)
    shapes = [(len(mask), width) for _, width in WORKLOADS["splats"]]
    for variation in (ROW_COUNTERS, STRIDED, LR_SCALE):
        yield Case("Row options", "1M splats", "SelectiveAdam", F32, False, variation, mask, shapes)
    rows = 20_000_000 if device == "cuda" else 2_000_000
    for count in (4096, 262_144):
        yield Case(
            "Sparse gradients", f"{rows // 10**6}M x 64 table", "SelectiveAdam",
            variation=f"{count} ids", own_shapes=[(rows, 64)],
            ids=frequent_ids(count, rows).to(device),
        )  # fmt: skip
    for size in [*(10**power for power in range(3, 10)), 4 * 10**9]:
        yield Case("Elements", f"{size:.0e} elements", dtype=BF16, own_shapes=[(size,)])
    for count in (1, 10, 100, 1000, 10_000):
        yield Case("Tensors", f"{count} tensors", own_shapes=[(1024,)] * count)


def is_quick(case: Case) -> bool:
    if case.mask is not None:
        return case.variation == "random 10%"
    small = (
        case.workload in ("resnet50", "lora")
        and case.dtype == F32
        and case.variation != "DTensors"
        and case.rule != "Muon"
    )
    return small or case.name in ("AdamW, gpt2, float32", "AdamW, gpt2, bfloat16")
