"""Random histories of steps, changes of options, saves and loads.

One optimizer is never interrupted. Its twin is saved and loaded, and must keep the same bits.
"""

import copy
import inspect
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from routes import ROUTES
from support import (
    BF16,
    assert_same_bits,
    make_params,
    params_of,
    set_grads,
    snapshot,
    train,
    twins,
)
from table import ALL
from torch import nn

SHARED = {
    "lr": [0.0, 1e-3, 0.05],
    "weight_decay": [0.0, 0.1],
    "rounding": ["nearest", "stochastic"],
    "state_dtype": [None, torch.float32, BF16, torch.int8],
    "seed": [0, 9],
    "master_weights": [False, True],
    "max_grad_norm": [None, 1.0],
    "skip_nonfinite": [False, True],
    "maximize": [False, True],
}
DENSE_ONLY = {
    "ema_decay": [None, 0.5],
    "ema_warmup": [True, False],
}
ROWS_ONLY = {"second_moment": ["per_element", "per_row"], "bias_correction": ["global", "none"]}
# Options that add or remove a state, for the classes that have them.
OWN = {"amsgrad": [False, True], "momentum": [0.0, 0.9], "caution": [False, True]}
EVENTS = ["step"] * 3 + ["change"] * 2 + ["torch.save", "safetensors", "reload", "deepcopy"]


@pytest.mark.slow
@given(data=st.data(), row=st.sampled_from(ALL))
def test_an_interrupted_run_keeps_the_bits_of_its_twin(device, data, row):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 99)))
    defaults = row(make_params("cpu")).defaults
    known = inspect.signature(row.cls).parameters
    choices = {**SHARED, **(ROWS_ONLY if row.by_rows else DENSE_ONLY)}
    choices.update({key: values for key, values in OWN.items() if key in known})
    some = st.fixed_dictionaries({}, optional={k: st.sampled_from(v) for k, v in choices.items()})
    built_with = draw(some)

    def build(params, options=built_with):
        return row([{"params": params[:2]}, {"params": params[2:]}], **options)

    params = make_params(device, BF16, [(5, 60), (7,)]) + make_params(device, shapes=[(130,)])
    steady, stopped = build(params), build(twins(params), {})
    # What a constructor is given would stay through a load, over what the run has changed since.
    for group in stopped.param_groups:
        group.update(built_with)
    for event in [*draw(st.lists(st.sampled_from(EVENTS), min_size=3, max_size=14)), "step"]:
        if event == "step":
            set_grads(params, params_of(stopped))
            for index in draw(st.sets(st.integers(0, 2), max_size=1)):
                params[index].grad = params_of(stopped)[index].grad = None
            steady.step()
            stopped.step()
            assert_same_bits(params_of(stopped), params)
        elif event == "change":
            number, change = draw(st.integers(0, 1)), draw(some)
            for optimizer in (steady, stopped):
                optimizer.param_groups[number].update(change)
        elif event == "deepcopy":
            stopped = copy.deepcopy(stopped)
        else:
            # Saving makes changed options take effect, so the twin that goes on saves too.
            for group, saved in zip(steady.param_groups, steady.state_dict()["param_groups"]):
                # A checkpoint names float32 states even if no option does, and that then holds.
                if group["state_dtype"] is None and saved["state_dtype"] == "float32":
                    group["state_dtype"] = torch.float32
            if event == "reload":
                stopped.load_state_dict(stopped.state_dict())
                continue
            with tempfile.TemporaryDirectory() as folder:
                ROUTES[event].save(nn.ParameterList(params_of(stopped)), stopped, Path(folder))
                stopped = build([nn.Parameter(torch.zeros_like(p)) for p in params], {})
                ROUTES[event].load(nn.ParameterList(params_of(stopped)), stopped, Path(folder))
    # A load widens every state at once, and a step only those that it uses. So this one uses all.
    if "momentum" in defaults:
        for group in steady.param_groups + stopped.param_groups:
            group["momentum"] = 0.9
    train(steady, stopped, steps=1)
    assert_same_bits(snapshot(stopped), snapshot(steady))
