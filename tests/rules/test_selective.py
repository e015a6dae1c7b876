import pytest
import references
import torch
from support import (
    BF16,
    FLOATS,
    PRECISIONS,
    assert_close,
    assert_same_bits,
    make_params,
    optim,
    randn,
    set_grads,
    snapshot,
    twins,
)

OPTIONS = {"lr": 1e-2, "betas": (0.9, 0.99), "eps": 1e-2}


def step(param, grad, m, v, mask, count=3, lr=1e-2, **options):
    optim.selective_adam(param, grad, m, v, mask, count, lr, 0.9, 0.99, 1e-2, **options)


def operands(shape, device, dtype=torch.float32):
    p, g, m, v = (randn(shape, device, dtype) for _ in range(4))
    return p, g, m, v.abs()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("how", ["function", "mask", "no mask", "sparse"])
def test_follows_sparse_adam(device, dtype, how):
    ours = make_params(device, dtype, [(700,), (700, 3), (700, 15, 3)])
    theirs = twins(ours, device="cpu")
    optimizer, reference = (
        optim.SelectiveAdam(ours, **OPTIONS),
        torch.optim.SparseAdam(theirs, **OPTIONS),
    )
    m, v = ([torch.zeros_like(p) for p in ours] for _ in range(2))
    for count in range(1, 41):
        mask = torch.rand(700) < 0.3
        set_grads(ours, theirs)
        for param, twin in zip(ours, theirs):
            twin.grad[~mask] = 0
            if how == "no mask":
                param.grad.copy_(twin.grad)
            twin.grad = twin.grad.to_sparse(1)
            if how == "sparse":
                param.grad = twin.grad.to(device)
        if how == "function":
            step(ours, [p.grad for p in ours], m, v, mask.to(device), count)
        else:
            optimizer.step(mask.to(device) if how == "mask" else None)
        reference.step()
    assert_close(ours, theirs, 1e-5 if dtype == torch.float32 else 1e-12)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64], ids=str)
@pytest.mark.parametrize(
    "shape",
    [(9001,), (5000, 3), (3000, 4), (900, 45), (40, 300), (5, 70001), (0, 3), (3, 0)],
    ids=str,
)
@pytest.mark.parametrize("share", [0, 0.03, 0.6, 1])
def test_hidden_rows_keep_every_bit(device, dtype, shape, share):
    p, g, m, v = operands(shape, device, dtype)
    v = v.to(dtype)
    mask = torch.rand(shape[0]) < share
    hidden = ~mask.to(device)
    g[hidden] = torch.nan
    before = [t.clone() for t in (p, m, v)]
    wide = [references.wide(t) for t in (p, g, m, v)]
    step(p, g, m, v, mask.to(device), weight_decay=0.1)
    assert_same_bits([t[hidden] for t in (p, m, v)], [t[hidden] for t in before])
    if p.numel():
        expected = references.selective(*wide[:2], wide[2:], 3, mask, **OPTIONS, weight_decay=0.1)
        for actual, exact in zip((p, m, v), expected):
            references.assert_rounded_once(actual, exact, stochastic=True)


@pytest.mark.parametrize(
    "dtype",
    [torch.uint8, torch.int8, torch.int32, torch.int64, torch.bfloat16, torch.float32],
    ids=str,
)
@pytest.mark.parametrize("form", ["flat", "column", "strided", "on the cpu"])
def test_masks(device, dtype, form):
    tensors = operands((100, 3), device)
    expected = [t.clone() for t in tensors]
    visible = torch.rand(100, device=device) < 0.5
    value = 0.25 if dtype.is_floating_point else 2 if dtype.itemsize == 1 else 256
    mask = torch.where(visible, value, -0.0).to(dtype)
    forms = {
        "column": mask[:, None],
        "strided": torch.stack([mask, 1 - mask], 1)[:, 0],
        "on the cpu": mask.cpu(),
    }
    step(*tensors, forms.get(form, mask))
    step(*expected, visible)
    assert_same_bits(tensors, expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [1, 7, 40000])
def test_without_a_mask_one_nonzero_element_selects_its_row(device, dtype, width):
    tensors = operands((6, width), device, dtype)
    tensors[1].fill_(-0.0)
    tensors[1][1, 0], tensors[1][4, -1] = 1, torch.finfo(dtype).tiny
    expected = [t.clone() for t in tensors]
    step(*tensors, None)
    step(*expected, torch.tensor([0, 1, 0, 0, 1, 0], device=device))
    assert_same_bits(tensors, expected)


@pytest.mark.parametrize("step_dtype", [torch.float32, torch.int64], ids=str)
def test_lists_with_a_learning_rate_each_and_a_tensor_step(device, step_dtype):
    together = [operands((50, width), device) for width in (1, 4)]
    apart = [[t.clone() for t in tensors] for tensors in together]
    mask, count = (
        torch.rand(50, device=device) < 0.5,
        torch.tensor(3, dtype=step_dtype, device=device),
    )
    step(*zip(*together), mask, count, lr=[0.5, torch.tensor(0.25, device=device)])
    step(*apart[0], mask, lr=0.5)
    step(*apart[1], mask, lr=0.25)
    assert_same_bits(together, apart)
    assert count == 3


