"""Tensors of unusual sizes, layouts and kinds, most of which have broken some fused optimizer."""

import psutil
import pytest
import torch
from support import (
    FLOATS,
    PRECISIONS,
    assert_close,
    assert_same_bits,
    make_params,
    optim,
    params_of,
    profiled,
    randn,
    set_grads,
    snapshot,
    train,
    twins,
)
from table import ALL, CLASSES, ELEMENTWISE, each


def require_memory(device, gigabytes):
    if device == "cuda":
        torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0] if device == "cuda" else psutil.virtual_memory().available
    if free < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GiB")


@pytest.mark.large
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("size", [2**31 + 5, 2**32 + 1])
@pytest.mark.parametrize("kind", ["dense", "int8", "narrow rows", "one wide row"])
def test_more_elements_than_32_bits_count(device, size, kind):
    if device == "cpu" and (size > 2**32 or kind != "int8"):
        pytest.skip("one such case is enough for the CPU's time and memory")
    require_memory(device, size * (6.3 if kind == "int8" else 10) / 2**30)
    param = torch.ones(size, dtype=torch.bfloat16, device=device)
    grad = torch.zeros_like(param)
    marked = [0, 2**31 - 1, 2**31, size - 2, size - 1]
    for index in marked:
        grad[index] = 2
    assert optim.grad_norm([grad]).item() == pytest.approx(20**0.5)

    view = param.view(1, -1) if kind == "one wide row" else param
    view.grad = grad.view_as(view)
    if "row" in kind:
        optim.SelectiveAdam([view], lr=0.5).step(grad != 0 if kind == "narrow rows" else None)
    else:
        optim.AdamW([view], lr=0.5, weight_decay=0, **PRECISIONS.get(kind, {})).step()
    for index in marked:
        assert param[index] == 0.5
        param[index] = 1
    assert param.aminmax() == (1, 1)


@each(CLASSES)
def test_empty_tensors_around_the_capacity_of_a_launch(device, row):
    boundaries = [0, 32, 64, 448, 480, 500, 512, 1024, 2048]
    alone = torch.ones(4)
    alone.grad = torch.ones(4)
    row([alone], lr=0.25).step()
    for shift in range(-2, 3):
        empty = {(boundary + shift) % 2100 for boundary in boundaries} | set(range(990, 1010))
        table = torch.ones(2100, 4, device=device)
        params = [own[:0] if index in empty else own for index, own in enumerate(table)]
        for param, grad in zip(params, torch.ones_like(table)):
            param.grad = grad[: len(param)]
        optimizer = row(params, lr=0.25)
        optimizer.step()
        assert_close(
            table, torch.tensor([[1 if i in empty else alone[0].item()] * 4 for i in range(2100)])
        )
        assert torch.stack([optimizer.state[p]["step"] for p in params]).eq(1).all()


@each(ALL)
def test_a_column_is_stepped_and_its_neighbour_is_not(device, row):
    base = randn((100, 3), device)
    kept, columns = base.clone(), [base[:, 0], base[:, 2]]
    pair = row(columns), row([c.contiguous() for c in columns])
    train(*pair)
    assert_same_bits(*map(snapshot, pair))
    assert_same_bits(base[:, 1], kept[:, 1])


LAYOUTS = {
    "contiguous": lambda t: t.contiguous(),
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "expanded": lambda t: t[:1].expand_as(t),
}


@each(ALL)
@pytest.mark.parametrize("grad_layout", LAYOUTS)
@pytest.mark.parametrize("param_layout", list(LAYOUTS)[:3])
def test_layouts_give_the_values_of_contiguous_copies(device, row, param_layout, grad_layout):
    plain = randn((6, 5, 4, 3), device)
    param = LAYOUTS[param_layout](plain.clone())
    param.grad = LAYOUTS[grad_layout](randn(plain.shape, device))
    plain.grad = param.grad.contiguous()
    pair = [row([p]) for p in (param, plain)]
    for optimizer in pair * 2:
        optimizer.step(*([torch.arange(6, device=device) % 2] if row.by_rows else []))
    (assert_close if row.adds_floats else assert_same_bits)(*map(snapshot, pair))


def bytes_allocated_by(function, device):
    with profiled(profile_memory=True) as profile:
        function()
    key = "self_device_memory_usage" if device == "cuda" else "self_cpu_memory_usage"
    return sum(max(getattr(event, key), 0) for event in profile.events())


@each(ELEMENTWISE)
@pytest.mark.parametrize("options", [{}, PRECISIONS["master_int8"]], ids=str)
def test_channels_last_makes_no_copies(device, row, options):
    param = LAYOUTS["channels_last"](randn((6, 5, 120, 100), device, torch.bfloat16))
    param.grad = torch.ones_like(param)
    optimizer = row([param], max_grad_norm=1.0, **options)
    optimizer.step()
    assert bytes_allocated_by(optimizer.step, device) < param.numel() / 2


