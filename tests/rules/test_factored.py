"""Adafactor against transformers', and CAME against `came-pytorch`."""

import came_pytorch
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

# Vectors, filters, thin factors, and matrices that have several tiles each way, with ragged ends.
SHAPES = [(), (7,), (5000,), (33, 5), (1, 1), (16, 640), (1280, 16), (6, 4, 3, 3), (70, 90, 1, 1)]
TILED = [(600, 520), (515, 259), (3, 300, 264), (40, 5, 300), (2100, 8), (900, 3, 3)]
OWN_RATE = {"lr": 0.01, "relative_step": False, "scale_parameter": False}
CASES = [
    ("Adafactor", {}),
    ("Adafactor", {"warmup_init": True, "weight_decay": 0.1}),
    ("Adafactor", OWN_RATE),
    ("Adafactor", {**OWN_RATE, "beta1": 0.9, "weight_decay": 0.1, "clip_threshold": 0.5}),
    ("Adafactor", {**OWN_RATE, "scale_parameter": True, "eps": (0.1, 2.0), "decay_rate": -0.5}),
    ("CAME", {"lr": 1e-3}),
    ("CAME", {"lr": 1e-3, "betas": (0.5, 0.8, 0.9), "eps": (0.1, 0.2), "weight_decay": 0.1}),
    ("CAME", {"lr": 1e-3, "clip_threshold": 0.5}),
    ("Adafactor", {**OWN_RATE, "clip_threshold": float("inf")}),
]
both = pytest.mark.parametrize(("name", "options"), [CASES[3], CASES[5]], ids=["Adafactor", "CAME"])


def reference(name, params, **options):
    if name == "CAME":
        return came_pytorch.CAME(params, **options)
    return pytest.importorskip("transformers.optimization").Adafactor(params, **options)


def pair_of(name, params, options):
    return getattr(optim, name)(params, **options), reference(name, twins(params), **options)


def assert_same_run(ours, theirs, tolerance=2e-5):
    assert_close(params_of(ours), params_of(theirs), tolerance)
    for own, other in zip(params_of(ours), params_of(theirs)):
        expected = {k: v for k, v in theirs.state[other].items() if k.startswith("exp_avg")}
        assert_close({key: ours.state[own][key] for key in expected}, expected, tolerance)


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_follows_the_reference(device, name, options):
    params = make_params(device, shapes=[*SHAPES, (8, 6, 3, 3)])
    params[-1].data = params[-1].data.contiguous(memory_format=torch.channels_last)
    pair = pair_of(name, params, options)
    for scale in (1.0, 0.01, 30.0, 1.0):
        train(*pair, steps=50, scale=scale)
    assert_same_run(*pair, tolerance=1e-4)


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_matrices_of_many_tiles(device, name, options, dtype):
    pair = pair_of(name, make_params(device, dtype, TILED), options)
    train(*pair, steps=3)
    assert_same_run(*pair, tolerance=1e-5 if dtype == torch.float32 else 1e-11)


@both
@pytest.mark.parametrize("option", ["plain", "master", "master_int8"])
def test_channels_last_filters_of_many_tiles(device, name, options, option):
    shapes = [(90, 130, 3, 3), (2, 3, 150, 264), (5, 4000, 3, 3), (7, 6, 1, 8), (9, 2, 16, 16)]
    dtype = torch.float32 if option == "plain" else BF16
    params = [
        torch.empty(shape, dtype=dtype, device=device, memory_format=torch.channels_last).zero_()
        for shape in shapes
    ]
    ours = getattr(optim, name)(params, **options, **PRECISIONS.get(option, {}))
    theirs = reference(name, twins(params, dtype=torch.float32), **options)
    train(ours, theirs, steps=2)
    ours.load_state_dict(through_a_file(ours.state_dict()))
    train(ours, theirs, steps=2)
    for own, other in zip(exact_weights(ours), params_of(theirs)):
        assert relative_error([own], [other]) < (0.02 if option == "master_int8" else 1e-5)


