"""What every rank runs. Each scenario compares with one process on the whole model."""

import copy
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import PRECISIONS, assert_close, assert_same_bits, optim, params_of, randn
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

BF16 = torch.bfloat16
DEVICE, FOLDER = "cpu", None
# For each number of ranks, in order. Those that save come before those that resume.
SCENARIOS = {2: [], 4: [], 1: []}


def on_ranks(*counts):
    def register(scenario):
        for count in counts:
            SCENARIOS[count].append(scenario)
        return scenario

    return register


def line():
    return init_device_mesh(DEVICE, (dist.get_world_size(),))


def square(names=("outer", "inner")):
    return init_device_mesh(DEVICE, (2, 2), mesh_dim_names=names)


def whole(value):
    if not isinstance(value, DTensor):
        return value
    # Collectives have no int16.
    return (value.int() if value.dtype == torch.int16 else value).full_tensor().to(value.dtype)


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value.detach().cpu())
    return values


def network(dtype=torch.float32):
    """The last two layers shard unevenly, and the last leaves some ranks with nothing."""
    layers = [nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8), nn.Linear(8, 37), nn.Linear(37, 1)]
    return nn.Sequential(*layers).to(DEVICE, dtype)


def follows_one_process(parallelize, part=None, make=None, clip=0.1):
    """`part` is this rank's place among those that split the batch, and their number."""
    place, parts = part or (dist.get_rank(), dist.get_world_size())
    alone = network()
    model = copy.deepcopy(alone)
    model = parallelize(model) or model
    optimizer = (make or optim.AdamW)(model.parameters(), lr=0.01, eps=1e-6, max_grad_norm=clip)
    reference = torch.optim.AdamW(alone.parameters(), lr=0.01, eps=1e-6, foreach=False)
    for _ in range(4):
        batch = randn((16, 8), DEVICE)
        for own, rows, stepper in (
            (model, batch[place::parts], optimizer),
            (alone, batch, reference),
        ):
            stepper.zero_grad()
            (own(rows) - 1).square().mean().backward()
        if clip:
            norm = nn.utils.clip_grad_norm_(alone.parameters(), clip)
        optimizer.step()
        reference.step()
        if clip:
            assert norm > clip
            assert_close(optimizer.grad_norm, norm)
            assert len(set(map(float, from_all_ranks(optimizer.grad_norm)))) == 1
    assert_close([whole(p.to(DEVICE)) for p in model.parameters()], list(alone.parameters()), 1e-4)
    return optimizer


@on_ranks(1, 2)
def ddp():
    follows_one_process(nn.parallel.DistributedDataParallel)


@on_ranks(1, 2)
def zero_redundancy():
    def make(params, **options):
        return ZeroRedundancyOptimizer(params, optimizer_class=optim.AdamW, **options)

    optimizer = follows_one_process(nn.parallel.DistributedDataParallel, make=make, clip=None)
    optimizer.consolidate_state_dict()
    assert dist.get_rank() or len(optimizer.state_dict()["state"]) == 8


@on_ranks(1, 2, 4)
def fsdp():
    follows_one_process(lambda model: fully_shard(model, mesh=line()))


@on_ranks(1, 2)
def fsdp_with_cpu_offload():
    policy = CPUOffloadPolicy(pin_memory=DEVICE == "cuda")
    optimizer = follows_one_process(
        lambda model: fully_shard(model, mesh=line(), offload_policy=policy)
    )
    assert all(entry["exp_avg"].to_local().is_cpu for entry in optimizer.state.values())


@on_ranks(4)
def replicate_by_shard():
    follows_one_process(lambda model: fully_shard(model, mesh=square()))


@on_ranks(4)
def shard_by_tensor_parallel():
    mesh = square(("data", "tensor"))

    def parallelize(model):
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["data"])

    follows_one_process(parallelize, part=(mesh["data"].get_local_rank(), 2))


def mixed_parameters(dtype=torch.float32):
    """DTensors of different meshes and placements, and a plain tensor; and their whole twins."""
    layouts = [
        ((5, 3), line(), [Shard(0)]),
        ((4, 7), line(), [Shard(1)]),
        ((1, 9), line(), [Shard(0)]),
        ((6,), line(), [Replicate()]),
    ]
    if dist.get_world_size() == 4:
        mesh = square()
        layouts += [
            ((7, 5), mesh, [Shard(0), Shard(1)]),
            ((9,), mesh, [Replicate(), Shard(0)]),
            ((3,), mesh["outer"], [Shard(0)]),
        ]
    twins = [
        nn.Parameter(randn(shape, DEVICE, dtype))
        for shape in [*(layout[0] for layout in layouts), (11,)]
    ]
    params = [
        nn.Parameter(distribute_tensor(t.detach().clone(), *layout[1:]))
        for t, layout in zip(twins, layouts)
    ]
    return [*params, nn.Parameter(twins[-1].detach().clone())], twins


def set_grads(params, twins):
    for param, twin in zip(params, twins):
        twin.grad = randn(twin.shape, DEVICE, twin.dtype)
        param.grad = twin.grad.clone()
        if isinstance(param, DTensor):
            param.grad = distribute_tensor(param.grad, param.device_mesh, param.placements)


