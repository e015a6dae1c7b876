"""Class by precision by route, in one process. integration/checkpoint_scenarios.py has ranks.

Each cell ends in the weights of a run that was not interrupted, or in a refusal that the docs list.
"""

import re

import pytest
import references
import torch
from pages import recipe
from routes import ROUTES, state_of
from support import (
    BF16,
    PRECISIONS,
    ROOT,
    assert_close,
    assert_same_bits,
    exact_weights,
    make_params,
    optim,
    params_of,
    relative_error,
    set_grads,
    snapshot,
    train,
    twins,
)
from table import ALL, BY_LABEL, DENSE, each, each_format
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint import CheckpointException, DefaultLoadPlanner

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)"),
    pytest.mark.filterwarnings("ignore:TypedStorage"),
]

# A broadcast needs ranks.
ALONE = [name for name in ROUTES if name != "broadcast"]
# What the page gives in its table of refusals.
LISTED = re.findall(r"(?m)^\| `([^`]+)` \|", (ROOT / "docs/distributed.md").read_text())


def build(row, device, dtype, **options):
    params = make_params(device, dtype, [(7,), (3, 200), (4, 3, 3, 5)])
    params[2].data = params[2].data.contiguous(memory_format=torch.channels_last)
    return nn.ParameterList(params), row(params, lr=0.01, **options)


def saved_run(route, folder, *arguments, **options):
    model, optimizer = build(*arguments, **options)
    train(optimizer, steps=3)
    ROUTES[route].save(model, optimizer, folder)
    return optimizer


@each_format(ALL, lambda dtype, options: dtype in (BF16, torch.float32))
@pytest.mark.parametrize("route", ALONE)
def test_an_optimizer_built_alike_goes_on_bit_for_bit(device, row, dtype, options, route, tmp_path):
    options = options if row.by_rows else {**options, "ema_decay": 0.9, "max_grad_norm": 1.0}
    original = saved_run(route, tmp_path, row, device, dtype, **options)
    model, optimizer = build(row, device, dtype, **options)
    ROUTES[route].load(model, optimizer, tmp_path)
    train(original, optimizer, steps=2)
    assert_same_bits(snapshot(optimizer), snapshot(original))


KINDS = {
    "defaults": {},
    **{name: PRECISIONS[name] for name in ("master", "float32_states", "int8", "master_int8")},
}


@each([BY_LABEL["AdamW"], BY_LABEL["MomentumSGD"]])
@pytest.mark.parametrize("saved_as", KINDS)
@pytest.mark.parametrize("route", ALONE)
def test_an_optimizer_built_otherwise_converts_or_refuses(device, row, saved_as, route, tmp_path):
    for built_as in KINDS:
        folder = tmp_path / built_as
        folder.mkdir()
        original = saved_run(route, folder, row, device, BF16, **KINDS[saved_as])
        model, optimizer = build(row, device, BF16, **KINDS[built_as])
        try:
            ROUTES[route].load(model, optimizer, folder)
        except (ValueError, CheckpointException) as refusal:
            assert route not in ("torch.save", "safetensors") and built_as != saved_as
            assert any(listed in str(refusal) for listed in LISTED), refusal
            continue
        start = exact_weights(original)
        assert_same_bits(exact_weights(optimizer), start)
        train(original, optimizer, steps=2)
        if built_as in (saved_as, "defaults"):
            assert_same_bits(snapshot(optimizer), snapshot(original))
        assert relative_error(*map(exact_weights, (optimizer, original))) < 4e-3
        for key in row.moments:
            assert (
                relative_error(*(references.moments(o, key) for o in (optimizer, original))) < 0.04
            )


@pytest.mark.parametrize("route", ["sharded", "flattened"])
def test_no_step_follows_a_refusal_that_came_after_the_state_was_overwritten(route, tmp_path):
    saved_run(route, tmp_path, optim.AdamW, "cpu", BF16, master_weights=True)
    model, optimizer = build(optim.AdamW, "cpu", BF16)
    with pytest.raises(ValueError, match="master_weights=True"):
        ROUTES[route].load(model, optimizer, tmp_path)
    with pytest.raises(RuntimeError, match="build a new optimizer"):
        train(optimizer)


@each([BY_LABEL["AdamW"], BY_LABEL["MomentumSGD"]])
@pytest.mark.parametrize("route", ALONE)
def test_torchs_optimizer_fails_on_8_bit_states_on_every_route(row, route, tmp_path):
    original = saved_run(route, tmp_path, row, "cpu", torch.float32, state_dtype=torch.int8)
    model = nn.ParameterList(twins(params_of(original)))
    theirs = getattr(torch.optim, row.cls.__name__)(model.parameters(), **row.options)
    with pytest.raises((KeyError, RuntimeError, CheckpointException)):
        ROUTES[route].load(model, theirs, tmp_path)
        train(theirs, steps=1)
    assert_same_bits(list(model), params_of(original))


@each(DENSE)
def test_a_checkpoint_straight_after_set_master_weight(device, row, tmp_path):
    def mixed():
        model = nn.Sequential(nn.Linear(4, 4).to(BF16), nn.LayerNorm(4)).to(device)
        return model, row(model.parameters(), master_weights=True)

    (model, original), (other_model, other) = mixed(), mixed()
    original.set_master_weight(model[0].weight, torch.randn(4, 4, device=device))
    ROUTES["sharded"].save(model, original, tmp_path)
    ROUTES["sharded"].load(other_model, other, tmp_path)
    train(original, other)
    assert_same_bits(snapshot(other), snapshot(original))


