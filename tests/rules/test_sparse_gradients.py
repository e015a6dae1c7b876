"""Sparse gradients: duplicates, orders and single elements."""

import pytest
import torch
from support import BF16, FLOATS, assert_close, assert_same_bits, optim, randn, snapshot


def sparse(rows, values, shape, **options):
    rows = torch.as_tensor(rows, device=values.device)[None]
    return torch.sparse_coo_tensor(rows, values, shape, check_invariants=False, **options)


def summed_by_a_step(grad, mask=None):
    """With a tiny beta1, the first moment is the gradient."""
    table = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    table.grad = grad
    wide = None if torch.finfo(grad.dtype).bits == 64 else torch.float32
    optimizer = optim.SelectiveAdam(
        [table], betas=(1e-20, 0.9), state_dtype=wide, max_grad_norm=1e30
    )
    optimizer.step(mask)
    return optimizer.state[table]["exp_avg"], optimizer.grad_norm


def test_one_id_4096_times_in_bfloat16(device):
    values = torch.full((4096, 4), 2.0**-10, dtype=BF16, device=device)
    assert summed_by_a_step(sparse([3] * 4096, values, (9, 4)))[0][3].tolist() == [4.0] * 4


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64], ids=str)
@pytest.mark.parametrize("count", [0, 1, 31, 32, 33, 64, 5000])
@pytest.mark.parametrize("row", [(), (3,), (2, 32)], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_duplicates_are_summed_in_a_fixed_order(device, dtype, count, row, masked):
    rows, values = (torch.rand(count) ** 4 * 50).long(), randn((count, *row), dtype=dtype)
    mask = torch.rand(50) < 0.6 if masked else torch.ones(50, dtype=torch.bool)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    exact = torch.zeros((50, *row), dtype=wide).index_add_(0, rows, values.to(wide))
    exact[~mask] = 0
    results = [
        summed_by_a_step(
            sparse(rows, values.to(own), exact.shape), mask.to(own) if masked else None
        )
        for own in (device, "cpu")
    ]
    assert_close(results[0], (exact, exact.norm()), 1e-4)
    assert_same_bits(results[0][0], results[1][0])


@pytest.mark.parametrize("before", [0, 1, 31, 32])
@pytest.mark.parametrize("after", [0, 40])
def test_a_run_of_duplicates_may_end_anywhere(device, before, after):
    for count in [*range(29, 36), *range(62, 600, 11), 1024]:
        rows = [0] * before + [1] * count + [2] * after
        found, _ = summed_by_a_step(sparse(rows, torch.ones(len(rows), device=device), (3,)))
        assert found.tolist() == [before, count, after]


@pytest.mark.parametrize("unscales_first", [False, True])
def test_duplicates_under_a_fused_grad_scaler(device, unscales_first):
    tables = [torch.nn.Embedding(9, 4, sparse=True, device=device) for _ in range(2)]
    tables[1].load_state_dict(tables[0].state_dict())
    pair = [optim.SelectiveAdam(t.parameters(), fused=True, max_grad_norm=0.5) for t in tables]
    ids, scaler = torch.tensor([3, 1, 3, 3, 7], device=device), torch.amp.GradScaler(device)
    scaler.scale(tables[0](ids).square().sum()).backward()
    tables[1](ids).square().sum().backward()
    if unscales_first:
        scaler.unscale_(pair[0])
    scaler.step(pair[0])
    pair[1].step()
    assert_close(*((snapshot(optimizer), optimizer.grad_norm) for optimizer in pair))
    left, exact = (table.weight.grad.to_dense() for table in tables)
    assert_close(left, exact if unscales_first else exact * scaler.get_scale())


@pytest.mark.slow
@pytest.mark.parametrize("mask", [None, torch.arange(9) < 5, [True]], ids=str)
def test_a_compiled_step_clips_sparse_gradients(device, mask):
    torch.compiler.reset()
    tables = [torch.zeros(9, 4, device=device) for _ in range(2)]
    pair = [optim.SelectiveAdam([table], max_grad_norm=0.5) for table in tables]
    compiled = torch.compile(pair[0].step, backend="aot_eager")
    for rows in ([3, 1, 3], [7, 7, 0, 2]):
        tables[0].grad = tables[1].grad = sparse(rows, randn((len(rows), 4), device), (9, 4))
        compiled(mask)
        pair[1].step(mask)
    assert_close(*((snapshot(optimizer), optimizer.grad_norm) for optimizer in pair))


def test_distinct_unsorted_rows_flagged_as_coalesced(device):
    values = randn((3, 5), device)
    found, _ = summed_by_a_step(sparse([7, 0, 4], values, (9, 5), is_coalesced=True))
    assert_same_bits(found[[7, 0, 4]], values)


@pytest.mark.parametrize("transposed", [False, True])
def test_single_elements_move_as_in_sparse_adam(device, transposed):
    ours = randn((6, 7), device)
    ours = (ours.t().contiguous().t() if transposed else ours).requires_grad_()
    theirs = ours.detach().clone(memory_format=torch.contiguous_format).requires_grad_()
    pair = optim.SelectiveAdam([ours], lr=0.1), torch.optim.SparseAdam([theirs], lr=0.1)
    for _ in range(4):
        index = torch.randint(7, (6, 3), device=device)
        for param, optimizer in zip((ours, theirs), pair):
            param.grad = None
            torch.gather(param, 1, index, sparse_grad=True).square().sum().backward()
            optimizer.step()
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    "options",
    [{"bias_correction": "per_row"}, {"second_moment": "per_row"}, {"lr_scale": torch.ones(3)}, {}],
    ids=str,
)
def test_single_elements_are_refused_where_rows_are_needed(device, options):
    param = torch.ones(4, 3, device=device)
    param.grad = param.to_sparse()
    optimizer = optim.SelectiveAdam([{"params": [param], **options}])
    with pytest.raises(RuntimeError, match="sparse in its rows alone"):
        optimizer.step(None if options else torch.ones(4, device=device))
    assert param.eq(1).all()


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_step_with_duplicates_is_captured_and_never_waits():
    tables = [torch.zeros(1000, 16, device="cuda") for _ in range(2)]
    grad = sparse(torch.randint(50, (300,)), randn((300, 16), "cuda"), (1000, 16))
    pair = [optim.SelectiveAdam([table], max_grad_norm=1.0) for table in tables]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for table, optimizer in zip(tables, pair):
            table.grad = grad
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        pair[0].step()
    for _ in range(3):
        grad._indices().random_(1000)
        grad._values().normal_()
        graph.replay()
        pair[1].step()
    assert_same_bits(*map(snapshot, pair))
