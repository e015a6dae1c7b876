"""NorMuon against its formula in float64."""

import math

import pytest
import references
import torch
from support import (
    assert_close,
    assert_same_bits,
    make_params,
    optim,
    params_of,
    private_module,
    randn,
    relative_error,
    snapshot,
    train,
    twins,
)

BETA, KEY = 0.8, "second_momentum_buffer"


def evened(grad, moment):
    """The direction of one matrix, and its new moment."""
    height, width = grad.shape
    zero = torch.zeros_like(grad)
    ratio = math.sqrt(max(1, height / width))
    options = {"lr": 1, "weight_decay": 0, "momentum": 0, "nesterov": True}
    x = -references.muon(zero, grad, zero, **options)[0] / ratio
    moment = BETA * moment + (1 - BETA) * x.square().mean(int(height >= width), keepdim=True)
    y = x / moment.clamp(min=1e-10).sqrt()
    return ratio * y * x.norm() / y.norm(), moment


def matrices_of(tensor, group):
    stack = tensor.flatten(0, -3) if group.get("matrices") == "batched" else [tensor.flatten(1)]
    return [part for own in stack for part in own.split(group.get("split", len(own)))]


@pytest.mark.parametrize(
    ("shape", "group"),
    [
        *((shape, {}) for shape in [(24, 24), (80, 16), (16, 80), (33, 5), (5, 33), (9, 1)]),
        ((300, 31), {}),  # more than one part
        ((31, 300), {}),
        ((40, 3, 2, 2), {"matrices": "flatten"}),
        ((2, 3, 20, 8), {"matrices": "batched"}),
        ((48, 16), {"split": (32, 8, 8)}),
    ],
    ids=str,
)
def test_steps_follow_the_formula(device, shape, group):
    params = [torch.zeros(shape, device=device) for _ in range(2)]
    optimizer = optim.Muon([{"params": params, **group}], 1.0, 0.0, 0.0, normuon_beta=BETA)
    moments = [[0] * len(matrices_of(param, group)) for param in params]
    for _ in range(4):
        for param in params:
            # Neurons of very different sizes, which change from step to step.
            sizes = torch.rand(shape[0], *[1] * (len(shape) - 1)) * torch.rand(shape[-1]) + 0.02
            param.zero_().grad = (randn(shape) * sizes).to(device)
        optimizer.step()
        for param, own in zip(params, moments):
            grads = matrices_of(references.wide(param.grad), group)
            directions, own[:] = zip(*map(evened, grads, own))
            assert relative_error(matrices_of(-param, group), directions) < 0.02
            assert relative_error([optimizer.state[param][KEY]], own) < 0.02


def test_it_evens_out_what_muon_leaves_uneven(device):
    grad, spreads = (randn((64, 8)) * torch.logspace(-1, 0, 64)[:, None]).to(device), []
    for beta in (None, BETA):
        param = torch.zeros_like(grad)
        param.grad = grad
        optim.Muon([param], 1.0, 0.0, normuon_beta=beta).step()
        spreads.append(float(param.norm(dim=1).max() / param.norm(dim=1).min()))
    assert spreads[0] > 5 and spreads[1] < 1.02


def test_a_gradient_of_zero_moves_nothing(device):
    (param,) = make_params(device, shapes=[(6, 4)])
    before, param.grad = param.detach().clone(), torch.zeros_like(param)
    optimizer = optim.Muon([param], weight_decay=0, normuon_beta=BETA)
    optimizer.step()
    assert_same_bits([param, optimizer.state[param][KEY]], [before, torch.zeros(6)])


def test_only_the_group_that_skips_keeps_its_moments(device):
    params = make_params(device, shapes=[(6, 4), (6, 4)])
    groups = [{"params": params[:1], "skip_nonfinite": True}, {"params": params[1:]}]
    optimizer = optim.Muon(groups, normuon_beta=BETA)
    train(optimizer, steps=2)
    before = snapshot(optimizer)[1]
    params[0].grad[0, 0] = math.nan
    optimizer.step()
    after = snapshot(optimizer)[1]
    assert_same_bits(after[0], before[0])
    assert not torch.equal(after[1][KEY], before[1][KEY])


def test_experts_in_several_waves_find_their_moments(device, monkeypatch):
    params = make_params(device, shapes=[(9, 16, 24), (5, 24, 16)])
    whole, parted = (
        optim.Muon([{"params": own, "matrices": "batched"}], 0.5, normuon_beta=BETA)
        for own in (params, twins(params))
    )
    clear = private_module("_muon.waves")._plan.cache_clear
    for optimizer, limit in ((whole, 2**28), (parted, 2000)):
        monkeypatch.setattr(private_module("_muon.schedule"), "DIRECTION_BYTES", limit)
        clear()
        torch.manual_seed(1)
        train(optimizer, steps=3)
    clear()
    assert_close(snapshot(parted), snapshot(whole), 5e-3)


def test_moments_for_other_matrices_are_refused(device):
    optimizer = optim.Muon(make_params(device, shapes=[(8, 6)]), normuon_beta=BETA)
    train(optimizer, steps=1)
    before = snapshot(optimizer)
    optimizer.param_groups[0]["split"] = (4, 4)
    with pytest.raises(ValueError, match=rf"{KEY}.*\[12\].*\[8\]"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)
    with pytest.raises(ValueError, match=rf"{KEY}.*\[12\].*\[8\]"):
        optim.Muon(params_of(optimizer)).load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("beta", [1.0, -0.1, "0.9"])
def test_a_bad_beta_is_refused(beta):
    with pytest.raises((ValueError, TypeError), match="normuon_beta"):
        optim.Muon(make_params("cpu", shapes=[(8, 6)]), normuon_beta=beta)