@each(ELEMENTWISE)
def test_weights_whose_layout_changes_in_mid_run_are_copied_one_at_a_time(device, row):
    optimizer = row(make_params(device, shapes=[(30, 20, 10, 9)] * 20))
    plain = row(twins(params_of(optimizer)))
    train(optimizer, plain, steps=1)
    for param in params_of(optimizer):
        param.data = LAYOUTS["channels_last"](param.data)
    train(optimizer, plain, steps=1)
    (assert_close if row.adds_floats else assert_same_bits)(snapshot(optimizer), snapshot(plain))
    # The sums of a filter's rows and columns are as large as its factored moments.
    states = [state for entry in optimizer.state.values() for state in entry.values()]
    sums = sum(state.nbytes for state in states if 0 < state.dim() < 4)
    arrays = sum(state.extent == "element" for state in row.states) + 2
    assert bytes_allocated_by(optimizer.step, device) < (arrays + 0.5) * param.nbytes + sums


def test_more_groups_than_16_bits_count(device):
    count = 2**16 + 9
    table, rates = torch.zeros(count, 1, device=device), [1e-5 * i for i in range(count)]
    optimizer = optim.SGD([{"params": [table[0]]}])
    # torch's add_param_group compares each new group with all earlier ones.
    options = optimizer.param_groups.pop()
    for param, grad, lr in zip(table, torch.ones_like(table), rates):
        param.grad = grad
        optimizer.param_groups.append({**options, "params": [param], "lr": lr})
    optimizer.step()
    assert_close(table[:, 0], -torch.tensor(rates), 1e-7)


def test_thousands_of_columns_of_one_matrix(device):
    matrix = torch.zeros(5, 4000, device=device)
    columns = list(matrix.t())
    for column, grad in zip(columns, torch.ones(4000, 5, device=device)):
        column.grad = grad
    optim.AdamW(columns, lr=0.5).step()
    assert_close(matrix, torch.full((5, 4000), -0.5))
    columns[3000].data = matrix[1:, 17]
    columns[3000].grad = torch.ones(4, device=device)
    with pytest.raises(RuntimeError, match="overlap"):
        optim.AdamW(columns).step()


@each(CLASSES)
@pytest.mark.parametrize("kind", ["zero", "negated"])
def test_a_gradient_whose_values_are_not_in_memory(device, row, kind):
    optimizer = row(make_params(device, shapes=[(9,)]))
    plain = row(twins(params_of(optimizer)))
    train(optimizer, plain, steps=2)
    (param,), (twin,) = params_of(optimizer), params_of(plain)
    if kind == "zero":
        (param.grad,) = torch.autograd.grad(param.sgn().sum(), param)
    else:
        param.grad = torch._neg_view(param.grad)
    twin.grad = torch.zeros_like(twin) if kind == "zero" else -twin.grad
    optimizer.step()
    plain.step()
    assert_same_bits(snapshot(optimizer), snapshot(plain))


@each(ALL)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_tensors_at_odd_addresses_as_safetensors_maps_them(row, dtype):
    (plain,) = make_params("cpu", dtype, [(1000,)])
    set_grads([plain])
    odd, grad = (
        torch.frombuffer(bytearray(9001), dtype=dtype, count=1000, offset=1).copy_(t.detach())
        for t in (plain, plain.grad)
    )
    odd.grad = grad
    pair = [row([p], lr=0.1) for p in (odd, plain)]
    for optimizer in pair * 2:
        optimizer.step()
    assert_same_bits(*map(snapshot, pair))
    assert_same_bits(optim.grad_norm([grad]), optim.grad_norm([plain.grad]))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@each(ALL)
def test_the_same_parameter_twice_in_a_group(device, row):
    (param,) = make_params(device, shapes=[(9,)])
    before = param.detach().clone()
    with pytest.raises(RuntimeError, match="parameter . of group 0.*overlap with .*parameter"):
        train(row([param, param]))
    assert_same_bits(param, before)


@pytest.mark.parametrize(("found_inf", "moves"), [(torch.tensor(2.0), False), (0, True)], ids=str)
def test_found_inf_as_scalers_set_it(device, found_inf, moves):
    params = make_params(device, shapes=[(9,)])
    optimizer, before = optim.AdamW(params, fused=True), params[0].detach().clone()
    optimizer.grad_scale, optimizer.found_inf = None, found_inf
    train(optimizer, steps=1)
    assert torch.equal(params[0], before) != moves
    assert optimizer.state[params[0]]["step"] == moves


@each(ALL)
def test_a_step_between_forward_and_backward(device, row):
    (param,) = make_params(device, shapes=[(9,)])
    loss = param.square().sum()
    train(row([param]), steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