@on_ranks(1, 2, 4)
def mixed_placements():
    for cls, dtype, options in [
        (optim.Adam, torch.float32, {}),
        (optim.Adan, torch.float32, {}),
        (optim.AdamW, BF16, PRECISIONS["master"]),
    ]:
        params, twins = mixed_parameters(dtype)
        optimizer, reference = (cls(own, max_grad_norm=1.0, **options) for own in (params, twins))
        for _ in range(3):
            set_grads(params, twins)
            versions = [p._version for p in params]
            optimizer.step()
            reference.step()
            assert all(p._version > version for p, version in zip(params, versions))
        exact = torch.cat([t.grad.double().flatten() for t in twins]).norm()
        assert_close([optimizer.grad_norm, optim.grad_norm([p.grad for p in params])], [exact] * 2)
        assert_close(
            [whole(optimizer.master_weight(p)) for p in params],
            list(map(reference.master_weight, twins)),
        )


@on_ranks(1, 2, 4)
def functions_and_compat():
    results, both = [], mixed_parameters()
    set_grads(*both)
    for params in both:
        grads, states = (
            [p.grad for p in params],
            [[torch.zeros_like(p) for p in params] for _ in range(4)],
        )
        steps = [torch.zeros(()) for _ in params]
        optim.fused_adamw(
            params, grads, *states[:2], [], steps, False, 0.9, 0.99, 0.1, 0.1, 1e-8, False
        )
        optim.adan(
            params,
            grads,
            *states,
            steps,
            beta1=0.9,
            beta2=0.9,
            beta3=0.9,
            lr=0.1,
            weight_decay=0,
            eps=1e-8,
        )
        params[1].grad, state = None, {}
        for _ in range(2):
            optim.compat.step_adamw(
                state,
                {
                    "params": params,
                    "lr": 0.1,
                    "adamw_betas": (0.9, 0.95),
                    "adamw_eps": 1e-8,
                    "weight_decay": 0.1,
                },
            )
        results.append([whole(t).detach() for t in (*params, state[params[0]]["moment2"])])
    assert_same_bits(*results)


class RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.saw_dtensor = [], False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.__name__)
        self.saw_dtensor |= DTensor in types
        return op(*args, **kwargs or {})


@on_ranks(2, 4)
def one_call_and_a_collective_for_each_mesh_dimension():
    mesh = square() if dist.get_world_size() == 4 else line()
    placements = [[Shard(0), Shard(1)], [Shard(1), Replicate()], [Replicate(), Shard(0)]] * 5
    twins = [randn((6, 6), DEVICE) for _ in placements]
    params = [distribute_tensor(t, mesh, own[: mesh.ndim]) for t, own in zip(twins, placements)]
    set_grads(params, twins)
    optimizer = optim.AdamW(params, max_grad_norm=1.0)
    optimizer.step()
    with RecordOps() as record:
        optimizer.step()
    assert not record.saw_dtensor
    assert record.names.count("step.default") == 1
    assert record.names.count("allreduce_.default") == mesh.ndim
    assert not any("_local_scalar" in name for name in record.names)


@on_ranks(1)
def no_wait_for_the_gpu():
    params, twins = mixed_parameters()
    set_grads(params, twins)
    optimizer = optim.AdamW(params, max_grad_norm=1.0, skip_nonfinite=True)
    if DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    optimizer.step()
    if DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.grad_norm.device.type == DEVICE


@on_ranks(2)
def gradients_of_another_placement():
    twin = randn((6, 4), DEVICE)
    param, share = distribute_tensor(twin.clone(), line(), [Shard(0)]), randn((2, 6, 4), DEVICE)
    optimizer, reference = (optim.AdamW([p], max_grad_norm=1.0) for p in (param, twin))
    twin.grad = share.sum(0)
    for grad in (
        *[distribute_tensor(twin.grad, line(), [Shard(0)])] * 2,
        DTensor.from_local(share[dist.get_rank()], line(), [Partial()]),
        distribute_tensor(twin.grad, line(), [Shard(1)]),
    ):
        param.grad = grad
        optimizer.step()
        reference.step()
        assert_close([optimizer.grad_norm, optim.grad_norm([grad])], [reference.grad_norm] * 2)
        assert_close(whole(optimizer.state[param]["exp_avg"]), reference.state[twin]["exp_avg"])
    param.grad = twin.grad
    with pytest.raises(ValueError, match="grad of parameter 0.*expected a DTensor.*got a plain"):
        optimizer.step()
    assert_close(whole(param), twin)


@on_ranks(2)
def states_of_another_placement():
    param = distribute_tensor(torch.ones(2, 2, device=DEVICE), line(), [Shard(0)])
    param.grad = torch.ones_like(param)
    optimizer = optim.AdamW([param])
    optimizer.step()
    state = optimizer.state[param]
    state["exp_avg"] = state["exp_avg"].redistribute(placements=[Shard(1)])
    with pytest.raises((ValueError, RuntimeError), match="exp_avg of parameter 0"):
        optimizer.step()


