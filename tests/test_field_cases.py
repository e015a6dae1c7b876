"""Inputs that have broken other fused optimizers. Those that need a GPU are in test_cuda.py."""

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
    randn,
    set_grads,
    snapshot,
    train,
    twins,
)

ALL = ["AdamW", "Adan", "SelectiveAdam"]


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


@pytest.mark.parametrize("name", ALL)
def test_empty_tensors_around_the_capacity_of_a_launch(device, name):
    boundaries = [0, 32, 64, 448, 480, 500, 512, 1024, 2048]
    for shift in range(-2, 3):
        empty = {(boundary + shift) % 2100 for boundary in boundaries} | set(range(990, 1010))
        table = torch.ones(2100, 4, device=device)
        params = [row[:0] if index in empty else row for index, row in enumerate(table)]
        for param, grad in zip(params, torch.ones_like(table)):
            param.grad = grad[: len(param)]
        optimizer = getattr(optim, name)(params, lr=0.25, weight_decay=0)
        optimizer.step()
        assert_close(table, torch.tensor([[1 if i in empty else 0.75] * 4 for i in range(2100)]))
        assert torch.stack([optimizer.state[p]["step"] for p in params]).eq(1).all()


@pytest.mark.parametrize("name", ALL)
def test_a_column_is_stepped_and_its_neighbour_is_not(device, name):
    base = randn((100, 3), device)
    kept, columns = base.clone(), [base[:, 0], base[:, 2]]
    pair = getattr(optim, name)(columns), getattr(optim, name)([c.contiguous() for c in columns])
    train(*pair)
    assert_same_bits(*map(snapshot, pair))
    assert_same_bits(base[:, 1], kept[:, 1])


LAYOUTS = {
    "contiguous": lambda t: t.contiguous(),
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "expanded": lambda t: t[:1].expand_as(t),
}


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("grad_layout", LAYOUTS)
@pytest.mark.parametrize("param_layout", list(LAYOUTS)[:3])
def test_layouts_give_the_values_of_contiguous_copies(device, name, param_layout, grad_layout):
    plain = randn((6, 5, 4, 3), device)
    param = LAYOUTS[param_layout](plain.clone())
    param.grad = LAYOUTS[grad_layout](randn(plain.shape, device))
    plain.grad = param.grad.contiguous()
    pair = [getattr(optim, name)([p]) for p in (param, plain)]
    for optimizer in pair * 2:
        optimizer.step(*([torch.arange(6, device=device) % 2] if name == "SelectiveAdam" else []))
    assert_same_bits(*map(snapshot, pair))


@pytest.mark.parametrize("options", [{}, PRECISIONS["master_int8"]], ids=str)
def test_channels_last_makes_no_copies(device, options):
    param = LAYOUTS["channels_last"](randn((6, 5, 4, 3), device, torch.bfloat16))
    param.grad = torch.ones_like(param)
    optimizer = optim.AdamW([param], max_grad_norm=1.0, **options)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    names = {event.name.split("::")[-1] for event in profile.events()}
    assert "adam_step" in names
    assert "copy_" not in names


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_tensors_at_odd_addresses_as_safetensors_maps_them(name, dtype):
    (plain,) = make_params("cpu", dtype, [(1000,)])
    set_grads([plain])
    odd, grad = (
        torch.frombuffer(bytearray(9001), dtype=dtype, count=1000, offset=1).copy_(t.detach())
        for t in (plain, plain.grad)
    )
    odd.grad = grad
    pair = [getattr(optim, name)([p], lr=0.1) for p in (odd, plain)]
    for optimizer in pair * 2:
        optimizer.step()
    assert_same_bits(*map(snapshot, pair))
    assert_same_bits(optim.grad_norm([grad]), optim.grad_norm([plain.grad]))


@pytest.mark.parametrize("size", [5120, 5123])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_adan_tail(device, size, dtype):
    buffers = torch.zeros(6, 5376, dtype=dtype, device=device)
    buffers[1] = 1
    lists = [[buffer[:size]] for buffer in buffers]
    optim.adan(
        *lists, [torch.zeros(())], beta1=0.98, beta2=0.92, beta3=0.99, lr=0.5, weight_decay=0, eps=0
    )
    assert_close(buffers[0, :size], torch.full((size,), -0.5))
    assert buffers[[0, 2, 3, 4, 5], size:].eq(0).all()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("name", ALL)
def test_the_same_parameter_twice_in_a_group(device, name):
    (param,) = make_params(device, shapes=[(9,)])
    before = param.detach().clone()
    with pytest.raises(RuntimeError, match="parameter . of group 0.*overlap with parameter"):
        train(getattr(optim, name)([param, param]))
    assert_same_bits(param, before)


@pytest.mark.parametrize(("found_inf", "moves"), [(torch.tensor(2.0), False), (0, True)], ids=str)
def test_found_inf_as_scalers_set_it(device, found_inf, moves):
    params = make_params(device, shapes=[(9,)])
    optimizer, before = optim.AdamW(params, fused=True), params[0].detach().clone()
    optimizer.grad_scale, optimizer.found_inf = None, found_inf
    train(optimizer, steps=1)
    assert torch.equal(params[0], before) != moves
    assert optimizer.state[params[0]]["step"] == moves


@pytest.mark.parametrize("name", ALL)
def test_a_step_between_forward_and_backward(device, name):
    (param,) = make_params(device, shapes=[(9,)])
    loss = param.square().sum()
    train(getattr(optim, name)([param]), steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "option", [name for name in PRECISIONS if "stochastic" in name or "master" in name]
)
def test_small_bfloat16_updates_add_up(device, option):
    param = torch.ones(4096, dtype=torch.bfloat16, device=device)
    param.grad = torch.ones_like(param)
    optimizer = optim.AdamW([param], lr=1e-4, weight_decay=0, **PRECISIONS[option])
    for _ in range(1000):
        optimizer.step()
    reader = optim.AdamW([param], state_dtype=torch.float32)
    reader.load_state_dict(optimizer.state_dict())
    assert param.float().mean().item() == pytest.approx(0.9, abs=3e-3)
    assert reader.state[param]["exp_avg_sq"].mean().item() == pytest.approx(0.632, abs=5e-3)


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


def test_adan_with_two_betas():
    with pytest.raises(ValueError, match="expected 3 values"):
        optim.Adan(make_params("cpu"), betas=(0.9, 0.999))
