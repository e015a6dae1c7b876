"""Modes, tensor subclasses and tracers see a step as one op, and it gives the same bits."""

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
    set_grads,
    snapshot,
    train,
    twins,
)
from table import ALL, CLASSES, each
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

SEEN = []


def seen_steps():
    return sum(getattr(op, "__name__", "") == "step.default" for op in SEEN)


@pytest.fixture(autouse=True)
def _nothing_seen():
    SEEN.clear()


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        SEEN.append(function)
        return function(*args, **kwargs or {})


class Ops(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        SEEN.append(op)
        return op(*args, **kwargs or {})


class Subclass(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        SEEN.append(function)
        return super().__torch_function__(function, types, args, kwargs)


def everything_on(row):
    average = {} if row.by_rows else {"ema_decay": 0.9}
    return {"max_grad_norm": 1.0, **PRECISIONS["master_int8"], **average}


@each(ALL)
@pytest.mark.parametrize("mode", [Functions, Ops])
def test_a_mode_sees_one_op_for_a_step(device, row, mode):
    optimizer = row(make_params(device, BF16, ROWS), **everything_on(row))
    plain = row(twins(params_of(optimizer)), **everything_on(row))
    for _ in range(3):
        SEEN.clear()
        set_grads(params_of(optimizer), params_of(plain))
        with mode():
            optimizer.step()
        plain.step()
    assert seen_steps() == 1
    assert_same_bits(snapshot(optimizer), snapshot(plain))
    assert_same_bits(optimizer.grad_norm, plain.grad_norm)


@each(ALL)
def test_a_subclass_sees_its_step(device, row):
    plain = row(make_params(device, BF16, ROWS), **everything_on(row))
    params = [p.detach().clone() for p in params_of(plain)]
    params[1] = params[1].as_subclass(Subclass)
    optimizer = row(params, **everything_on(row))
    train(optimizer, plain)
    assert seen_steps() >= 5
    assert_same_bits(params, params_of(plain))


@each(ALL)
@pytest.mark.parametrize(
    "context", [torch.inference_mode, lambda: torch.device("meta")], ids=["inference", "meta"]
)
def test_inference_mode_and_a_default_device_change_nothing(device, row, context):
    optimizer = row(make_params(device, BF16, ROWS), **everything_on(row))
    plain = row(twins(params_of(optimizer)), **everything_on(row))
    for _ in range(2):
        set_grads(params_of(optimizer), params_of(plain))
        with context():
            optimizer.step()
        plain.step()
    assert_same_bits(snapshot(optimizer), snapshot(plain))


@each(CLASSES)
def test_an_error_under_a_mode_still_names_the_parameter(row):
    optimizer = row([("head", torch.ones(3))])
    train(optimizer, steps=1)
    optimizer.state[params_of(optimizer)[0]]["step"] = torch.ones(2)
    with Ops(), pytest.raises(RuntimeError, match="step of parameter 'head'"):
        optimizer.step()


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@each(CLASSES)
def test_jit_trace_is_refused(row):
    optimizer = row(make_params("cpu", shapes=ROWS))
    train(optimizer, steps=1)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="torch.jit.trace cannot record"):
        torch.jit.trace(lambda x: (optimizer.step(), x + 1)[1], torch.ones(1))
    assert_same_bits(snapshot(optimizer), before)


@each(ALL)
@pytest.mark.parametrize("has_options", [False, True])
def test_fake_tensors_get_a_state_of_the_true_size(device, row, has_options):
    def state_bytes():
        params = [torch.zeros(shape, dtype=BF16, device=device) for shape in ROWS]
        for param in params:
            param.grad = torch.ones_like(param)
        more = {"skip_nonfinite": True, "offload": True}
        optimizer = row(params, **({**everything_on(row), **more} if has_options else {}))
        for _ in range(2):
            optimizer.step()
        return [{key: t.nbytes for key, t in entry.items()} for entry in optimizer.state.values()]

    with FakeTensorMode():
        planned = state_bytes()
    assert planned == state_bytes()


def test_torchs_memory_tracker_sees_as_much_state_as_with_its_own_adamw():
    from torch.distributed._tools.mem_tracker import MemTracker

    def tracked(cls):
        with FakeTensorMode():
            model, tracker = torch.nn.Linear(4096, 4096), MemTracker()
            optimizer = cls(model.parameters())
            tracker.track_external(model, optimizer)
            with tracker:
                model(torch.ones(4096)).sum().backward()
                optimizer.step()
        return tracker.get_tracker_snapshot()[torch.device("cpu")]["Optstate"]

    assert tracked(optim.AdamW) == tracked(torch.optim.AdamW) > 2**27
