"""Lamb against timm's."""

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
    relative_error,
    through_a_file,
    train,
    twins,
)

from benchmarks.peers import timm_module

OPTIONS = [
    {},
    {"weight_decay": 0},
    {"weight_decay": 0, "always_adapt": True},
    {"bias_correction": False, "grad_averaging": False, "max_grad_norm": None},
    {"trust_clip": True, "betas": (0.5, 0.8), "eps": 0.1, "max_grad_norm": 1e4},
]


def timm_lamb(params, **options):
    return timm_module("lamb").Lamb(params, **options)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_follows_timm(device, dtype, options):
    ours = [*make_params(device, dtype), torch.zeros(9, dtype=dtype, device=device)]
    pair = optim.Lamb(ours, lr=0.01, **options), timm_lamb(twins(ours), lr=0.01, **options)
    train(*pair, steps=100)
    assert_close(*map(params_of, pair), 1e-4 if dtype == torch.float32 else 1e-7)


def test_goes_on_from_a_checkpoint_of_timm(device):
    theirs = timm_lamb(make_params(device), lr=0.02, trust_clip=True, max_grad_norm=None)
    train(theirs)
    ours = optim.Lamb(twins(params_of(theirs)))
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    train(ours, theirs)
    assert_close(params_of(ours), params_of(theirs))


def test_a_checkpoint_of_adam_is_refused(device):
    adam = optim.Adam(make_params(device))
    train(adam, steps=1)
    with pytest.raises(ValueError, match="trust_clip"):
        optim.Lamb(params_of(adam)).load_state_dict(adam.state_dict())


@pytest.mark.parametrize("option", ["stochastic", "master", "master_int8"])
def test_bfloat16_follows_float32(device, option):
    ours = make_params(device, BF16, [(5000,), (33, 70)])
    first = twins(ours, dtype=torch.float32)
    pair = optim.Lamb(ours, lr=0.02, **PRECISIONS[option]), timm_lamb(twins(first), lr=0.02)
    train(*pair, steps=30)
    moves = [[w - p for w, p in zip(exact_weights(own), first)] for own in pair]
    assert relative_error(*moves) < {"stochastic": 0.1, "master": 1e-4, "master_int8": 0.05}[option]


def test_a_tensors_sums_do_not_depend_on_its_neighbours_or_the_threads(device):
    together = optim.Lamb(make_params(device, shapes=[(700, 301), (5,)]), max_grad_norm=None)
    alone = optim.Lamb(twins(params_of(together)[:1]), max_grad_norm=None)
    threads = torch.get_num_threads()
    train(together, steps=1)
    params_of(alone)[0].grad = params_of(together)[0].grad
    try:
        torch.set_num_threads(threads + 1)
        alone.step()
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(params_of(alone), params_of(together)[:1])
