"""Small checkpoints that every later release must open, and the runs that they belong to.

From tests/, `torchrun --nproc-per-node 2 -m released_samples 3` writes data/format_3.tar.xz with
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
    3: {
        "stochastic_bfloat16": ("AdamW", BF16, {}),
        "stochastic_float16": ("AdamW", torch.float16, {}),
        "average": ("AdamW", torch.float32, {"ema_decay": 0.9}),
        "master_int8": _FORMAT_1["master_int8"],
        "no_first_moment": ("Adam", torch.float32, {"betas": (0.0, 0.9)}),
        "rows_int8": ("SelectiveAdam", torch.float32, PRECISIONS["int8"]),
        "Muon_neurons": ("Muon", torch.float32, {"normuon_beta": 0.9, "cautious_decay": True}),
        "ScheduleFree_int8": ("AdamWScheduleFree", BF16, PRECISIONS["master_int8"]),
        "AdEMAMix_int8": ("AdEMAMix", torch.float32, {**PRECISIONS["int8"], "t_alpha": 10}),
        "RMSprop": ("RMSprop", torch.float32, {"centered": True, "momentum": 0.9}),
        "Adagrad": ("Adagrad", torch.float32, {"second_moment": "per_row"}),
        "RAdam": ("RAdam", torch.float32, {}),
        "Lamb": ("Lamb", torch.float32, {}),
        "Adafactor": ("Adafactor", BF16, {**PRECISIONS["master"], "beta1": 0.9}),
        "CAME_int8": ("CAME", torch.float32, {**PRECISIONS["int8"], "lr": 1e-4}),
        "Prodigy": ("Prodigy", torch.float32, {"d0": 0.1}),
    },
}
# Their sums are added in another order on a GPU, and on another number of ranks.
_SUMMING = ("Lamb", "Adafactor", "CAME_int8", "Prodigy")
_APPROXIMATE_ON_A_GPU = ("master_int8", "rows_int8", "AdEMAMix_int8", *_SUMMING)


def has_noisy_weights(label):
    return label == "per_row" or label.startswith("stochastic")


def depends_on_the_shards(label):
    return "int8" in label or has_noisy_weights(label) or label in _SUMMING


def placed_like(param, value):
    if not isinstance(param, DTensor):
        return value
    return distribute_tensor(value, param.device_mesh, param.placements, src_data_rank=None)


def build(sample, device, mesh=None):
    name, dtype, options = sample
    weights = [Values(device)(shape, dtype) for shape in SHAPES]
    model = nn.ParameterList(distribute_tensor(w, mesh, [Shard(0)]) if mesh else w for w in weights)
    params = optim.Muon.groups(model) if name == "Muon" else model.parameters()
    rate = {"lr": 0.01, "relative_step": False} if name == "Adafactor" else {"lr": 0.01}
    return model, getattr(optim, name)(params, **rate | options)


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
    """Muon's products round otherwise on another machine."""
    expected = torch.load(folder / "after.pt")
    if label.startswith("Muon") or (device == "cuda" and label in _APPROXIMATE_ON_A_GPU):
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