@on_ranks(2, 4)
def all_ranks_skip_together_though_some_hold_nothing():
    twin = randn((1, 5), DEVICE)
    param = distribute_tensor(twin.clone(), line(), [Shard(0)])
    optimizer = optim.AdamW([param], skip_nonfinite=True)
    for value, steps in ((torch.inf, 0), (2.0, 1)):
        param.grad = torch.full_like(param, value)
        optimizer.step()
        assert_close(optimizer.grad_norm, torch.tensor(value * 5**0.5))
        assert optimizer.state[param]["step"] == steps
        assert torch.equal(whole(param), twin) != steps


@on_ranks(4)
def noise_is_shared_by_replicas_and_not_by_shards():
    torch.manual_seed(dist.get_rank())
    param = distribute_tensor(
        torch.ones(2, 9999, dtype=BF16, device=DEVICE), square(), [Replicate(), Shard(0)]
    )
    param.grad = -torch.ones_like(param)
    optim.AdamW([param], lr=2**-8, weight_decay=0, rounding="stochastic").step()
    shards = from_all_ranks(param.to_local())
    assert_same_bits(shards[:2], shards[2:])
    assert (shards[0] == shards[1]).float().mean().item() == pytest.approx(0.5, abs=0.03)


@on_ranks(1, 2, 4)
def selective_adam_on_sharded_rows():
    twins = [randn(shape, DEVICE) for shape in [(9,), (9, 15, 3)]]
    params = [distribute_tensor(twin.clone(), line(), [Shard(0)]) for twin in twins]
    optimizer, reference = (
        optim.SelectiveAdam(own, bias_correction="per_row") for own in (params, twins)
    )
    for placement in (None, Shard(0), Replicate()):
        set_grads(params, twins)
        mask = randn(9, DEVICE) > 0
        optimizer.step(distribute_tensor(mask, line(), [placement]) if placement else mask)
        reference.step(mask)
    optimizer.step()
    reference.step()
    assert_same_bits([whole(p) for p in params], twins)
    assert_same_bits(
        whole(optimizer.state[params[0]]["row_step"]), reference.state[twins[0]]["row_step"]
    )
    with pytest.raises(ValueError, match=r"mask: expected shape \[9\]"):
        optimizer.step(mask[:8])


SAVED = {
    "float32": (torch.float32, {}),
    "bfloat16": (BF16, {}),
    "master": (BF16, PRECISIONS["master"]),
    "int8": (BF16, PRECISIONS["master_int8"]),
}


def sharded_run(kind):
    dtype, options = SAVED[kind]
    model = fully_shard(network(dtype), mesh=line())
    return model, optim.AdamW(model.parameters(), lr=0.01, **options)


def seeded_steps(optimizer, seed):
    """Takes three steps, and returns all weights and states, whole."""
    torch.manual_seed(seed)
    params = params_of(optimizer)
    for _ in range(3):
        set_grads(params, [torch.empty(p.shape, dtype=p.dtype, device=DEVICE) for p in params])
        optimizer.step()
    return [
        {
            "weight": whole(p).detach(),
            **{k: whole(v) for k, v in sorted(optimizer.state[p].items())},
        }
        for p in params
    ]


def state_of(model, optimizer):
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer)))


def resume(kind, built_as=None):
    model, optimizer = sharded_run(built_as or kind)
    state = state_of(model, optimizer)
    checkpoint.load(state, checkpoint_id=FOLDER / kind)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    assert_same_bits(seeded_steps(optimizer, 2), torch.load(FOLDER / f"{kind}.pt"))


@on_ranks(2)
def save_checkpoints():
    for kind in SAVED:
        model, optimizer = sharded_run(kind)
        seeded_steps(optimizer, 1)
        checkpoint.save(state_of(model, optimizer), checkpoint_id=FOLDER / kind)
        continued = seeded_steps(optimizer, 2)
        if dist.get_rank() == 0:
            torch.save(continued, FOLDER / f"{kind}.pt")
        dist.barrier()
        resume(kind)
    for built_as in ("bfloat16", "master"):
        with pytest.raises(ValueError, match="their codes alone"):
            resume("int8", built_as)


@on_ranks(1, 4)
def resume_checkpoints_of_two_ranks():
    for kind in ("float32", "bfloat16", "master"):
        resume(kind)
    # torch refuses scales of another length, and the optimizer those that happen to fit.
    with pytest.raises((ValueError, checkpoint.CheckpointException), match="_scale|sharding"):
        resume("int8")


def main():
    global DEVICE, FOLDER
    DEVICE, FOLDER = sys.argv[1], Path(sys.argv[2])
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo", timeout=timedelta(seconds=120)
    )
    for scenario in SCENARIOS[dist.get_world_size()]:
        torch.manual_seed(0)
        scenario()
        dist.barrier()
        if dist.get_rank() == 0:
            print("passed", scenario.__name__, flush=True)
    dist.destroy_process_group()
    time.sleep(0.5)  # see the end of examples/fsdp.py


if __name__ == "__main__":
    main()
