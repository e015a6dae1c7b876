"""A group's key that one class honours is honoured or refused by all."""

import pytest
import torch
from support import assert_same_bits, make_params, params_of, snapshot, train, twins
from table import CLASSES, each

ASKING = {
    "lr_scale": torch.tensor([1.0, 0.5, 0.25]),
    "second_moment": "per_row",
    "bias_correction": "none",
    "skip_zero_grads": True,
    "amsgrad": True,
    "no_prox": True,
    "dampening": 0.5,
    "momentum": 0.5,
    "eps": 10.0,
    "use_muon": True,
    "split": (1, 3),
    "ns_steps": 2,
    "adamw_eps": 0.1,
    "caution": True,
}
HARMLESS = {"lr_scale": 0.5, "second_moment": "per_element", "amsgrad": False, "split": None}


@each(CLASSES)
@pytest.mark.parametrize("key", ASKING)
@pytest.mark.parametrize("when", ["built", "running"])
def test_a_key_is_one_of_the_classs_own_or_refused(device, row, key, when):
    params = make_params(device, shapes=[(4, 3)])
    optimizer = row(params)
    train(optimizer, steps=2)
    before = snapshot(optimizer)
    manual = next(cls.__doc__ for cls in row.cls.__mro__ if cls.__name__ == row.label)
    documented = key in optimizer.defaults or f"`{key}`" in manual or f" {key}:" in manual
    is_a_switch = isinstance(optimizer.defaults.get(key), bool)
    value = is_a_switch or ASKING[key]
    value = (value, value) if isinstance(optimizer.defaults.get(key), tuple) else value
    try:
        if when == "built":
            optimizer = row([{"params": params, key: value}])
        else:
            optimizer.param_groups[0][key] = value
        train(optimizer, steps=1)
    except ValueError as error:
        assert not documented and f"{key} is not built" in str(error)
        assert_same_bits(params, before[0])
    else:
        assert documented


@each(CLASSES)
def test_values_that_ask_for_nothing_are_accepted(device, row):
    params = make_params(device, shapes=[(4, 3)])
    optimizer, plain = row([{"params": params, **HARMLESS}]), row(twins(params))
    train(optimizer, plain)
    assert_same_bits(params, params_of(plain))
