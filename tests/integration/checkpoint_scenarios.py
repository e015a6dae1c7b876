"""Class by precision by route, saved on one mesh and resumed on the same and on others."""

import pytest
import references
import released_samples
import torch
import torch.distributed as dist
from integration.ranks import DEVICE, FOLDER, line, on_ranks, square, whole
from pages import recipe
from released_samples import placed_like
from routes import ROUTES
from support import (
    BF16,
    PRECISIONS,
    assert_same_bits,
    exact_weights,
    optim,
    params_of,
    randn,
    relative_error,
)
from table import ALL, BY_LABEL
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

# Tensor parallelism cuts the first three, along these dimensions. Then come uneven shards, a
# filter, and a matrix that leaves some ranks with nothing.
SHAPES = [
    ((8, 512), 1),
    ((12, 40), 0),
    ((4, 6), 1),
    ((37,), None),
    ((6, 4, 3, 3), None),
    ((1, 37), None),
]
FORMATS = {
    "float32": (torch.float32, {}),
    "bfloat16_states": (torch.float32, {"state_dtype": torch.bfloat16}),
    "stochastic": (BF16, PRECISIONS["stochastic"]),
    "master": (BF16, {**PRECISIONS["master"], "ema_decay": 0.9}),
    "master_int8": (BF16, PRECISIONS["master_int8"]),
    "stochastic_int8": (BF16, PRECISIONS["int8"]),
}
# Noise differs from shard to shard, so only these go on bit for bit on another mesh.
NOISELESS = ["float32", "master"]
DISTRIBUTED = ["sharded", "flattened", "full", "broadcast"]


FULLY_TESTED = ("AdamW", "SelectiveAdam", "MomentumSGD", "PerRowAdam", "Muon", "CAME")


def cells():
    """AdamW has every pair of format and route. The others take turns at both."""
    for number, row in enumerate(ALL):
        for place, name in enumerate(FORMATS):
            is_its_turn = row.label in FULLY_TESTED or (number + place) % 3 == 0
            if not is_its_turn:
                continue
            # torch cannot load the full form of a state that is only a counter, its own SGD's too.
            usable = DISTRIBUTED if row.moments or "master" in name else DISTRIBUTED[:2]
            turn = usable[(number + place) % len(usable)]
            has_all = row.label == "AdamW" or (row.by_rows and name in ("float32", "stochastic"))
            for route in DISTRIBUTED if has_all else [turn]:
                yield row, name, route


def build(row, name, mesh, options=None):
    dtype, own_options = FORMATS[name]
    own_options = {k: v for k, v in own_options.items() if not (row.by_rows and k == "ema_decay")}
    model = nn.ParameterList(randn(shape, DEVICE, dtype) for shape, _ in SHAPES)
    if mesh.ndim == 2:
        for index, (_, dim) in enumerate(SHAPES):
            placement = Replicate() if dim is None or row.by_rows else Shard(dim)
            model[index] = distribute_tensor(
                model[index].detach(), mesh["tensor"], [placement], src_data_rank=None
            )
    holder = nn.Module()
    holder.weights = nn.Module()
    for index, param in enumerate(model):
        holder.weights.register_parameter(str(index), param)
    fully_shard(holder, mesh=mesh["data"] if mesh.ndim == 2 else mesh)
    return holder, row(
        holder.parameters(), lr=0.01, **(own_options if options is None else options)
    )


def take_steps(optimizer, seed):
    torch.manual_seed(seed)
    for _ in range(2):
        for param in params_of(optimizer):
            param.grad = placed_like(param, randn(param.shape, DEVICE, param.dtype))
        optimizer.step()


def contents(optimizer):
    """Whole weights and states. 8-bit moments are decoded, and have "8-bit" before their keys."""
    saved, result = whole(optimizer.state_dict()["state"]), []
    for weight, entry in zip(whole(exact_weights(optimizer)), saved.values()):
        packed = [key.removesuffix("_codes") for key in entry if key.endswith("_codes")]
        others = {
            k: v.clone() for k, v in entry.items() if not k.startswith((*packed, "block_layout"))
        }
        decoded = {f"8-bit {key}": references.decode_int8(optimizer, entry, key) for key in packed}
        result.append({"weight": weight, **others, **decoded})
    return result


def folder_of(mesh_name, *cell):
    return FOLDER / "-".join(map(str, (DEVICE if mesh_name == "one" else "cpu", mesh_name, *cell)))


def save(mesh, mesh_name, row, name, route):
    folder = folder_of(mesh_name, row, name, route)
    folder.mkdir(exist_ok=True)
    model, optimizer = build(row, name, mesh)
    take_steps(optimizer, 1)
    ROUTES[route].save(model, optimizer, folder)
    saved = contents(optimizer)
    take_steps(optimizer, 2)
    record = saved, whole(exact_weights(optimizer))
    if dist.get_rank() == 0:
        torch.save(record, folder / "record.pt")
    dist.barrier()