@both
def test_rows_and_columns_of_very_different_scales_and_of_zeros(device, name, options):
    pair = pair_of(name, make_params(device, shapes=[(64, 48)]), options)
    for step in range(4):
        grad = torch.randn(64, 48) * torch.logspace(-6, 3, 64)[:, None] * torch.logspace(-3, 0, 48)
        grad[5], grad[:, 7] = 0, 0
        for optimizer in pair:
            params_of(optimizer)[0].grad = grad.to(device) * (step > 0)
            optimizer.step()
    assert_same_run(*pair, tolerance=1e-4)


@pytest.mark.parametrize(("name", "options"), [CASES[0], CASES[3], CASES[6]], ids=str)
def test_goes_on_from_a_checkpoint_of_the_reference(device, name, options):
    theirs = reference(name, make_params(device, shapes=SHAPES), **options)
    train(theirs)
    ours = getattr(optim, name)(twins(params_of(theirs)), **({"lr": 5} if name == "CAME" else {}))
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    train(ours, theirs)
    assert_same_run(ours, theirs)


@both
@pytest.mark.parametrize("option", ["stochastic", "int8", "master", "master_int8"])
def test_bfloat16_follows_float32_and_its_factors_stay_float32(device, name, options, option):
    params = [torch.zeros(shape, dtype=BF16, device=device) for shape in [*TILED[:2], (5000,)]]
    ours = getattr(optim, name)(params, **options, **PRECISIONS[option])
    theirs = reference(name, twins(params, dtype=torch.float32), **options)
    train(ours, theirs, steps=4)
    ours.load_state_dict(through_a_file(ours.state_dict()))
    train(ours, theirs, steps=4)
    limit = 1e-5 if option == "master" else 0.02
    assert relative_error(exact_weights(ours), params_of(theirs)) < limit
    factors = [v for e in ours.state.values() for k, v in e.items() if "_sq" in k or "_res_" in k]
    assert {factor.dtype for factor in factors} == {torch.float32}


@both
def test_a_replaced_parameter_keeps_its_columns_and_the_chosen_rows(device, name, options):
    (old,) = make_params(device, shapes=[(4, 3)])
    optimizer = getattr(optim, name)([old], **options)
    train(optimizer)
    rows, columns = (optimizer.state[old][f"exp_avg_sq_{key}"].clone() for key in ("row", "col"))
    (new,) = make_params(device, shapes=[(3, 3)])
    optimizer.replace_parameter(old, new, [2, -1, 0])
    entry = optimizer.state[new]
    assert_same_bits(entry["exp_avg_sq_row"], torch.stack([rows[2], rows[0] * 0, rows[0]]))
    assert_same_bits(entry["exp_avg_sq_col"], columns)


def test_a_relative_step_ignores_schedulers_and_tells_them_its_rate(device):
    schedules = pytest.importorskip("transformers.optimization")
    pair = pair_of("Adafactor", make_params(device, shapes=SHAPES[1:]), {})
    schedulers = [schedules.AdafactorSchedule(optimizer) for optimizer in pair]
    halving = torch.optim.lr_scheduler.ExponentialLR(optim.Adafactor(make_params(device)), 0.5)
    for _ in range(3):
        train(*pair, steps=1)
        train(halving.optimizer, steps=1)
        for scheduler in (*schedulers, halving):
            scheduler.step()
    assert_same_run(*pair)
    assert_close(*(torch.as_tensor(float(own.get_last_lr()[0])) for own in schedulers))


@pytest.mark.parametrize(
    "options", [{"lr": 0.1}, {"relative_step": False}, {**OWN_RATE, "warmup_init": True}], ids=str
)
def test_a_rate_that_would_be_ignored_or_is_missing_is_refused(options):
    with pytest.raises(ValueError, match="relative_step"):
        optim.Adafactor(make_params("cpu"), **options)


def test_a_run_that_turns_its_relative_step_off_keeps_its_pace():
    params = make_params("cpu", shapes=SHAPES)
    pair = [optim.Adafactor(own) for own in (params, twins(params))]
    pair[0].param_groups[0]["relative_step"] = False
    train(*pair)
    assert_same_bits(*map(params_of, pair))
