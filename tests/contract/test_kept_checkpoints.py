"""A checkpoint that its owner holds on to keeps its values, and one that is damaged is refused."""

import copy
import json
import threading

import pytest
import torch
from support import (
    BF16,
    PRECISIONS,
    ROWS,
    assert_same_bits,
    make_params,
    optim,
    params_of,
    snapshot,
    through_a_file,
    train,
    twins,
)
from table import ALL, CLASSES, DENSE, each
from torch import nn

EVERYTHING = {"master_weights": True, "ema_decay": 0.9}


def trained(row, device, shapes=ROWS, **options):
    optimizer = row(make_params(device, BF16, shapes), lr=0.01, **options)
    train(optimizer, steps=3)
    return optimizer


def reload_zeros(optimizer, model):
    """As a distributed checkpoint does."""
    for entry in optimizer.state_dict()["state"].values():
        entry["exp_avg"].zero_()


WRITERS = {
    "step": lambda own, model: train(own, steps=1),
    "load_master_state_dict": lambda own, model: own.load_master_state_dict(
        model, {name: torch.randn(value.shape) for name, value in model.state_dict().items()}
    ),
    "set_master_weight": lambda own, model: own.set_master_weight(model[0], torch.randn(7)),
    "restart_opt": lambda own, model: own.restart_opt(),
    "replace_parameter": lambda own, model: own.replace_parameter(model[0], model[0], [-1] * 7),
    "a load into state_dict()": reload_zeros,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_loaded_checkpoint_keeps_its_values_whatever_comes_next(device, writer):
    source = trained(optim.Adan, device, **EVERYTHING)
    saved, before = copy.deepcopy(source.state_dict()), through_a_file(source.state_dict())
    model = nn.ParameterList(twins(params_of(source)))
    optimizer = optim.Adan(model.parameters())
    optimizer.load_state_dict(saved)
    WRITERS[writer](optimizer, model)
    assert_same_bits(saved, before)


@each(DENSE)
@pytest.mark.parametrize("kind", ["8 bits", "channels_last"])
def test_a_state_dict_that_cannot_all_be_live_is_a_snapshot(device, row, kind):
    params = make_params(device, BF16, [(4, 1024), (300,), (6, 5, 3, 3)])
    if kind == "channels_last":
        params[2].data = params[2].data.contiguous(memory_format=torch.channels_last)
    optimizer = row(params, **EVERYTHING, **(PRECISIONS["int8"] if kind == "8 bits" else {}))
    train(optimizer, steps=2)
    kept = optimizer.state_dict()
    before = through_a_file(kept)
    train(optimizer, steps=2, scale=10)
    if row.moments or kind == "channels_last":
        assert_same_bits(kept, before)
    else:
        assert_same_bits(kept, optimizer.state_dict())


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch cannot swap a state in")
@pytest.mark.parametrize("state_dtype", [None, torch.int8], ids=str)
def test_a_state_that_is_swapped_in_is_stepped_whole_or_refused(device, state_dtype):
    optimizer = trained(optim.AdamW, device, state_dtype=state_dtype)
    twin, saved = copy.deepcopy(optimizer), copy.deepcopy(optimizer.state_dict())
    named = dict(zip("abc", twins(params_of(optimizer))))
    with torch.optim.swap_in_optimizer_params_and_state(optimizer, named, saved):
        if state_dtype:
            with pytest.raises(RuntimeError, match="inside a state_dict"):
                train(optimizer, steps=1)
        else:
            train(optimizer, twin, steps=2)
    assert_same_bits(
        [saved["state"], [*named.values()]], [twin.state_dict()["state"], params_of(twin)]
    )


@each(CLASSES)
def test_keys_that_json_made_strings_load(device, row):
    original = trained(row, device)
    saved = through_a_file(original.state_dict())
    saved["state"] = {json.dumps(key): entry for key, entry in saved["state"].items()}
    other = row(twins(params_of(original)))
    other.load_state_dict(saved)
    assert_same_bits(snapshot(other), snapshot(original))


def rename(saved):
    saved["state"]["weight"] = saved["state"].pop(1)


def drop_everywhere(key):
    return lambda saved: [entry.pop(key) for entry in saved["state"].values()]


DAMAGE = {
    "one residual": (lambda s: s["state"][1].pop("residual"), "a residual"),
    "one average": (lambda s: s["state"][1].pop("ema"), "an average"),
    "all residuals": (drop_everywhere("residual"), "a residual"),
    "all averages": (drop_everywhere("ema"), "an average"),
    "a first moment of NaN": (lambda s: s["state"][2]["exp_avg"][3].fill_(torch.nan), "NaN"),
    "a second moment of NaN": (lambda s: s["state"][2]["exp_avg_sq"][3].fill_(torch.nan), "NaN"),
    "another order": (lambda s: s["param_groups"][0]["param_names"].reverse(), "order"),
    "a state under no parameter's key": (rename, "'weight'"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_refused(device, damage):
    params = make_params(device, BF16, [(5, 3)] * 3)
    optimizer = optim.AdamW(list(zip("abc", params)), **EVERYTHING)
    train(optimizer, steps=2)
    saved, before = through_a_file(optimizer.state_dict()), snapshot(optimizer)
    DAMAGE[damage][0](saved)
    with pytest.raises(ValueError, match=DAMAGE[damage][1]):
        optimizer.load_state_dict(saved)
    assert_same_bits(snapshot(optimizer), before)


def test_nan_in_8_bits_is_refused(device):
    optimizer = trained(optim.Lion, device, state_dtype=torch.int8)
    train(optimizer, steps=1, scale=torch.nan)
    with pytest.raises(ValueError, match="NaN"):
        optimizer.load_state_dict(optimizer.state_dict())


def test_names_under_another_prefix_load():
    source = optim.AdamW(list(zip("ab", make_params("cpu", shapes=[(3,), (3,)]))))
    train(source)
    target = optim.AdamW(list(zip(["module.a", "module.b"], twins(params_of(source)))))
    target.load_state_dict(source.state_dict())
    assert_same_bits(snapshot(target), snapshot(source))


@each(DENSE)
@pytest.mark.parametrize("given", [{"rounding": "stochastic"}, {"master_weights": True}], ids=str)
def test_a_storage_option_that_is_given_changes_no_other(device, row, given):
    original = trained(row, device, **PRECISIONS["master_int8"])
    other = row(twins(params_of(original)), **given)
    other.load_state_dict(through_a_file(original.state_dict()))
    assert_same_bits(snapshot(other), snapshot(original))


@each(ALL)
@pytest.mark.parametrize(
    ("saved", "given", "result"),
    [
        ("nearest", None, "nearest"),
        ("nearest", "stochastic", "stochastic"),
        (None, "nearest", "nearest"),
    ],
)
def test_a_checkpoints_rounding_holds_unless_another_is_given(row, saved, given, result):
    original = trained(row, "cpu", rounding=saved)
    other = row(twins(params_of(original)), rounding=given)
    other.load_state_dict(original.state_dict())
    assert other.param_groups[0]["rounding"] == result


def test_optimizers_in_threads_do_not_touch_each_other(device):
    saved, errors = through_a_file(trained(optim.AdamW, device, [(3,)] * 50).state_dict()), []

    def work(loads):
        try:
            for _ in range(30):
                optimizer = optim.AdamW(make_params(device, BF16, [(3,)] * 50))
                if loads:
                    optimizer.load_state_dict(saved)
                train(optimizer, steps=1)
                while not loads and optimizer.state:
                    optimizer.state.popitem()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=work, args=(loads,)) for loads in (True, False, False)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert errors == []
