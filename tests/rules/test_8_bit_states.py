"""How close 8-bit states stay to float32 ones, with a second moment and without one."""

import pytest
import references
import torch
from support import optim, relative_error


def int8_and_float32(device, gradient, size, steps=200, name="AdamW"):
    params = [torch.nn.Parameter(torch.zeros(size, device=device)) for _ in range(2)]
    optimizers = [
        getattr(optim, name)([p], eps=1e-15, weight_decay=0, state_dtype=dtype)
        for p, dtype in zip(params, (torch.int8, None))
    ]
    for step in range(steps):
        params[0].grad = params[1].grad = gradient(step).to(device)
        for optimizer in optimizers:
            optimizer.step()
    return params, optimizers


@pytest.mark.parametrize("scale", [1e-10, 1e-6, 1e-2, 1, 1e4])
@pytest.mark.parametrize("size", [100, 129, 4099])
@pytest.mark.parametrize("name", ["AdamW", "Adan"])
def test_int8_at_every_scale_and_size(device, name, scale, size):
    params, (packed, exact) = int8_and_float32(
        device, lambda _: scale * (torch.randn(size) + 0.3), size, name=name
    )
    assert relative_error(params[:1], params[1:]) < 0.04
    for key in set(exact.state[params[1]]) - {"step"}:
        assert relative_error(*(references.moments(own, key) for own in (packed, exact))) < 0.12


@pytest.mark.parametrize("outlier", [1e2, 1e5, 1e8])
@pytest.mark.parametrize("lasting", [False, True])
def test_int8_beside_an_outlier(device, outlier, lasting):
    def gradient(step):
        grad = 1e-4 * (torch.randn(1024) + 0.3)
        grad[::128] *= outlier if lasting or step == 10 else 1
        return grad

    params, _ = int8_and_float32(device, gradient, 1024)
    assert relative_error(params[:1], params[1:]) < 0.15


def test_int8_zero_blocks_and_zero_elements_stay_zero(device):
    active = (torch.arange(512) >= 200) & (torch.arange(512) % 3 == 0)
    params, (packed, _) = int8_and_float32(device, lambda _: torch.randn(512) * active, 512)
    for values in (
        params[0].cpu(),
        *references.moments(packed, "exp_avg"),
        *references.moments(packed, "exp_avg_sq"),
    ):
        assert torch.equal(values != 0, active)


@pytest.mark.parametrize("eps", [1e-8, 1e-30])
def test_int8_never_blows_up_an_update(device, eps):
    scales = 10 ** torch.empty(4096).uniform_(-18, 12)
    param = torch.nn.Parameter(torch.zeros(4096, device=device))
    optimizer = optim.AdamW([param], lr=1, eps=eps, weight_decay=0, state_dtype=torch.int8)
    for step in range(100):
        param.data.zero_()
        param.grad = (scales * torch.randn(4096) * (step % 20 < 3)).to(device)
        optimizer.step()
        assert param.abs().max() < 4


def momenta(device, gradient, steps=200):
    """Those of SGD in 8 bits and in float32, and then the weights."""
    params = [torch.zeros(1000, device=device) for _ in range(2)]
    optimizers = [
        optim.SGD([p], momentum=0.9, state_dtype=dtype) for p, dtype in zip(params, ("int8", None))
    ]
    for step in range(steps):
        params[0].grad = params[1].grad = gradient(step).to(device)
        for optimizer in optimizers:
            optimizer.step()
    return [references.moments(o, "momentum_buffer")[0] for o in optimizers], params


@pytest.mark.parametrize("scale", [1e-20, 1e-6, 1, 1e20])
def test_a_momentum_alone_at_every_scale(device, scale):
    (packed, exact), params = momenta(device, lambda _: scale * (torch.randn(1000) + 0.3))
    assert relative_error([packed], [exact]) < 0.03
    assert relative_error(params[:1], params[1:]) < 0.01


def test_a_momentum_alone_beside_a_lasting_outlier(device):
    sizes = torch.where(torch.arange(1000) % 128 == 0, 1000, 1)
    _, (packed, exact) = momenta(device, lambda _: sizes * (torch.randn(1000) + 0.3))
    assert relative_error([packed[sizes == 1]], [exact[sizes == 1]]) < 0.25


def test_a_momentum_alone_keeps_zeros_and_spreads_no_nan(device):
    grad = torch.randn(1000) * (torch.arange(1000) % 3 == 0)
    grad[[3, 600]] = torch.tensor([torch.nan, torch.inf])
    (packed, _), (weights, _) = momenta(device, lambda _: grad, steps=3)
    assert torch.equal(packed != 0, grad != 0)
    assert torch.equal(weights.isfinite().cpu(), grad.isfinite())