def resume(mesh, saved_on, row, name, route, is_same_mesh=False, options=None):
    folder = folder_of(saved_on, row, name, route)
    saved, continued = torch.load(folder / "record.pt", map_location="cpu")
    model, optimizer = build(row, name, mesh, options)
    ROUTES[route].load(model, optimizer, folder)
    for found, expected in zip(contents(optimizer), saved, strict=True):
        for key in [key for key in expected if "8-bit" in key and not is_same_mesh]:
            assert relative_error([found.pop(key)], [expected.pop(key)]) < 0.025
        assert_same_bits(found, expected)
    take_steps(optimizer, 2)
    weights = whole(exact_weights(optimizer))
    # Other meshes were saved on the CPU.
    is_exact = not row.adds_floats if DEVICE == "cpu" else row.is_same_on_every_device
    if is_same_mesh or (name in NOISELESS and is_exact):
        assert_same_bits(weights, continued)
    assert relative_error(weights, continued) < (6e-3 if "stochastic" in name else 2e-3)


def for_every(chosen, function):
    for cell in chosen:
        try:
            function(*cell)
        except BaseException as error:
            raise AssertionError(cell) from error


def save_and_resume(mesh, mesh_name, chosen):
    for_every(chosen, lambda *cell: save(mesh, mesh_name, *cell))
    for_every(chosen, lambda *cell: resume(mesh, mesh_name, *cell, is_same_mesh=True))


FILES = [(BY_LABEL["AdamW"], name, "torch.save") for name in FORMATS]
# Four ranks are slow on a small machine, and what depends on the mesh is the same for all rules.
ON_FOUR = [cell for cell in cells() if cell[0].label in ("AdamW", "PerRowAdam", "CAME")]


@on_ranks(2)
def two_ranks_resume_bit_for_bit():
    save_and_resume(line(), "two", [*cells(), *FILES])


@on_ranks(1)
def one_rank_resumes_bit_for_bit():
    save_and_resume(line(), "one", [*cells(), *FILES])


@on_ranks(1, 4)
def checkpoints_of_two_ranks_resume():
    mesh = line()
    for_every(ON_FOUR if mesh.size() == 4 else cells(), lambda *cell: resume(mesh, "two", *cell))


@on_ranks(4)
def a_tensor_parallel_mesh_resumes_its_own_and_those_of_two_ranks():
    mesh = square(("data", "tensor"))
    save_and_resume(mesh, "square", ON_FOUR)
    for_every(ON_FOUR, lambda *cell: resume(mesh, "two", *cell))


@on_ranks(1)
def checkpoints_of_a_tensor_parallel_mesh_resume():
    mesh = line()
    for_every(ON_FOUR, lambda *cell: resume(mesh, "square", *cell))


@on_ranks(2)
def all_ranks_refuse_what_an_optimizer_built_with_defaults_would_lose():
    mesh, row = line(), BY_LABEL["AdamW"]
    refusals = ValueError, KeyError, checkpoint.CheckpointException
    for route in DISTRIBUTED:
        with pytest.raises(refusals, match="built with|Missing key"):
            resume(mesh, "two", row, "master_int8", route, options={})
        with pytest.raises(refusals, match="built with|ema_decay"):
            resume(mesh, "two", row, "master", route, options={})


resume_through_one_file = recipe("docs/distributed.md", "resume_through_one_file")


@on_ranks(2)
def a_sharding_that_divides_runs_loads_through_one_file():
    def sharded(dim):
        weight = distribute_tensor(torch.zeros(6, 4, 3, 3, device=DEVICE), line(), [Shard(dim)])
        model = nn.ParameterList([weight])
        return model, optim.AdamW(model.parameters(), state_dtype=torch.int8)

    for saved_by, loaded_by in ((0, 1), (1, 0)):
        folder, (model, original) = FOLDER / f"by_{saved_by}", sharded(saved_by)
        take_steps(original, 1)
        ROUTES["sharded"].save(model, original, folder)
        model, optimizer = sharded(loaded_by)
        with pytest.raises(checkpoint.CheckpointException, match="Size mismatch"):
            ROUTES["sharded"].load(model, optimizer, folder)
        resume_through_one_file(model, optimizer, folder)
        (found,), (expected,) = contents(optimizer), contents(original)
        assert all(relative_error([found[key]], [expected[key]]) < 0.025 for key in expected)


@on_ranks(1, 2, 4)
def folders_of_every_release_resume():
    mesh = line()
    for version, samples in released_samples.SAMPLES.items():
        root = FOLDER / f"format_{version}"
        if dist.get_rank() == 0:
            released_samples.unpack(version, root)
        dist.barrier()
        for label, sample in samples.items():
            folder = root / label / "two_ranks"
            model, optimizer = released_samples.build(sample, DEVICE, mesh)
            needs_recipe = version == 1 and ("int8" in label or "master" in label)
            if needs_recipe:
                with pytest.raises(
                    checkpoint.CheckpointException, match="Missing key|Size mismatch"
                ):
                    ROUTES["sharded"].load(model, optimizer, folder)
            (resume_through_one_file if needs_recipe else ROUTES["sharded"].load)(
                model, optimizer, folder
            )
            weights = released_samples.take_steps(optimizer, DEVICE)
            expected = torch.load(folder / "after.pt")
            if mesh.size() == 2 or not released_samples.depends_on_the_shards(label):
                released_samples.assert_went_on(weights, label, folder, DEVICE)
            limit = 8e-3 if released_samples.has_noisy_weights(label) else 1e-3
            assert relative_error(weights, expected) < limit, label
