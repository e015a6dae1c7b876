"""Stepping in backward on several ranks, against the same ranks stepping afterwards."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from integration.ranks import DEVICE, line, on_ranks, square, whole
from integration.step_scenarios import network
from support import BF16, PRECISIONS, assert_close, assert_same_bits, optim, private_module, randn
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def weights_after_training(model, make, in_backward):
    torch.manual_seed(dist.get_rank() // 2 if dist.get_world_size() == 4 else dist.get_rank())
    optimizer = make(model)
    handle = (
        optimizer.step_in_backward(model, max_param_grad_norm=None)
        if in_backward
        else mock.MagicMock()
    )
    for _ in range(3):
        with handle.accumulate():
            model(randn((16, 8), DEVICE, BF16)).square().mean().backward()
        model(randn((16, 8), DEVICE, BF16)).square().mean().backward()
        assert all(param.grad is None for param in model.parameters()) == in_backward
        optimizer.step()
        optimizer.zero_grad()
    return whole([optimizer.master_weight(param) for param in model.parameters()])


def adamw(model):
    options = PRECISIONS["int8"]
    return optim.AdamW(model.parameters(), lr=0.01, offload=True, **options)


def muon(model):
    return optim.Muon(optim.Muon.groups(model), lr=0.01, master_weights=True)


def steps_alike(mesh, split=lambda model: None):
    for make, compare in ((adamw, assert_same_bits), (muon, lambda a, b: assert_close(a, b, 2e-3))):
        torch.manual_seed(0)
        original, results = network(BF16), []
        for in_backward in (False, True):
            model = copy.deepcopy(original)
            split(model)
            for module in (model[2], model[3], model):
                fully_shard(module, mesh=mesh)
            with mock.patch.object(private_module("_backward.handle"), "BUCKET_ELEMENTS", 280):
                results.append(weights_after_training(model, make, in_backward))
        compare(*results)


@on_ranks(1, 2)
def backward_under_fsdp():
    steps_alike(line())


@on_ranks(1, 2)
def backward_goes_on_after_a_sharded_model_has_moved():
    def train(model, in_backward):
        def step(frees):
            model(randn((16, 8), DEVICE)).square().mean().backward()
            assert [param.grad is None for param in model.parameters()] == [frees] * 8
            optimizer.step()
            optimizer.zero_grad()

        torch.manual_seed(dist.get_rank())
        for module in (model[2], model):
            fully_shard(module, mesh=line())
        optimizer = optim.AdamW(model.parameters(), lr=0.01)
        if in_backward:
            handle = optimizer.step_in_backward(model, max_param_grad_norm=None)
        for _ in range(3):
            step(frees=in_backward)
            model.cpu().to(DEVICE)
        if in_backward:
            handle.remove()
        model.cpu().to(DEVICE)
        step(frees=False)
        return whole(list(model.parameters()))

    original = network()
    assert_same_bits(*(train(copy.deepcopy(original), own) for own in (True, False)))


@on_ranks(4)
def backward_on_a_square():
    mesh = square(("data", "tensor"))
    steps_alike(mesh)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    steps_alike(mesh["data"], lambda model: parallelize_module(model, mesh["tensor"], plan))


@on_ranks(1, 2)
def backward_under_ddp_is_refused():
    model = nn.parallel.DistributedDataParallel(network())
    for given in (model, model.module)[: dist.get_world_size()]:
        with pytest.raises(RuntimeError, match="DDP"):
            optim.AdamW(model.parameters()).step_in_backward(given, max_param_grad_norm=None)


@on_ranks(2)
def backward_with_replicas_that_come_later_is_refused():
    model = network()
    optimizer = optim.AdamW(model.parameters())
    with mock.patch.object(dist, "is_initialized", lambda: False):
        optimizer.step_in_backward(model, max_param_grad_norm=None)
    with pytest.raises(RuntimeError, match="drift"):
        model(randn((4, 8), DEVICE)).sum().backward()

    alone = init_device_mesh(DEVICE, (2, 1), mesh_dim_names=("copies", "shards"))["shards"]
    model = fully_shard(network(), mesh=alone)
    with pytest.raises(RuntimeError, match="drift"):
        optim.AdamW(model.parameters()).step_in_backward(model, max_param_grad_norm=None)


@on_ranks(1, 2)
def offloaded_gradients_refuse_ranks_and_shards_by_name():
    as_on_a_gpu = mock.patch.object(private_module("_state.pinned"), "gpu_of", lambda _: 0)
    with as_on_a_gpu, pytest.raises(RuntimeError, match="offload_gradients.*FSDP2"):
        optim.AdamW(fully_shard(network(), mesh=line()).parameters(), offload_gradients=True)
    if dist.get_world_size() == 1:
        return
    model = network()
    with mock.patch.object(dist, "is_initialized", lambda: False):
        early = optim.AdamW(model.parameters(), offload_gradients=True)
    with as_on_a_gpu:
        with pytest.raises(RuntimeError, match="offload_gradients.*DDP"):
            optim.AdamW(network().parameters(), offload_gradients=True)
        with pytest.raises(RuntimeError, match="offload_gradients.*DDP"):
            model(randn((4, 8), DEVICE)).sum().backward()
    assert not early.state
