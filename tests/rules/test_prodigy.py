"""Prodigy against `prodigyopt`."""

import copy

import prodigyopt
import pytest
import torch
from support import (
    BF16,
    PRECISIONS,
    assert_close,
    assert_same_bits,
    exact_weights,
    make_params,
    optim,
    params_of,
    randn,
    snapshot,
    through_a_file,
    twins,
)

SHAPES = [(7,), (33, 5), (16, 640), (6, 4, 3, 3)]
OPTIONS = [
    {},
    {"weight_decay": 0.1, "use_bias_correction": True, "safeguard_warmup": True},
    {"weight_decay": 0.1, "decouple": False, "beta3": 0.9, "d0": 1e-4, "d_coef": 0.5},
    {"betas": (0.0, 0.9), "growth_rate": 1.2, "eps": 0.1},
    {"slice_p": 11},
]


def descend(*optimizers, steps=20):
    """Towards ones, with noise. The estimate grows only if the gradients agree over time."""
    for _ in range(steps):
        for params in zip(*map(params_of, optimizers)):
            noise = randn(params[0].shape, params[0].device)
            for param in params:
                param.grad = (param.detach() - 1 + noise).to(param.dtype)
        for optimizer in optimizers:
            optimizer.step()


def d_of(optimizer):
    return float(optimizer.param_groups[-1]["d"])


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_follows_the_reference(device, dtype, options):
    params = [torch.zeros(shape, dtype=dtype, device=device) for shape in SHAPES]
    params[-1] = params[-1].contiguous(memory_format=torch.channels_last)
    pair = optim.Prodigy(params, **options), prodigyopt.Prodigy(twins(params), **options)
    tolerance = 1e-3 if dtype == torch.float32 else 1e-9
    for rate in (0.0, 0.5, 1.0, 0.3):
        for optimizer in pair:
            optimizer.param_groups[0]["lr"] = rate
        descend(*pair, steps=60)
        assert d_of(pair[0]) == pytest.approx(d_of(pair[1]), rel=tolerance)
    assert d_of(pair[0]) > 1e-3
    assert_close(*map(params_of, pair), tolerance)


def test_each_groups_own_rate_goes_into_the_shared_sums(device):
    params, rates = make_params(device, torch.float64, SHAPES[:2]), [1.0, 0.25]
    optimizer = optim.Prodigy([{"params": [p], "lr": lr} for p, lr in zip(params, rates)], d0=0.01)
    first = twins(params)
    d, numerator, beta3 = 0.01, 0.0, 0.999**0.5
    sums = [torch.zeros_like(p) for p in params]
    for _ in range(12):
        before = twins(params)
        descend(optimizer, steps=1)
        numerator *= beta3
        for p, old, start, s, lr in zip(params, before, first, sums, rates):
            numerator += d / 0.01 * d * lr * float((p.grad * (start - old).detach()).sum())
            s.mul_(beta3).add_(p.grad, alpha=d / 0.01 * d * lr)
        d = max(d, numerator / sum(float(s.abs().sum()) for s in sums))
        assert d_of(optimizer) == pytest.approx(d, rel=1e-9)
    assert d > 0.02


def test_parameters_that_take_turns_share_one_estimate(device):
    params = make_params(device, torch.float64, SHAPES[:2])
    pair = optim.Prodigy(params, d0=0.01), prodigyopt.Prodigy(twins(params), d0=0.01)
    for step in range(20):
        for optimizer in pair:
            optimizer.zero_grad()
            param = params_of(optimizer)[step // 3 % 2]
            param.grad = param.detach() - 1
            optimizer.step()
    assert d_of(pair[0]) == pytest.approx(d_of(pair[1])) and d_of(pair[0]) > 0.02
    assert_close(*map(params_of, pair), 1e-9)


@pytest.mark.parametrize("options", [OPTIONS[0], *OPTIONS[3:]], ids=str)
def test_goes_on_from_a_checkpoint_of_the_reference(device, options):
    params = make_params(device, torch.float64, SHAPES)
    params[1].data.zero_()  # as LoRA's second factor starts
    theirs = prodigyopt.Prodigy(params, **options)
    descend(theirs)
    ours = optim.Prodigy(twins(params))
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    descend(ours, theirs)
    assert d_of(ours) == pytest.approx(d_of(theirs))
    assert_close(params_of(ours), params_of(theirs), 1e-8)


@pytest.mark.parametrize("option", ["stochastic", "int8", "master", "master_int8"])
def test_bfloat16_finds_the_rate_of_float32(device, option):
    params = make_params(device, BF16, [(300, 200)])
    pair = optim.Prodigy(params, **PRECISIONS[option])
    pair = pair, prodigyopt.Prodigy(twins(params, dtype=torch.float32))
    descend(*pair, steps=100)
    assert d_of(pair[0]) == pytest.approx(d_of(pair[1]), rel=0.5)
    ours, theirs = ((exact_weights(own)[0] - 1).square().mean() for own in pair)
    assert ours < 1.5 * theirs < 1


def test_the_estimate_is_a_tensor_in_the_groups_and_a_number_in_a_checkpoint(device):
    optimizer = optim.Prodigy(make_params(device, shapes=SHAPES), skip_nonfinite=True)
    descend(optimizer)
    optimizer.add_param_group({"params": make_params(device, shapes=[(3,)]), "lr": 0.5})
    descend(optimizer, steps=1)
    assert optimizer.param_groups[1]["d"].device.type == device and d_of(optimizer) > 1e-5
    assert [group["d"] for group in optimizer.state_dict()["param_groups"]] == [d_of(optimizer)] * 2

    twin = copy.deepcopy(optimizer)
    params_of(optimizer)[0].grad.fill_(torch.nan)
    optimizer.step()
    descend(optimizer, twin)
    assert_same_bits(snapshot(optimizer), snapshot(twin))


def test_what_cannot_share_one_estimate_is_refused():
    model = torch.nn.Linear(3, 3)
    with pytest.raises(ValueError, match="d_coef"):
        optim.Prodigy([{"params": [model.weight]}, {"params": [model.bias], "d_coef": 2}])
    with pytest.raises(RuntimeError, match="step_in_backward is not built for prodigy"):
        optim.Prodigy(model.parameters()).step_in_backward(model, max_param_grad_norm=None)


@pytest.mark.slow
def test_the_first_step_may_be_compiled(device):
    params = make_params(device, shapes=SHAPES[:2])
    pair = optim.Prodigy(params), copy.deepcopy(optim.Prodigy(params)), optim.Prodigy(twins(params))
    for optimizer in pair[:2]:
        optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    descend(*pair, steps=5)
    assert_same_bits(list(map(snapshot, pair)), [snapshot(pair[2])] * 3)
    assert d_of(pair[0]) == d_of(pair[1]) == d_of(pair[2]) > 1e-6
