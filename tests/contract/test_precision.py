"""Every class in every format of weights and states."""

import pytest
import references
import torch
from support import (
    BF16,
    PRECISIONS,
    ROWS,
    assert_close,
    assert_same_bits,
    exact_weights,
    make_params,
    optim,
    params_of,
    profiled,
    relative_error,
    set_grads,
    snapshot,
    train,
    twins,
)
from table import ALL, DENSE, PLAIN, each, each_format, is_packed


@each(PLAIN)
@pytest.mark.parametrize(
    ("dtype", "option"), [(BF16, "stochastic"), (BF16, "master"), (torch.float16, "stochastic")]
)
def test_representable_values_infinities_and_nan_are_left_alone(device, row, dtype, option):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).repeat(4).to(device)
    param = torch.nn.Parameter(values.clone())
    param.grad = torch.ones_like(param)
    row([param], lr=0, **PRECISIONS[option]).step()
    torch.testing.assert_close(param.detach(), values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("option", PRECISIONS)
def test_a_nan_gradient_makes_a_nan_weight_and_spares_its_neighbours(device, option):
    (param,) = make_params(device, BF16, [(256,)])
    param.grad_dtype = torch.float32
    optimizer = optim.AdamW([param], lr=0.05, **PRECISIONS[option])
    twin = optim.AdamW(twins([param], dtype=torch.float32), lr=0.05)
    for step in range(4):
        param.grad = torch.randn(256, device=device)
        if step == 1:
            param.grad.view(torch.int32)[[5, 9]] = torch.tensor(
                [-1, 2**31 - 1], dtype=torch.int32, device=device
            )
            param.grad[[7, 200]] = torch.tensor([torch.inf, 1e30], device=device)
        params_of(twin)[0].grad = param.grad
        optimizer.step()
        twin.step()
    assert param.isnan().nonzero().flatten().tolist() == [5, 7, 9]
    torch.testing.assert_close(
        param.float(), params_of(twin)[0], rtol=0.03, atol=0.02, equal_nan=True
    )


@pytest.mark.cuda
@each_format(
    [row for row in ALL if row.is_same_on_every_device],
    lambda dtype, options: options or dtype.itemsize == 2,
    every=True,
)
def test_cpu_and_cuda_give_the_same_bits(row, dtype, options):
    params = make_params("cpu", dtype, ROWS)
    pair = [row(own, **options) for own in (params, twins(params, device="cuda"))]
    train(*pair)
    if not row.is_loose_on_a_gpu(options):
        return assert_same_bits(*map(snapshot, pair))
    # A last bit may tip a rounding, but seldom.
    ends = [torch.cat([own.cpu().flatten() for own in exact_weights(each)]) for each in pair]
    assert ((ends[0] - ends[1]).abs() > 1e-6).float().mean() < 0.01
    assert_close(*ends, 0.01)


@pytest.mark.parametrize("option", ["stochastic", "master"])
def test_options_about_bfloat16_weights_leave_float32_ones_alone(device, option):
    params = make_params(device, shapes=[(300,)]) + make_params(device, BF16, [(300,)])
    mixed, plain = (
        optim.AdamW(params, **PRECISIONS[option]),
        optim.AdamW(twins(params), rounding="nearest"),
    )
    train(mixed, plain)
    assert_same_bits(*([part[0] for part in snapshot(o)] for o in (mixed, plain)))
    assert not torch.equal(params[1], params_of(plain)[1])


@each_format(ALL, lambda dtype, options: options or dtype.itemsize == 2, every=True)
def test_every_option_tracks_float32(device, row, dtype, options):
    ours = [torch.zeros(shape, dtype=dtype, device=device) for shape in ROWS]
    exact = twins(ours, dtype=torch.float32)
    optimizer = row(ours, lr=0.01, **options)
    train(optimizer, row(exact, lr=0.01), steps=20)
    assert relative_error(ours, exact) < 0.06
    is_wide = "master_weights" in options or (dtype == torch.float16 and not options)
    expected = options.get("state_dtype", torch.float32 if is_wide else dtype)
    for key in row.moments:
        key += "_codes" * is_packed(dtype, options)
        assert {state[key].dtype for state in optimizer.state.values()} == {expected}


@each(DENSE)
@pytest.mark.parametrize("name", ["float32", "bfloat16", "int8"])
def test_state_dtype_by_name(device, row, name):
    params = make_params(device, BF16, ROWS)
    pair = row(params, state_dtype=name), row(twins(params), state_dtype=getattr(torch, name))
    train(*pair)
    assert_same_bits(*map(snapshot, pair))


@pytest.mark.parametrize(("option", "limit"), [("int8", 6.25), ("master_int8", 8.25)])
def test_bytes_per_parameter(device, option, limit):
    (param,) = make_params(device, BF16, [(1000, 1000)])
    set_grads([param])
    optimizer = optim.AdamW([param], **PRECISIONS[option])
    with profiled(profile_memory=True) as profile:
        optimizer.step()
    state = sum(t.nbytes for t in optimizer.state[param].values() if torch.is_tensor(t))
    assert (state + param.nbytes + param.grad.nbytes) / param.numel() <= limit
    sizes = [
        e.self_device_memory_usage if device == "cuda" else e.self_cpu_memory_usage
        for e in profile.events()
    ]
    assert state <= sum(size for size in sizes if size > 0) < state + 500_000


@each_format(DENSE, lambda dtype, options: dtype == BF16)
def test_options_work_with_clipping_and_loss_scaling(device, row, dtype, options):
    params = make_params(device, BF16, ROWS)
    scaled, plain = (
        row(own, max_grad_norm=1.0, fused=True, **options) for own in (params, twins(params))
    )
    for overflow in (0.0, 1.0, 0.0):
        set_grads(params, params_of(plain))
        for param in params:
            param.grad *= 64
        scaled.grad_scale, scaled.found_inf = (
            torch.tensor(64.0, device=device),
            torch.tensor(overflow, device=device),
        )
        scaled.step()
        if not overflow:
            plain.step()
    assert_same_bits(snapshot(scaled), snapshot(plain))


@pytest.mark.parametrize(
    ("name", "dtype", "options", "named"),
    [
        ("AdamW", torch.float16, {"master_weights": True}, "master_weights"),
        ("AdamW", torch.float16, {"state_dtype": torch.int8}, "int8"),
        ("Adan", torch.float64, {"state_dtype": BF16}, "bfloat16"),
        ("Adan", torch.complex64, {"state_dtype": torch.int8}, "int8"),
        ("AdamW", BF16, {"state_dtype": torch.float16}, "state_dtype"),
        ("AdamW", BF16, {"rounding": "up"}, "rounding"),
        ("Adam", BF16, {"state_dtype": torch.int8, "skip_zero_grads": True}, "skip_zero_grads"),
        ("SelectiveAdam", BF16, {"ema_decay": 0.9}, "ema_decay"),
    ],
    ids=str,
)
def test_combinations_that_are_not_built_are_refused_by_name(device, name, dtype, options, named):
    params = make_params(device, dtype, [(4,)])
    with pytest.raises((ValueError, RuntimeError), match=named):
        train(getattr(optim, name)([{"params": params, **options}]))


@pytest.mark.parametrize("option", [name for name in PRECISIONS if "nearest" not in name])
def test_small_bfloat16_updates_add_up(device, option):
    param = torch.ones(4096, dtype=torch.bfloat16, device=device)
    param.grad = torch.ones_like(param)
    optimizer = optim.AdamW([param], lr=1e-4, weight_decay=0, **PRECISIONS[option])
    for _ in range(1000):
        optimizer.step()
    (second_moment,) = references.moments(optimizer, "exp_avg_sq")
    assert param.float().mean().item() == pytest.approx(0.9, abs=3e-3)
    assert second_moment.mean().item() == pytest.approx(0.632, abs=5e-3)
