"""AdamWScheduleFree against the package `schedulefree`."""

import pytest
import schedulefree
import torch
from support import (
    BF16,
    FORMATS,
    PRECISIONS,
    ROWS,
    assert_close,
    assert_same_bits,
    exact_weights,
    make_params,
    optim,
    params_of,
    randn,
    relative_error,
    snapshot,
    through_a_file,
    train,
    twins,
)
from table import format_name

OPTIONS = [
    {},
    {"weight_decay": 0.1, "warmup_steps": 30},
    {"r": 0.5, "weight_lr_power": 1.0, "betas": (0.95, 0.9), "eps": 0.1},
]
every_format = pytest.mark.parametrize(
    ("dtype", "options"), FORMATS, ids=[format_name(*own) for own in FORMATS]
)


def reference(params, **options):
    optimizer = schedulefree.AdamWScheduleFree(params, foreach=False, **options)
    optimizer.train()
    return optimizer


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_follows_the_reference_in_both_modes(device, dtype, options):
    ours = make_params(device, dtype)
    pair = optim.AdamWScheduleFree(ours, **options), reference(twins(ours), **options)
    tolerance = 2e-5 if dtype == torch.float32 else 1e-11
    for rate in (0.01, 0.03, 0.002):
        for optimizer in pair:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.train()
        train(*pair, steps=40)
        assert_close(*map(params_of, pair), tolerance)
        for optimizer in pair:
            optimizer.eval()
        assert_close(*map(params_of, pair), tolerance)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_goes_on_from_a_checkpoint_of_the_reference(device, mode):
    theirs = reference(make_params(device), lr=0.02, warmup_steps=8, r=1.0)
    train(theirs)
    getattr(theirs, mode)()
    ours = optim.AdamWScheduleFree(twins(params_of(theirs)))
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    theirs.train()
    train(ours, theirs)
    assert_close(params_of(ours), params_of(theirs))


@every_format
def test_evaluating_changes_no_bit_of_the_run(device, dtype, options):
    params = make_params(device, dtype, ROWS)
    paused, straight = (optim.AdamWScheduleFree(p, **options) for p in (params, twins(params)))
    train(paused, straight)
    paused.eval()
    assert not torch.equal(exact_weights(paused)[2], exact_weights(straight)[2])
    paused.train()
    assert_same_bits(snapshot(paused), snapshot(straight))
    paused.eval()
    train(paused, straight)  # a step calls train() itself
    assert_same_bits(snapshot(paused), snapshot(straight))


@every_format
def test_a_checkpoint_that_was_saved_while_evaluating_resumes(device, dtype, options):
    first = optim.AdamWScheduleFree(make_params(device, dtype, ROWS), **options)
    train(first)
    first.eval()
    second = optim.AdamWScheduleFree(twins(params_of(first)))
    second.load_state_dict(through_a_file(first.state_dict()))
    train(first, second)
    assert_same_bits(snapshot(second), snapshot(first))


@pytest.mark.parametrize("option", ["stochastic", "int8", "master", "master_int8"])
def test_z_is_as_precise_as_a_weight(device, option):
    ours = make_params(device, BF16, [(20000,)])
    first = twins(ours, dtype=torch.float32)
    pair = (
        optim.AdamWScheduleFree(ours, 0.03, **PRECISIONS[option]),
        reference(twins(first), lr=0.03),
    )
    train(*pair, steps=30)
    moves = [[exact_weights(own)[0] - first[0]] for own in pair]
    assert relative_error(*moves) < {"master": 1e-4, "master_int8": 0.02}.get(option, 0.15)


def test_a_skipped_step_advances_nothing(device):
    params = make_params(device, shapes=ROWS)
    pair = [optim.AdamWScheduleFree(p, skip_nonfinite=True) for p in (params, twins(params))]
    train(*pair)
    train(pair[0], steps=1, scale=torch.inf)
    assert_same_bits(*map(snapshot, pair))


def test_a_new_rows_z_starts_at_its_weight(device):
    (old,) = make_params(device, shapes=[(4, 3)])
    optimizer = optim.AdamWScheduleFree([old])
    train(optimizer)
    z, new = optimizer.state[old]["z"].clone(), torch.nn.Parameter(randn((3, 3), device))
    optimizer.replace_parameter(old, new, [2, -1, 0])
    assert_same_bits(optimizer.state[new]["z"], torch.stack([z[2], new.detach()[1], z[0]]))


def test_weights_that_are_loaded_after_the_state_was_made_are_not_pulled_back(device):
    params = make_params(device, shapes=ROWS)
    early = optim.AdamWScheduleFree(params, lr=0)
    train(early, steps=1, scale=0)  # as a distributed checkpoint does
    early.param_groups[0]["lr"] = 0.01
    with torch.no_grad():
        torch._foreach_add_(params, 5)
    before = twins(params)
    train(early, steps=3)
    assert all((p - old).abs().max() < 0.1 for p, old in zip(params, before))


@pytest.mark.parametrize("option", ["stochastic", "master"])
def test_weights_that_are_loaded_while_evaluating_become_the_average(device, option):
    params = make_params(device, BF16, ROWS)
    optimizer = optim.AdamWScheduleFree(params, **PRECISIONS[option])
    train(optimizer)
    optimizer.eval()
    best = [param.detach() + 1 for param in params]
    with torch.no_grad():
        torch._foreach_copy_(params, best)
    optimizer.train()
    optimizer.eval()
    assert_close(params, best, 0.02)
