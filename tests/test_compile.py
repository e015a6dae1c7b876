import pytest
import torch
from support import (
    PRECISIONS,
    assert_same_bits,
    make_params,
    ops,
    optim,
    params_of,
    set_grads,
    snapshot,
    twins,
)
from torch._dynamo.testing import CompileCounterWithBackend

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
    ("name", "options"),
    [
        ("AdamW", {}),
        ("AdamW", {"max_grad_norm": 1.0, **PRECISIONS["master_int8"]}),
        ("Adan", {"max_grad_norm": 1.0}),
        ("SelectiveAdam", {"bias_correction": "per_row"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_compiled_step_under_a_scheduler(device, name, options, wrapped):
    params = make_params(device, torch.bfloat16, ROWS)
    pair = [
        getattr(optim, name)(
            [{"params": own[:1], "eps": 1e-3}, {"params": own[1:]}],
            lr=torch.tensor(0.1, device=device),
            **options,
        )
        for own in (params, twins(params))
    ]
    schedulers = [torch.optim.lr_scheduler.LinearLR(optimizer) for optimizer in pair]
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(
        (lambda *mask: pair[0].step(*mask)) if wrapped else pair[0].step, backend=counter
    )
    for _ in range(5):
        set_grads(*map(params_of, pair))
        mask = [torch.rand(40, device=device) < 0.5] if name == "SelectiveAdam" else []
        compiled(*mask)
        pair[1].step(*mask)
        for scheduler in schedulers:
            scheduler.step()
        assert_same_bits(*map(snapshot, pair))
        assert_same_bits(*(optimizer.grad_norm for optimizer in pair))
    assert counter.frame_count == 1


def test_a_compiled_step_before_backward_is_still_caught(device):
    (param,) = make_params(device, shapes=[(9,)])
    set_grads([param])
    loss = param.square().sum()
    torch.compile(optim.AdamW([param]).step, backend="aot_eager")()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("name", "states"), [("adam_step", 2), ("adan_step", 4), ("selective_adam_step", 2)]
)
def test_opcheck_of_the_steps(device, name, states):
    def tensors(count, shape=(5, 3)):
        return [torch.rand(shape, device=device) for _ in range(count)]

    masks = [torch.rand(5, device=device) < 0.5] if "selective" in name else []
    settings = [0.9, 0.99, 0.9, 1e-8, 0.1, 0.0, 1.0, 1.0, 1.0, 1.0]
    arguments = (
        tensors(2),
        tensors(2),
        tensors(2 * states),
        tensors(2, ()),
        [2],
        [0],
        [0.0],
        settings,
        [0],
        [0],
        tensors(1, ()),
        [0],
        [],
        masks,
        *tensors(1, ()),
        None,
        None,
    )
    assert set(torch.library.opcheck(getattr(ops, name).default, arguments).values()) == {"SUCCESS"}


def test_opcheck_of_the_other_ops(device):
    blocks = [
        [torch.ones(size, dtype=dtype) for _ in range(2)]
        for size, dtype in [(200, torch.float32), (200, torch.int8), (2, torch.float32)]
    ]
    for op, arguments in [
        (
            ops.grad_norm,
            ([torch.rand(3, device=device), torch.rand(2, device=device).double()], None),
        ),
        (ops.convert_blocks, (*blocks, [0, 1], True)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}
