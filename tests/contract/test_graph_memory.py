"""A captured step never writes memory that the optimizer has given up."""

import copy

import pytest
import torch
from support import (
    BF16,
    ROWS,
    assert_same_bits,
    make_params,
    optim,
    params_of,
    private_module,
    set_grads,
    snapshot,
    through_a_file,
    train,
    twins,
)

OPTIONS = {"ema_decay": 0.5, "master_weights": True}


def addresses(optimizer):
    return [{k: t.data_ptr() for k, t in optimizer.state[p].items()} for p in params_of(optimizer)]


@pytest.fixture
def captured(device, monkeypatch):
    """An optimizer and its replay. On the CPU, a replay is a step on the same memory."""
    optimizer = optim.AdamW(make_params(device, BF16, ROWS), **OPTIONS)
    train(optimizer, steps=2)
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optimizer.step()
        return optimizer, graph.replay
    with monkeypatch.context() as patch:
        patch.setattr(private_module("_state.pinned"), "is_capturing", lambda: True)
        optimizer.step()
    known = addresses(optimizer)

    def replay():
        assert addresses(optimizer) == known
        optimizer.step()

    return optimizer, replay


def assert_replays_like(captured, twin):
    optimizer, replay = captured
    for ours, theirs in zip(params_of(optimizer), params_of(twin)):
        theirs.grad = ours.grad.clone()
    replay()
    twin.step()
    assert_same_bits(snapshot(optimizer), snapshot(twin))


@pytest.mark.parametrize("steps", [0, 3])
def test_a_load_takes_effect_even_if_it_has_no_state(captured, steps):
    optimizer, _ = captured
    twin = optim.AdamW(twins(params_of(optimizer)), **OPTIONS)
    train(twin, steps=steps)
    for ours, theirs in zip(params_of(optimizer), params_of(twin)):
        ours.detach().copy_(theirs)
    optimizer.load_state_dict(through_a_file(twin.state_dict()))
    assert_replays_like(captured, twin)


def load_from(**options):
    def load(optimizer):
        source = optim.AdamW(twins(params_of(optimizer)), master_weights=True, **options)
        train(source, steps=1)
        optimizer.load_state_dict(through_a_file(source.state_dict()))

    return load


def replace(optimizer):
    old = params_of(optimizer)[0]
    optimizer.replace_parameter(old, old.detach().clone().requires_grad_(), range(len(old)))


def change_dtype(then):
    def change(optimizer):
        optimizer.param_groups[0]["state_dtype"] = torch.int8
        try:
            getattr(optimizer, then)()
        except RuntimeError:
            optimizer.param_groups[0]["state_dtype"] = None
            raise

    return change


EDITS = {
    "a load that lacks the average": load_from(),
    "a load of other states": load_from(ema_decay=0.5, state_dtype=torch.int8),
    "replace_parameter": replace,
    "state_dtype and a step": change_dtype("step"),
    "state_dtype and a checkpoint": change_dtype("state_dict"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_that_a_graph_would_miss_is_refused_until_it_is_forgotten(captured, edit):
    optimizer, _ = captured
    twin = copy.deepcopy(optimizer)
    with pytest.raises(RuntimeError, match=r"captured CUDA graph.*forget_graphs\(\)"):
        EDITS[edit](optimizer)
    assert_replays_like(captured, twin)
    optimizer.forget_graphs()
    EDITS[edit](optimizer)
    set_grads(params_of(optimizer))
    optimizer.step()


def test_state_that_is_dropped_by_hand_stays_allocated(device, captured):
    optimizer, _ = captured
    known = {address for entry in addresses(optimizer) for address in entry.values()}
    optimizer.state.clear()
    fresh = [torch.empty(shape, device=device) for shape in ROWS * 20]
    assert known.isdisjoint(tensor.data_ptr() for tensor in fresh)
