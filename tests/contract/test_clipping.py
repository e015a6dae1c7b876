"""`max_grad_norm`, `skip_nonfinite`, and a norm that several optimizers share."""

import math

import pytest
import torch
from support import (
    REFUSED,
    SHAPES,
    assert_close,
    assert_same_bits,
    make_params,
    optim,
    params_of,
    set_grads,
    snapshot,
    train,
    twins,
)
from table import ALL, each


@each(ALL)
def test_clipping_is_a_step_on_scaled_gradients_and_does_not_rewrite_them(device, row):
    ours = make_params(device, torch.float64, SHAPES[1:])
    optimizer = row([{"params": ours[:4]}, {"params": ours[4:]}], lr=0.1, max_grad_norm=1.0)
    plain = row(twins(ours), lr=0.1)
    for scale in (1e-4, 1.0, 100.0):
        set_grads(ours, params_of(plain), scale=scale)
        kept = [p.grad.clone() for p in ours]
        norm = torch.nn.utils.clip_grad_norm_(params_of(plain), 1.0)
        optimizer.step()
        plain.step()
        assert_same_bits([p.grad for p in ours], kept)
        assert_close(optimizer.grad_norm, norm, 1e-12)
    assert_close(snapshot(optimizer), snapshot(plain), 1e-7)
    assert (optimizer.grad_norm.shape, optimizer.grad_norm.device.type) == ((), device)
    assert plain.grad_norm is None


@each(ALL)
@pytest.mark.parametrize("special", [1.0, 1e20, math.inf, math.nan])
def test_an_infinite_limit_only_measures(device, row, special):
    measuring = row(make_params(device, shapes=SHAPES[1:]), max_grad_norm=math.inf)
    plain = row(twins(params_of(measuring)))
    set_grads(params_of(measuring), params_of(plain))
    for optimizer in (measuring, plain):
        params_of(optimizer)[-1].grad[0, 0] = special
        optimizer.step()
    assert_same_bits(snapshot(measuring), snapshot(plain))
    exact = torch.cat([p.grad.double().flatten() for p in params_of(plain)]).norm()
    torch.testing.assert_close(measuring.grad_norm, exact.float(), equal_nan=True)


@each(ALL)
@pytest.mark.parametrize("special", [math.inf, math.nan])
@pytest.mark.parametrize("limit", [None, 1.0])
def test_skip_nonfinite(device, row, special, limit):
    params = make_params(device, shapes=SHAPES[1:])
    optimizer = row(
        params, skip_nonfinite=True, max_grad_norm=limit, ema_decay=None if row.by_rows else 0.5
    )
    train(optimizer, steps=2)
    before = snapshot(optimizer)
    params[-1].grad[-1, -1] = special
    optimizer.step()
    assert not optimizer.grad_norm.isfinite()
    assert_same_bits(snapshot(optimizer), before)
    train(optimizer, steps=1)
    assert optimizer.state[params[0]]["step"] == 3


@each(ALL)
@pytest.mark.parametrize("form", [lambda norm: norm, float], ids=["tensor", "float"])
def test_two_optimizers_that_share_a_norm_step_as_one(device, row, form):
    options = {"lr": 0.1, "max_grad_norm": 1.0, "skip_nonfinite": True}
    whole = row(make_params(device, shapes=SHAPES[1:]), **options)
    params = twins(params_of(whole))
    parts = row(params[:5], **options), row(params[5:], **options)
    for step in range(4):
        set_grads(params_of(whole), params)
        if step == 2:
            params[-1].grad[0, 0] = params_of(whole)[-1].grad[0, 0] = math.inf
        whole.step()
        norm = optim.grad_norm([p.grad for p in params])
        for part in parts:
            part.step(grad_norm=form(norm))
            assert part.grad_norm.item() == whole.grad_norm.item()
    assert_same_bits(params, params_of(whole))
    assert parts[0].state[params[0]]["step"] == 3


@pytest.mark.parametrize("norm", [-1.0, "1", torch.ones(2), torch.tensor(-1.0)], ids=str)
def test_a_bad_shared_norm_is_refused(norm):
    optimizer = optim.AdamW(make_params("cpu"), max_grad_norm=1.0)
    train(optimizer, steps=1)
    before = snapshot(optimizer)
    with pytest.raises(REFUSED, match="grad_norm: expected"):
        optimizer.step(grad_norm=norm)
    assert_same_bits(snapshot(optimizer), before)