@pytest.mark.parametrize("correction", ["global", "none", "per_row", "function without"])
@pytest.mark.parametrize("shape", [(300, 3), (4, 40000)], ids=str)
def test_bias_corrections(device, correction, shape):
    (param,) = make_params(device, shapes=[shape])
    mode = correction.replace("function without", "none")
    optimizer = optim.SelectiveAdam([param], **OPTIONS, weight_decay=0.1, bias_correction=mode)
    moments = [torch.zeros_like(param) for _ in range(2)]
    exact, seen = [references.wide(t) for t in (param, *moments)], torch.zeros(shape[0]).double()
    for count in range(1, 13):
        mask = torch.rand(shape[0]) < 0.4
        seen += mask
        set_grads([param])
        if correction == "function without":
            step(
                param,
                param.grad,
                *moments,
                mask.to(device),
                count,
                weight_decay=0.1,
                bias_correction=False,
            )
        else:
            optimizer.step(mask.to(device))
        exact = references.selective(
            exact[0],
            references.wide(param.grad),
            exact[1:],
            seen if mode == "per_row" else count,
            mask,
            **OPTIONS,
            weight_decay=0.1,
            corrected=mode != "none",
        )
    assert_close(param, exact[0])
    if mode == "per_row":
        assert_same_bits(optimizer.state[param]["row_step"], seen.float())
        assert set(optimizer.state[param]) == {"step", "exp_avg", "exp_avg_sq", "row_step"}


@pytest.mark.parametrize("correction", ["global", "per_row"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("width", [5, 40000])
def test_embedding_with_repeated_indices(device, correction, masked, width):
    tables = [
        torch.nn.Embedding(20, width, sparse=sparse, device=device) for sparse in (True, False)
    ]
    tables[1].load_state_dict(tables[0].state_dict())
    mask = torch.arange(20, device=device) != 3 if masked else None
    optimizers = [optim.SelectiveAdam(t.parameters(), bias_correction=correction) for t in tables]
    for indices in ([19, 3, 3, 0], [], [7, 19, 7]):
        indices = torch.tensor(indices, dtype=torch.long, device=device)
        for table, optimizer in zip(tables, optimizers):
            optimizer.zero_grad(set_to_none=True)
            table(indices).square().sum().backward()
        optimizers[0].step(mask)
        if masked:
            tables[1].weight.grad[3] = 0
        optimizers[1].step()
    assert_same_bits(snapshot(optimizers[0]), snapshot(optimizers[1]))


def test_what_step_returns_and_zero_grad_leaves(device):
    a, b = make_params(device, shapes=[(4, 3), (4,)])
    optimizer = optim.SelectiveAdam([{"params": [a], "lr": 0.5}, {"params": [b]}], lr=0.25)

    def closure():
        loss = a.sum() + b.sum()
        loss.backward()
        return loss

    first = a.sum() + b.sum()
    assert optimizer.step(closure) == first
    assert optimizer.step(torch.ones(4, device=device), closure) < first
    assert optimizer.step() == [0.5, 0.25]
    optimizer.zero_grad(set_to_none=False)
    assert torch.equal(a.grad, torch.zeros_like(a))
    optimizer.zero_grad()
    assert a.grad is None


@pytest.mark.parametrize("option", ["stochastic", "float32_states", "float32_states"])
def test_selective_options(device, option):
    param = torch.nn.Parameter(randn((500, 45), device, BF16) / 16)
    (exact,) = twins([param], dtype=torch.float32)
    pair = (
        optim.SelectiveAdam([param], lr=0.01, **PRECISIONS[option]),
        optim.SelectiveAdam([exact], lr=0.01),
    )
    mask = torch.arange(500, device=device) % 3 == 0
    for _ in range(5):
        set_grads([param], [exact])
        for optimizer in pair:
            optimizer.step(mask)
    assert_close(param, exact, 6e-3)
    assert torch.equal(param[~mask].float(), exact[~mask])
    assert pair[0].state[param]["exp_avg"].dtype == PRECISIONS[option].get("state_dtype", BF16)


def test_splats_as_trainers_configure_them(device):
    opacity, means, colors = params = make_params(device, shapes=[(50,), (50, 3), (50, 15, 3)])
    before = twins(params)
    groups = [
        {"params": [opacity, colors], "lr": 0.5, "name": "appearance"},
        {"params": [means], "name": "xyz"},
    ]
    optimizer = optim.SelectiveAdam(groups, lr=0.0, eps=1e-15, fused=True)
    mask = (torch.rand(50, device=device) < 0.5).float()
    set_grads(params)
    optimizer.step(mask)
    assert_same_bits(means, before[1])
    assert_close(opacity, before[0] - 0.5 * mask * opacity.grad.sign())
    assert_close(colors, before[2] - 0.5 * mask[:, None, None] * colors.grad.sign())


def test_a_row_first_seen_late_takes_a_first_step(device):
    param = torch.zeros(2, 3, device=device)
    param.grad = torch.ones_like(param)
    optimizer = optim.SelectiveAdam([param], lr=0.01, bias_correction="per_row")
    mask = torch.tensor([True, False], device=device)
    for _ in range(4999):
        optimizer.step(mask)
    optimizer.step(~mask)
    assert_close(param[1], torch.full((3,), -0.01), 1e-7)
