"""Small checkpoints that every later release must open, and the runs that they belong to.

From tests/, `torchrun --nproc-per-node 2 -m released_samples 2` writes data/format_2.tar.xz with
the build that `kernels` loads. Use the oldest torch that is supported, so that all can read it.
"""

import os
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from recorded_bits import Values
from routes import ROUTES
from support import (
    BF16,
    PRECISIONS,
    ROOT,
    assert_close,
    assert_same_bits,
    exact_weights,
    optim,
    params_of,
)
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh

SHAPES = [(5,), (4, 128), (7, 45)]
_FORMAT_1 = {
    "AdamW": ("AdamW", torch.float32, {"amsgrad": True, "max_grad_norm": 1e9}),
    "Adam": ("Adam", torch.float16, {"state_dtype": torch.float32, "weight_decay": 0.1}),
    "Adan": ("Adan", BF16, {}),
    "per_row": ("SelectiveAdam", BF16, {"bias_correction": "per_row", "rounding": "stochastic"}),
    "master": ("AdamW", BF16, PRECISIONS["master"]),
    "master_int8": ("AdamW", BF16, PRECISIONS["master_int8"]),
    "Adan_int8": ("Adan", torch.float32, PRECISIONS["int8"]),
}
SAMPLES = {
    1: _FORMAT_1,
    2: {
        **_FORMAT_1,
        "Lion_int8": ("Lion", BF16, {**PRECISIONS["master_int8"], "ema_decay": 0.9}),
        "SGD_int8": ("SGD", torch.float32, {**PRECISIONS["int8"], "momentum": 0.9}),
        "Muon_int8": ("Muon", BF16, {**PRECISIONS["master_int8"], "offload": True}),
        "bfloat16": ("AdamW", BF16, {}),
        "float16": ("AdamW", torch.float16, {}),
        "average": ("AdamW", torch.float32, {"ema_decay": 0.9}),
        "row_squares": (
            "SelectiveAdam",
            BF16,
            {"second_moment": "per_row", **PRECISIONS["master"]},
        ),
    },
}


def placed_like(param, value):
    if not isinstance(param, DTensor):
        return value
    return distribute_tensor(value, param.device_mesh, param.placements, src_data_rank=None)


def build(sample, device, mesh=None):
    name, dtype, options = sample
    weights = [Values(device)(shape, dtype) for shape in SHAPES]
    model = nn.ParameterList(distribute_tensor(w, mesh, [Shard(0)]) if mesh else w for w in weights)
    params = optim.Muon.groups(model) if name == "Muon" else model.parameters()
    return model, getattr(optim, name)(params, lr=0.01, **options)


def take_steps(optimizer, device):
    """Returns the whole weights in float32, and then AdamW's averages."""
    values = Values(device)
    for _ in range(3):
        for param in params_of(optimizer):
            param.grad = placed_like(param, values(param.shape, param.dtype).flip(0))
        optimizer.step()
    weights = exact_weights(optimizer)
    if isinstance(optimizer, optim.AdamW):
        weights += [entry["ema"].clone() for entry in optimizer.state.values() if "ema" in entry]
    return [w.full_tensor().cpu() if isinstance(w, DTensor) else w.cpu() for w in weights]


def assert_went_on(weights, label, folder, device):
    """Muon's products round otherwise on another machine, and 8-bit Adam on a GPU."""
    expected = torch.load(folder / "after.pt")
    if label.startswith("Muon") or (label, device) == ("master_int8", "cuda"):
        return assert_close(weights, expected, 2e-4)
    assert_same_bits(weights, expected)


def unpack(version, folder):
    """For each sample, `alone` and `two_ranks` hold a checkpoint and the weights after it."""
    with tarfile.open(ROOT / f"tests/data/format_{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


def _write(label, sample, mesh):
    for kind, route in (("alone", "torch.save"), ("two_ranks", "sharded")):
        model, optimizer = build(sample, "cpu", mesh if kind == "two_ranks" else None)
        take_steps(optimizer, "cpu")
        folder = Path(label, kind)
        folder.mkdir(parents=True, exist_ok=True)
        if kind == "two_ranks" or dist.get_rank() == 0:
            ROUTES[route].save(model, optimizer, folder)
        after = take_steps(optimizer, "cpu")
        if dist.get_rank() == 0:
            torch.save(after, folder / "after.pt")


def main(version):
    dist.init_process_group("gloo")
    mesh, folder = init_device_mesh("cpu", (2,)), [tempfile.mkdtemp()]
    dist.broadcast_object_list(folder)
    os.chdir(folder[0])  # a distributed checkpoint records its path
    for label, sample in SAMPLES[version].items():
        _write(label, sample, mesh)
    if dist.get_rank() == 0:
        with tarfile.open(ROOT / f"tests/data/format_{version}.tar.xz", "w:xz") as archive:
            for label in SAMPLES[version]:
                archive.add(label)
    dist.destroy_process_group()
    time.sleep(0.5)  # see the end of examples/fsdp.py


if __name__ == "__main__":
    main(int(sys.argv[1]))