def load_partly(model, optimizer, folder):
    planner = DefaultLoadPlanner(allow_partial_load=True)
    recipe("docs/distributed.md", "resume")(model, optimizer, folder, planner=planner)


@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5})]
)
def test_torchs_own_distributed_checkpoint_loads_partly(device, name, options, tmp_path):
    theirs = saved_run(
        "sharded", tmp_path, getattr(torch.optim, name), device, torch.float32, **options
    )
    model, optimizer = build(getattr(optim, name), device, torch.float32, **options)
    load_partly(model, optimizer, tmp_path)
    train(theirs, optimizer)
    assert_close(params_of(optimizer), params_of(theirs))


@pytest.mark.parametrize("source", [optim.AdamW, torch.optim.AdamW], ids=["ours", "torch"])
def test_a_partial_load_that_leaves_8_bit_states_empty_is_refused(source, tmp_path):
    saved_run("sharded", tmp_path, source, "cpu", BF16)
    with pytest.raises(ValueError, match="built with the state_dtype that saved it"):
        load_partly(*build(optim.AdamW, "cpu", BF16, state_dtype=torch.int8), tmp_path)


@pytest.mark.parametrize("source", [optim.AdamW, torch.optim.AdamW], ids=["ours", "torch"])
@pytest.mark.parametrize("route", ["sharded", "full"])
def test_an_average_that_a_checkpoint_lacks_is_not_the_templates(device, source, route, tmp_path):
    original = saved_run(route, tmp_path, source, device, torch.float32)
    model, optimizer = build(optim.AdamW, device, torch.float32, ema_decay=0.5, ema_warmup=False)
    (load_partly if route == "sharded" else ROUTES[route].load)(model, optimizer, tmp_path)
    train(optimizer, steps=1)
    expected = [(a + b) / 2 for a, b in zip(params_of(original), params_of(optimizer))]
    assert_close([optimizer.state[p]["ema"] for p in params_of(optimizer)], expected)


@each(DENSE)
@pytest.mark.parametrize("route", ["sharded", "flattened", "full"])
@pytest.mark.parametrize(
    "changed",
    [{"max_grad_norm": 2.0, "ema_decay": 0.1}, {"ema_warmup": False}, {"rounding": "nearest"}],
    ids=str,
)
def test_the_same_script_resumes_with_the_options_that_its_run_changed(
    row, route, changed, tmp_path
):
    built = {"max_grad_norm": 1.0, "ema_decay": 0.9, "state_dtype": torch.float32}
    (model, original), (other_model, other) = (build(row, "cpu", BF16, **built) for _ in "ab")
    train(original, steps=1)
    original.param_groups[0].update(changed)
    train(original, steps=1)
    ROUTES[route].save(model, original, tmp_path)
    ROUTES[route].load(other_model, other, tmp_path)
    train(original, other, steps=2)
    assert_same_bits(snapshot(other), snapshot(original))


@each(DENSE)
@pytest.mark.parametrize("options", [{}, PRECISIONS["master_int8"]], ids=str)
def test_parameters_without_a_saved_state_start_afresh(row, options, tmp_path):
    (model, original), (other_model, other) = (
        build(row, "cpu", BF16, ema_decay=0.5, **options) for _ in "ab"
    )
    for _ in range(2):
        set_grads(params_of(original)[1:])
        original.step()
    checkpoint.save(state_of(model, original), checkpoint_id=tmp_path)
    load_partly(other_model, other, tmp_path)
    train(original, other, steps=2)
    assert_same_bits(snapshot(other), snapshot(original))


def test_torchs_sgd_loads_partly_after_load_master_state_dict(tmp_path):
    theirs = saved_run("sharded", tmp_path, torch.optim.SGD, "cpu", BF16, momentum=0.9)
    model, optimizer = build(optim.SGD, "cpu", BF16, momentum=0.9, master_weights=True)
    optimizer.load_master_state_dict(model, model.state_dict())
    load_partly(model, optimizer, tmp_path)
    train(optimizer, theirs, steps=1)
    buffers = [references.moments(own, "momentum_buffer") for own in (optimizer, theirs)]
    assert relative_error(*buffers) < 0.01


@each(DENSE)
def test_the_first_step_of_a_warm_up_is_no_template(row):
    _, optimizer = build(row, "cpu", BF16)
    optimizer.param_groups[0]["lr"] = 0.0
    train(optimizer, steps=1)
    before = snapshot(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.parametrize("key", ["optim", None])
def test_a_partial_load_that_finds_no_state_is_refused(key, tmp_path):
    model, original = build(optim.AdamW, "cpu", BF16)
    train(original)
    state = state_of(model, original)
    saved = {"model": state["model"], **({key: state["optimizer"]} if key else {})}
    checkpoint.save(saved, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="none of the optimizer's state was loaded"):
        load_partly(*build(optim.AdamW, "cpu", BF16), tmp_path)


@pytest.mark.parametrize("route", ["sharded", "flattened"])
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (optim.AdamW, {"ema_decay": 0.9}),
        (optim.SelectiveAdam, {"master_weights": True}),
        (optim.SelectiveAdam, {"decoupled_weight_decay": True}),
        (optim.SelectiveAdam, {"max_grad_norm": 1.0}),
    ],
)
def test_what_a_distributed_checkpoint_would_skip_is_refused(route, cls, options, tmp_path):
    saved_run(route, tmp_path, cls, "cpu", BF16, **options)
    with pytest.raises(ValueError, match=f"built with {next(iter(options))}"):
        ROUTES[route].load(*build(cls, "cpu", BF16), tmp_path)
