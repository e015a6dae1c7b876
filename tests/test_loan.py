"""Plain tensors are lent to the ops. Others, and watched steps, go through the dispatcher."""

import functools
import importlib
import weakref

import numpy
import pytest
import torch
from support import (
    REFUSED,
    assert_same_bits,
    make_params,
    ops,
    optim,
    set_grads,
    snapshot,
    twins,
)
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

loan = importlib.import_module(f"{optim.__name__}._loan")
native = importlib.import_module(f"{optim.__name__}._native")

ROWS = [(9, 4)] * 12


@pytest.fixture
def outcomes(monkeypatch):
    """For each step, whether it was lent."""
    seen = []

    def recording(*arguments):
        seen.append(bool(result := loan.call_lent(*arguments)))
        return result

    monkeypatch.setattr(native, "call_lent", recording)
    return seen


class Recorder:
    stepped = ()

    def record(self, op, types, args=(), kwargs=None):
        if "_step" in str(op):
            self.stepped = args[0]
        return op(*args, **(kwargs or {}))


class DispatchRecorder(Recorder, TorchDispatchMode):
    __torch_dispatch__ = Recorder.record


class FunctionRecorder(Recorder, TorchFunctionMode):
    __torch_function__ = Recorder.record


@pytest.mark.parametrize("mode", [DispatchRecorder, FunctionRecorder])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"max_grad_norm": 1.0, "lr": torch.tensor(0.1)}),
        ("Adan", {"state_dtype": torch.int8, "rounding": "stochastic", "seed": 2**64 - 1}),
        ("SelectiveAdam", {"bias_correction": "per_row", "eps": numpy.float32(1e-6)}),
    ],
    ids=str,
)
def test_a_mode_sees_the_tensors_and_gets_the_bits_of_a_lent_step(
    device, outcomes, mode, name, options
):
    params = make_params(device, torch.bfloat16, ROWS)
    others = twins(params)
    lent, watched = (
        getattr(optim, name)(
            [{"params": own[:5], "weight_decay": 0.3}, {"params": own[5:]}], **options
        )
        for own in (params, others)
    )
    mask = [torch.rand(9, device=device) < 0.5] if name == "SelectiveAdam" else []
    for _ in range(2):
        set_grads(params, others)
        lent.step(*mask)
        with mode() as recorder:
            watched.step(*mask)
    assert outcomes == [True, False] * 2
    assert list(map(id, recorder.stepped)) == list(map(id, others))
    assert_same_bits(snapshot(lent), snapshot(watched))
    assert_same_bits(lent.grad_norm, watched.grad_norm)


class Subclass(torch.Tensor):
    pass


def lazily_negated(tensor):
    return torch._neg_view(-tensor)


def lazily_conjugated(tensor):
    return tensor.conj().resolve_conj().conj()


@pytest.mark.parametrize(
    "disguise",
    [
        lazily_negated,
        lazily_conjugated,
        lambda tensor: tensor.as_subclass(Subclass),
        torch.inference_mode()(torch.clone),
    ],
    ids=["negated", "conjugated", "subclass", "inference"],
)
def test_one_gradient_that_is_not_plain_is_dispatched(device, outcomes, disguise):
    params = make_params(device, torch.complex64, ROWS)
    others = twins(params)
    set_grads(params, others)
    others[-1].grad = disguise(others[-1].grad)
    pair = [optim.AdamW(own, max_grad_norm=1.0) for own in (params, others)]
    for optimizer in pair:
        optimizer.step()
    assert outcomes == [True, False]
    assert_same_bits(*map(snapshot, pair))


@pytest.mark.parametrize("key", ["step", "exp_avg"])
def test_a_lazily_negated_state_is_never_taken_for_its_memory(device, key):
    params = make_params(device, shapes=ROWS)
    optimizer = optim.AdamW(params)
    set_grads(params)
    optimizer.step()
    before = snapshot(optimizer)
    entry = optimizer.state[params[3]]
    entry[key] = lazily_negated(entry[key])
    with pytest.raises(REFUSED):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


def test_a_number_that_does_not_convert_is_refused_by_name(device, outcomes):
    params = make_params(device, shapes=ROWS)
    optimizer = optim.AdamW(params)
    set_grads(params)
    optimizer.param_groups[0]["seed"] = -(2**70)
    with pytest.raises(REFUSED, match="seeds"):
        optimizer.step()
    assert outcomes == [False]
    assert not optimizer.state


def test_objects_that_are_not_the_handles_tensors_fail_the_probe():
    samples, strangers = [torch.empty(1)], [torch.empty(1)]
    keys = [torch._C._dispatch_keys(samples[0]).raw_repr()]
    assert ops.find_dispatch_keys(samples, list(map(id, samples)), keys) >= 0
    assert ops.find_dispatch_keys(samples, list(map(id, strangers)), keys) == -1


@pytest.mark.parametrize("change", ["another layout", "a name is gone"])
def test_a_torch_that_differs_gets_the_same_steps(device, outcomes, monkeypatch, change):
    params = make_params(device, shapes=ROWS)
    others = twins(params)
    set_grads(params, others)
    pair = [optim.AdamW(own, max_grad_norm=1.0) for own in (params, others)]
    pair[0].step()
    monkeypatch.setattr(loan, "_plain", functools.cache(loan._plain.__wrapped__))  # probes again
    if change == "another layout":
        monkeypatch.setattr(ops, "find_dispatch_keys", lambda *_: -1)
    else:
        monkeypatch.delattr(torch._C, "_dispatch_keys")
    pair[1].step()
    assert outcomes == [True, False]
    assert_same_bits(*map(snapshot, pair))


def test_lending_leaks_no_reference(device):
    params = make_params(device, shapes=ROWS)
    optimizer = optim.AdamW(params, max_grad_norm=1.0)
    set_grads(params)
    optimizer.step()
    gone = [weakref.ref(t) for t in (params[0].grad, optimizer.grad_norm)]
    set_grads(params)
    optimizer.step()
    assert [reference() for reference in gone] == [None, None]
