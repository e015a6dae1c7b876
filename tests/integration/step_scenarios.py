"""Steps on several ranks. Each scenario compares with one process on the whole model."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from integration.ranks import DEVICE, from_all_ranks, line, on_ranks, square, whole
from pages import recipe
from support import BF16, PRECISIONS, assert_close, assert_same_bits, optim, randn, snapshot
from table import DENSE, ELEMENTWISE
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode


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


@on_ranks(1, 2)
def every_dense_rule_under_fsdp():
    for row in [*ELEMENTWISE, partial(optim.Lion, caution=True), partial(optim.Adan, caution=True)]:
        alone = network(torch.float64)
        model = copy.deepcopy(alone)
        fully_shard(model, mesh=line())
        optimizers = [row(own.parameters(), lr=0.01, weight_decay=0.1) for own in (model, alone)]
        for _ in range(4):
            batch = randn((16, 8), DEVICE, torch.float64)
            for own, optimizer in zip((model, alone), optimizers):
                optimizer.zero_grad()
                rows = batch if own is alone else batch[dist.get_rank() :: dist.get_world_size()]
                (own(rows) - 1).square().mean().backward()
                optimizer.step()
        for optimizer in optimizers:
            getattr(optimizer, "eval", lambda: None)()
        assert_close(whole(list(model.parameters())), list(alone.parameters()), 1e-6)


@on_ranks(1, 2, 4)
def mixed_placements():
    for cls, dtype, options in [
        *((row, torch.float32, {"ema_decay": 0.5}) for row in DENSE),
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


@on_ranks(1, 2)
def rows_of_a_replaced_parameter_change_ranks():
    rows = torch.tensor([6, -1, 0, 0, 3], device=DEVICE)
    for width, options in (
        (128, PRECISIONS["master_int8"]),
        (5, {"master_weights": True, "ema_decay": 0.5}),
    ):
        twin = randn((7, width), DEVICE, BF16)
        param = distribute_tensor(twin.clone(), line(), [Shard(0)])
        pair = [optim.AdamW([own], **options) for own in (param, twin)]
        set_grads([param], [twin])
        pair[1].step()
        param.copy_(distribute_tensor(twin, line(), [Shard(0)]))
        pair[0].load_state_dict(pair[1].state_dict())
        new = distribute_tensor(twin[rows], line(), [Shard(0)])
        pair[0].replace_parameter(param, new, rows)
        pair[1].replace_parameter(twin, twin[rows], rows)
        assert_same_bits(*(whole(own.state_dict()["state"]) for own in pair))
        new.grad = torch.ones_like(new)
        pair[0].step()


@on_ranks(2)
def two_pipeline_stages_share_a_norm():
    alone, rank = network(), dist.get_rank()
    stage = copy.deepcopy(alone[2:] if rank else alone[:2])
    optimizer = optim.AdamW(stage.parameters(), lr=0.01, eps=1e-6, max_grad_norm=0.1)
    reference = torch.optim.AdamW(alone.parameters(), lr=0.01, eps=1e-6)
    for _ in range(4):
        batch, between = randn((16, 8)), torch.empty(16, 32)
        if rank == 0:
            output = stage(batch)
            dist.send(output.detach(), 1)
            dist.recv(between, 1)
            output.backward(between)
        else:
            dist.recv(between, 0)
            (stage(between.requires_grad_()) - 1).square().mean().backward()
            dist.send(between.grad, 0)
        recipe("docs/distributed.md", "step_stage")(optimizer)

        (alone(batch) - 1).square().mean().backward()
        assert_close(optimizer.grad_norm, nn.utils.clip_grad_norm_(alone.parameters(), 0.1))
        assert optimizer.grad_norm > 0.1
        reference.step()
        stage.zero_grad()
        alone.zero_grad()
    assert_close(list(stage.parameters()), list((alone[2:] if rank else alone[:2]).parameters()))


@on_ranks(1, 2)
def fsdp1_refuses_what_it_cannot_save_or_measure():
    refusals = [("master_weights", True), ("state_dtype", torch.int8)]
    refusals += [("max_grad_norm", 1.0), ("skip_nonfinite", True)] * (dist.get_world_size() > 1)
    for use_orig_params in (False, True):
        model = FullyShardedDataParallel(
            network(BF16),
            device_id=torch.empty(0, device=DEVICE).device,
            use_orig_params=use_orig_params,
        )
        with pytest.raises(ValueError, match="FSDP1"):
            optim.Muon.groups(model)
        model(randn((4, 8), DEVICE, BF16)).sum().backward()
        for option, value in refusals:
            with pytest.raises(ValueError, match=f"{option}.*FSDP1"):
                optim.AdamW(model.parameters(), **{option: value}).step()
        optimizer = optim.AdamW(model.parameters(), max_grad_norm=1.0, rounding="stochastic")
        optimizer.step(grad_norm=model.clip_grad_norm_(torch.inf))
        saved = FullyShardedDataParallel.optim_state_dict(model, optimizer)
        assert dist.get_rank() or saved["state"]["0.weight"]["exp_avg"].shape == (32, 8)
        optimizer.load_state_dict(
            FullyShardedDataParallel.optim_state_dict_to_load(model, optimizer, saved)
        )
        optimizer.step(grad_norm=1.0)


@on_ranks(1, 2, 4)
def whole_models_in_float32_under_fsdp():
    wide, model = network(), network(BF16)
    model[3].requires_grad_(False)
    for module in (model[0], model):
        fully_shard(module, mesh=line())
    optimizer = optim.AdamW(
        model.parameters(), lr=0.1, master_weights=True, ema_decay=0.5, ema_warmup=False
    )
    optimizer.load_master_state_dict(model, wide.state_dict())
    expected = {k: v.to(BF16) if k[0] == "3" else v for k, v in wide.state_dict().items()}
    assert_same_bits(whole(optimizer.master_state_dict(model)), expected)

    batch = randn((4, 8), DEVICE, BF16)
    model(batch).sum().backward()
    optimizer.step()
    masters, averages = optimizer.master_state_dict(model), optimizer.ema_state_dict(model)
    halfway = {key: (value + expected[key]) / 2 for key, value in whole(masters).items()}
    assert_close(whole(averages), halfway, 1e-6)

    def output_with(weights):
        plain = network(BF16)
        plain.load_state_dict(whole(weights))
        return plain(batch)

    trained = output_with(model.state_dict())
    with torch.no_grad():
        model(batch)
        with optimizer.ema_weights():
            assert_same_bits(model(batch), output_with(averages))
        assert_same_bits(model(batch), trained)
    optimizer.load_master_state_dict(model, masters)
    assert_same_bits(whole(optimizer.master_state_dict(model)), whole(masters))


@on_ranks(1, 2)
def fsdp1_refuses_to_read_or_write_whole_weights():
    for use_orig_params in (False, True):
        model = FullyShardedDataParallel(
            network(),
            device_id=torch.empty(0, device=DEVICE).device,
            use_orig_params=use_orig_params,
        )
        optimizer = optim.AdamW(model.parameters(), lr=0.1, ema_decay=0.5)
        for _ in range(2):
            model(randn((4, 8), DEVICE)).sum().backward()
            optimizer.step()
        before, param = snapshot(optimizer), next(model.parameters())
        for call, *arguments in (
            (optimizer.ema_weights().__enter__,),
            (optimizer.ema_state_dict, model),
            (optimizer.set_master_weight, param, torch.zeros_like(param)),
            (optimizer.load_master_state_dict, model, network().state_dict()),
        ):
            with pytest.raises(RuntimeError, match="under FSDP1"):
                call(*arguments)
        assert_same_bits(snapshot(optimizer), before)
        optimizer.step()


@on_ranks(1, 2)
def writes_take_effect_while_fsdp_holds_gathered_weights():
    model, batch = network(BF16), randn((4, 8), DEVICE, BF16)
    plain, wide = copy.deepcopy(model), network().state_dict()
    for module in (model[0], model):
        fully_shard(module, mesh=line(), reshard_after_forward=False)
    optimizer = optim.AdamW(model.parameters(), master_weights=True)
    first, last = model[0].weight, model[4].weight

    def assert_written(expected):
        """Its forward has no backward, so it leaves the weights gathered."""
        plain.load_state_dict(expected)
        assert_same_bits(model(batch), plain(batch))
        assert not isinstance(model[0].weight, DTensor)

    expected = copy.deepcopy(plain.state_dict())
    assert_written(expected)
    for name, param in (("0.weight", first), ("4.weight", last)):
        expected[name] = wide[name]
        optimizer.set_master_weight(param, distribute_tensor(wide[name], line(), [Shard(0)]))
        assert_written(expected)
    optimizer.load_master_state_dict(model, wide)
    assert_written(wide)
    assert_same_bits(whole(optimizer.master_state_dict(model)), wide)


@on_ranks(1, 2)
def row_wise_adagrad_takes_shards_of_whole_rows():
    twin = randn((7, 6), DEVICE)
    params = [distribute_tensor(twin.clone(), line(), [Shard(dim)]) for dim in (0, 1)]
    twin.grad = randn(twin.shape, DEVICE)
    for param in params:
        param.grad = distribute_tensor(twin.grad, param.device_mesh, param.placements)
    for param in (twin, params[0]):
        optim.Adagrad([param], 0.1, second_moment="per_row", max_grad_norm=1.0).step()
    torch.testing.assert_close(params[0].full_tensor(), twin)
    if dist.get_world_size() > 1:
        with pytest.raises(ValueError, match="sharding by rows"):
            optim.Adagrad(params[1:], second_moment="per_row").step()
