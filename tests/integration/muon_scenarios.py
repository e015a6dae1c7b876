"""Muon on several ranks, against Muon in one process on the whole matrices."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from integration.ranks import DEVICE, FOLDER, from_all_ranks, line, on_ranks, square, whole
from integration.step_scenarios import network
from routes import ROUTES
from support import (
    BF16,
    assert_close,
    assert_same_bits,
    optim,
    private_module,
    randn,
    relative_error,
)
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

Batch, stages = private_module("_muon.batch").Batch, private_module("_muon.waves")
schedule, exchange = private_module("_muon.schedule"), private_module("_muon.exchange")


@contextmanager
def counting():
    """The matrices that this rank orthogonalises, their operations, and its collectives."""
    counts, original = {"matrices": 0, "operations": 0}, Batch.orthogonalise

    def orthogonalise(batch, *memory):
        for iteration, offsets, _ in batch.stacks:
            counts["matrices"] += len(offsets)
            counts["operations"] += len(offsets) * iteration.operations
        original(batch, *memory)

    with (
        mock.patch.object(Batch, "orthogonalise", orthogonalise),
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as swap,
        mock.patch.object(exchange, "_all_gather", wraps=exchange._all_gather) as gather,
    ):
        yield counts
    counts["collectives"] = swap.call_count + gather.call_count


def of_each_rank(number):
    return [int(own) for own in from_all_ranks(torch.tensor(number))]


@contextmanager
def small_waves():
    stages._plan.cache_clear()
    with mock.patch.object(schedule, "DIRECTION_BYTES", 1000):
        yield
    stages._plan.cache_clear()


def assert_moved_alike(params, twins, start):
    for param, twin, first in zip(params, twins, start):
        assert relative_error([whole(param.to(DEVICE)) - first], [twin - first]) < 0.02


def follows_one_process(parallelize, part=None, **options):
    """Returns the model, and the counts of its last step."""
    place, parts = part or (dist.get_rank(), dist.get_world_size())
    alone = network()
    model, start = copy.deepcopy(alone), [p.detach().clone() for p in alone.parameters()]
    model = parallelize(model) or model
    optimizer = optim.Muon(optim.Muon.groups(model), lr=0.01, max_grad_norm=0.1, **options)
    reference = optim.Muon(optim.Muon.groups(alone), lr=0.01, max_grad_norm=0.1)
    for _ in range(3):
        batch = randn((64, 8), DEVICE)
        for own, rows, stepper in (
            (alone, batch, reference),
            (model, batch[place::parts], optimizer),
        ):
            stepper.zero_grad()
            (own(rows) - 1).square().mean().backward()
            # These gradients have a low rank, and the iteration would magnify their rounding.
            for param, twin in zip(own.parameters(), alone.parameters()):
                if own is alone:
                    twin.noise = randn(twin.shape, DEVICE) * twin.grad.norm()
                param.grad += placed_like(param, twin.noise)
            with counting() as counts:
                stepper.step()
        assert_close(optimizer.grad_norm, reference.grad_norm, 1e-3)
    assert_moved_alike(model.parameters(), alone.parameters(), start)
    return model, counts


def placed_like(param, value):
    own_part = private_module("_dtensor").own_part
    return own_part(value.to(param.device), param)


@on_ranks(1, 2, 4)
def muon_under_ddp():
    for group, once in ((None, False), (dist.group.WORLD, True)):
        model, counts = follows_one_process(
            nn.parallel.DistributedDataParallel, process_group=group
        )
        assert sum(of_each_rank(counts["matrices"])) == 4 * (1 if once else dist.get_world_size())
        assert counts["collectives"] == once
        for param in model.parameters():
            assert_same_bits(from_all_ranks(param), [param.detach().cpu()] * dist.get_world_size())


@on_ranks(1, 2, 4)
def muon_under_fsdp():
    _, counts = follows_one_process(lambda model: fully_shard(model, mesh=line()))
    assert sum(of_each_rank(counts["matrices"])) == 4
    assert counts["collectives"] == 2 * (dist.get_world_size() > 1)
    policy = CPUOffloadPolicy(pin_memory=DEVICE == "cuda")
    follows_one_process(lambda model: fully_shard(model, mesh=line(), offload_policy=policy))


@on_ranks(4)
def muon_with_replicas_of_shards():
    model, counts = follows_one_process(lambda model: fully_shard(model, mesh=square()))
    assert sum(of_each_rank(counts["matrices"])) == 8
    for param in model.parameters():
        shards = from_all_ranks(param.to_local())
        assert_same_bits(shards[:2], shards[2:])


@on_ranks(4)
def muon_with_shards_of_tensor_parallel():
    mesh = square(("data", "tensor"))

    def parallelize(model):
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["data"])

    _, counts = follows_one_process(parallelize, part=(mesh["data"].get_local_rank(), 2))
    assert sum(of_each_rank(counts["matrices"])) == 2 + 2 * 2


def layouts():
    """Uneven and empty shards of every kind of matrix."""
    mesh, batched = line(), {"matrices": "batched"}
    yield from (((7, 20), mesh, [place], {}) for place in (Shard(0), Shard(1), Replicate()))
    yield (1, 9), mesh, [Shard(0)], {}
    yield (13, 6), mesh, [Shard(0)], {"split": (7, 3, 3)}
    yield from (((5, 3, 2, 3), mesh, [Shard(d)], {"matrices": "flatten"}) for d in (0, 1))
    yield from (((3, 9, 5), mesh, [Shard(d)], batched) for d in (0, 1, 2))
    if dist.get_world_size() == 4:
        mesh = square()
        for places in ([Shard(0), Shard(1)], [Shard(0), Shard(0)], [Replicate(), Shard(1)]):
            yield (7, 19), mesh, places, {}
            yield (5, 7, 19), mesh, places, batched
        yield (1, 7, 3), mesh, [Shard(0), Shard(2)], batched


def sharded_and_whole(chosen, dtype=torch.float32, **options):
    """Two optimizers, and a function that gives them the same gradients."""
    twins = [randn(shape, DEVICE, dtype).requires_grad_() for shape, *_ in chosen]
    params = [
        nn.Parameter(distribute_tensor(twin.detach().clone(), mesh, places))
        for twin, (_, mesh, places, _) in zip(twins, chosen)
    ]

    def set_grads():
        for param, twin in zip(params, twins):
            twin.grad = randn(twin.shape, DEVICE, dtype)
            param.grad = distribute_tensor(twin.grad, param.device_mesh, param.placements)

    optimizers = [
        optim.Muon([{"params": [p], **own[3]} for p, own in zip(members, chosen)], 0.1, **options)
        for members in (params, twins)
    ]
    return params, twins, optimizers, set_grads


@on_ranks(1, 2, 4)
def muon_on_any_placement():
    for waves, dtype, options in (
        (mock.MagicMock(), torch.float32, {}),
        (small_waves(), BF16, {"master_weights": True}),
    ):
        params, twins, (ours, alone), set_grads = sharded_and_whole([*layouts()], dtype, **options)
        start = [twin.detach().float().clone() for twin in twins]
        with waves:
            for _ in range(2):
                set_grads()
                ours.step()
                alone.step()
        assert_moved_alike(map(ours.master_weight, params), map(alone.master_weight, twins), start)


@on_ranks(1, 2, 4)
def normuon_on_any_placement_and_among_replicas():
    def is_built(shape, mesh, placements, group):
        dims = [placement.dim for placement in placements if placement.is_shard()]
        return group.get("matrices") != "batched" or not any(0 < d < len(shape) - 2 for d in dims)

    chosen = [layout for layout in layouts() if is_built(*layout)]
    params, twins, (ours, alone), set_grads = sharded_and_whole(chosen, normuon_beta=0.8)
    replicas, start = ([twin.detach().clone() for twin in twins] for _ in range(2))
    groups = [{"params": [p], **own[3]} for p, own in zip(replicas, chosen)]
    shared = optim.Muon(groups, 0.1, normuon_beta=0.8, process_group=line().get_group())
    with small_waves():
        for _ in range(3):
            set_grads()
            for replica, twin in zip(replicas, twins):
                replica.grad = twin.grad
            for optimizer in (ours, alone, shared):
                optimizer.step()
    for members, optimizer in ((params, ours), (replicas, shared)):
        assert_moved_alike(members, twins, start)
        for param, twin in zip(members, twins):
            found = [optimizer.state[param], alone.state[twin]]
            moments = [entry["second_momentum_buffer"] for entry in found]
            torch.testing.assert_close(*moments, rtol=0.05, atol=1e-6)


@on_ranks(2)
def muon_compiled():
    params, twins, (ours, alone), set_grads = sharded_and_whole([*layouts()])
    start = [twin.detach().clone() for twin in twins]
    step = torch.compile(ours.step, backend="aot_eager")
    for _ in range(2):
        set_grads()
        step()
        alone.step()
    assert_moved_alike(params, twins, start)


@on_ranks(2, 4)
def muon_balances_its_work_and_leaves_whole_experts_alone():
    shapes = [(16, 64)] * 12 + [(16, 16)] * 9 + [(4, 16)] * 7
    *_, (ours, _), set_grads = sharded_and_whole([(s, line(), [Shard(0)], {}) for s in shapes])
    set_grads()
    with counting() as counts:
        ours.step()
    work = of_each_rank(counts["operations"])
    assert max(work) < 1.15 * min(work) and counts["collectives"] == 2

    experts = [((8, 6, 10), line(), [Shard(0)], {"matrices": "batched"})]
    *_, (ours, _), set_grads = sharded_and_whole(experts)
    set_grads()
    with counting() as counts:
        ours.step()
    assert (counts["matrices"], counts["collectives"]) == (8 // dist.get_world_size(), 0)


@on_ranks(2)
def muon_with_a_gradient_on_one_rank_alone():
    chosen = [((6, 20), line(), [Shard(0)], {})] * 2
    params, twins, (ours, alone), set_grads = sharded_and_whole(chosen, weight_decay=0)
    start = [twin.detach().clone() for twin in twins]
    set_grads()
    twins[0].grad[3:] = 0
    if dist.get_rank() == 1:
        params[0].grad = None
    ours.step()
    alone.step()
    assert_moved_alike(params, twins, start)


@on_ranks(1, 2)
def muon_resumes_both_halves_on_every_route():
    def build(**options):
        model = fully_shard(network(BF16), mesh=line())
        groups = optim.Muon.groups(model, adamw=["4"])
        groups[0]["ns_coefficients"] = [(3.4445, -4.775, 2.0315), (3.0, -3.2, 1.2)]
        return model, optim.Muon(groups, lr=0.01, master_weights=True, **options)

    def take_step(model, optimizer, batch):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return whole([optimizer.master_weight(param) for param in model.parameters()])

    for route in ("sharded", "flattened", "full", "broadcast"):
        folder = FOLDER / f"muon-{route}-{DEVICE}-{dist.get_world_size()}"
        folder.mkdir(exist_ok=True)
        source, target = build(state_dtype="int8"), build(state_dtype="int8", offload=True)
        take_step(*source, randn((16, 8), DEVICE, BF16))
        ROUTES[route].save(*source, folder)
        dist.barrier()
        ROUTES[route].load(*target, folder)
        batch = randn((16, 8), DEVICE, BF16)
        assert_same_bits(take_step(*target, batch), take_step(*source, batch))


@on_ranks(2, 4)
def muon_with_shards_and_replicas_in_one_process_group():
    mesh = line()
    for plain, sharded in (((32, 32), (8, 8)), ((8, 8), (16, 48))):
        twins = [randn(shape, DEVICE) for shape in (plain, sharded)]
        start = [twin.clone() for twin in twins]
        params = [twins[0].clone(), distribute_tensor(twins[1].clone(), mesh, [Shard(0)])]
        for param, twin in zip(params, twins):
            twin.grad = randn(twin.shape, DEVICE)
            param.grad = placed_like(param, twin.grad)
        optim.Muon(params, process_group=mesh.get_group()).step()
        optim.Muon(twins).step()
        assert_moved_alike(params, twins, start)
