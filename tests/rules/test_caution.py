"""`caution` against timm's."""

import pytest
import torch
from support import (
    assert_close,
    assert_same_bits,
    make_params,
    optim,
    params_of,
    through_a_file,
    train,
    twins,
)

from benchmarks.peers import timm_module

PEERS = {"AdamW": ("adamw", "AdamWLegacy"), "Lion": ("lion", "Lion"), "Adan": ("adan", "Adan")}
CASES = [
    ("AdamW", {}),
    ("AdamW", {"amsgrad": True, "maximize": True}),
    ("Lion", {}),
    ("Lion", {"maximize": True}),
    ("Adan", {}),
    ("Adan", {"no_prox": True}),
]


def peer(name, params, **options):
    module, cls = PEERS[name]
    return getattr(timm_module(module), cls)(params, **options, caution=True, foreach=False)


# In float32, an update so near 0 that rounding gives it its sign would change the kept share.
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_follows_timm(device, name, options):
    ours, options = make_params(device, torch.float64), {"lr": 0.01, "weight_decay": 0.1, **options}
    pair = getattr(optim, name)(ours, caution=True, **options), peer(name, twins(ours), **options)
    train(*pair, steps=40)
    assert_close(*map(params_of, pair), 1e-9)


def test_adam_follows_timm_in_float32(device):
    ours = make_params(device, shapes=[(7,), (33, 5)])
    pair = optim.Adam(ours, caution=True), peer("AdamW", twins(ours), weight_decay=0)
    train(*pair, steps=40)
    assert_close(*map(params_of, pair))


@pytest.mark.parametrize("name", PEERS)
def test_a_kept_share_below_a_thousandth_counts_as_that(device, name):
    ours = [torch.zeros(5000, device=device)]
    pair = getattr(optim, name)(ours, caution=True), peer(name, twins(ours))
    for optimizer in pair:
        (param,) = params_of(optimizer)
        param.grad = torch.zeros_like(param)
        param.grad[17] = 1
        optimizer.step()
    assert_close(*map(params_of, pair))


def test_a_group_without_it_keeps_its_bits_and_its_keys(device):
    params = make_params(device, shapes=[(300,), (300,)])
    mixed = optim.AdamW([{"params": params[:1]}, {"params": params[1:], "caution": True}])
    plain = optim.AdamW(twins(params))
    train(mixed, plain)
    assert_same_bits(params[0], params_of(plain)[0])
    assert not torch.equal(params[1], params_of(plain)[1])
    assert "caution" not in plain.state_dict()["param_groups"][0]


@pytest.mark.parametrize("name", PEERS)
def test_a_checkpoint_of_timm_brings_it(device, name):
    theirs = peer(name, make_params(device, torch.float64))
    train(theirs)
    ours = getattr(optim, name)(twins(params_of(theirs)))
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    train(ours, theirs)
    assert_close(params_of(ours), params_of(theirs), 1e-9)
