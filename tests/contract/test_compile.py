"""torch.compile."""

import pytest
import torch
from support import (
    PRECISIONS,
    assert_same_bits,
    make_params,
    optim,
    params_of,
    private_module,
    set_grads,
    snapshot,
    train,
    twins,
)
from table import ALL, BY_LABEL
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.slow

ROWS = [(40,), (40, 3), (40, 45)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def all_functions(params, grads, states, steps, mask, lr):
    optim.fused_adamw(params, grads, *states[:3], steps, True, 0.9, 0.99, lr, 0.1, 1e-8, False)
    optim.adan(
        params,
        grads,
        *states,
        steps,
        beta1=0.9,
        beta2=0.9,
        beta3=0.99,
        lr=lr,
        weight_decay=0.1,
        eps=1e-8,
        found_inf=lr * 0,
    )
    optim.selective_adam(params, grads, *states[:2], mask, steps[0], lr, 0.9, 0.99, 1e-8)
    return optim.grad_norm(params)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_functions_compile_into_one_graph(device, backend):
    counter = CompileCounterWithBackend(backend)
    results = []
    for function in (all_functions, torch.compile(all_functions, fullgraph=True, backend=counter)):
        torch.manual_seed(0)
        params, grads = (
            make_params(device, shapes=ROWS),
            [torch.randn(s, device=device) for s in ROWS],
        )
        states = [[torch.zeros_like(p) for p in params] for _ in range(4)]
        steps, mask = (
            [torch.zeros((), device=device) for _ in params],
            torch.rand(40, device=device) < 0.5,
        )
        with torch.no_grad():
            norms = [
                function(params, grads, states, steps, mask, torch.tensor(lr, device=device))
                for lr in (0.1, 0.05, 0.01)
            ]
        results.append([params, states, steps, norms])
    assert_same_bits(*results)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("row", "options", "wrapped"),
    [
        *((row, {"max_grad_norm": 1.0}, False) for row in ALL),
        (BY_LABEL["AdamW"], {}, True),
        (
            BY_LABEL["AdamW"],
            {"max_grad_norm": 1.0, "ema_decay": 0.9, **PRECISIONS["master_int8"]},
            True,
        ),
        (BY_LABEL["PerRowAdam"], {}, True),
    ],
    ids=str,
)
def test_a_compiled_step_under_a_scheduler(device, row, options, wrapped):
    params = make_params(device, torch.bfloat16, ROWS)
    pair = [
        row(
            [{"params": own[:1], "weight_decay": 0.1}, {"params": own[1:]}],
            lr=torch.tensor(0.1, device=device),
            **options,
        )
        for own in (params, twins(params))
    ]
    schedulers = [torch.optim.lr_scheduler.LinearLR(optimizer) for optimizer in pair]
    counter = CompileCounterWithBackend("inductor" if wrapped else "aot_eager")
    compiled = torch.compile(
        (lambda *mask: pair[0].step(*mask)) if wrapped else pair[0].step, backend=counter
    )
    for _ in range(5):
        set_grads(*map(params_of, pair))
        mask = [torch.rand(40, device=device) < 0.5] if row.by_rows else []
        compiled(*mask)
        pair[1].step(*mask)
        for scheduler in schedulers:
            scheduler.step()
        assert_same_bits(*map(snapshot, pair))
        assert_same_bits(*(optimizer.grad_norm for optimizer in pair))
    # An analysis that the compiler starts again leaves an empty graph behind.
    assert sum(len(own.graph.nodes) > 0 for own in counter.graphs) == 1


def test_a_compiled_step_before_backward_is_still_caught(device):
    (param,) = make_params(device, shapes=[(9,)])
    set_grads([param])
    loss = param.square().sum()
    torch.compile(optim.AdamW([param]).step, backend="aot_eager")()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_opcheck(device):
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op in (ops.step.default, ops.grad_norm.default):
                calls.append((op, args))
            return op(*args, **kwargs or {})

    ops, calls = private_module("_ops").ops, []
    params = [torch.randn(shape, device=device) for shape in ROWS]
    optimizer = optim.AdamW(params, lr=torch.tensor(0.1, device=device), max_grad_norm=1.0)
    set_grads(params)
    optimizer.step()
    with Record():
        optimizer.step()
    assert len(calls) == 2
    for op, arguments in calls:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("cause", ["a refusal", "too many compilations"])
def test_steps_that_the_compiler_gives_up_on_still_make_their_state(device, cause):
    def pair():
        params = make_params(device, shapes=ROWS)
        compiled, plain = (optim.AdamW(own, ema_decay=0.5) for own in (params, twins(params)))
        compiled.step = torch.compile(compiled.step, backend="eager")
        return compiled, plain

    with torch._dynamo.config.patch(recompile_limit=1):
        first = pair()
        train(*first, steps=1)
        if cause == "a refusal":
            with first[0].ema_weights(), pytest.raises(RuntimeError, match="ema_weights"):
                first[0].step()
        for _ in range(4):
            later = pair()
            train(*later, steps=2)
            assert_same_bits(*map(snapshot, later))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_functions_python_numbers_may_change_at_every_step(device, backend):
    def step(param, states, count, lr):
        optim.selective_adam(param, param.grad, *states, None, count, lr, 0.9, 0.99, 1e-8)

    counter, results = CompileCounterWithBackend(backend), []
    for function in (step, torch.compile(step, fullgraph=True, backend=counter)):
        param = torch.ones(40, 3, dtype=torch.bfloat16, device=device)
        param.grad, states = torch.ones_like(param), [torch.zeros_like(param) for _ in "mv"]
        for count in range(2, 14):
            function(param, states, count, 0.1 / count)
        results.append([param, states])
    assert_same_bits(*results)
    assert counter.frame_count <= 2


@pytest.mark.parametrize(
    ("label", "key"),
    [("AdamW", "lr"), ("AdamW", "ema_decay"), ("Muon", "momentum"), ("MomentumSGD", "momentum")],
)
def test_a_groups_python_numbers_may_change_at_every_step(device, label, key):
    params = make_params(device, torch.bfloat16, ROWS)
    pair = [BY_LABEL[label](own, **{key: 0.5}) for own in (params, twins(params))]
    counter = CompileCounterWithBackend("inductor")
    pair[0].step = torch.compile(pair[0].step, backend=counter)
    for count in range(2, 14):
        for optimizer in pair:
            optimizer.param_groups[0][key] = 0.9 / count
        train(*pair, steps=1)
    assert_same_bits(*map(snapshot, pair))
    assert counter.frame_count <= 2
