"""Stochastic rounding, master weights and small states."""

import hashlib

import pytest
import references
import torch
from support import (
    PRECISIONS,
    SHAPES,
    assert_close,
    assert_same_bits,
    make_params,
    optim,
    params_of,
    randn,
    set_grads,
    snapshot,
    train,
    twins,
)

BF16 = torch.bfloat16
N = 2**18
RULES = [("AdamW", {}), ("AdamW", {"amsgrad": True}), ("Adam", {"weight_decay": 0.1}), ("Adan", {})]


def rounding_choices(device, fraction, steps=1, tensors=1, name="AdamW", **options):
    """Whether each of the weights went up, when its exact value was 1 + fraction * spacing."""
    params = [torch.nn.Parameter(torch.ones(N, dtype=BF16, device=device)) for _ in range(tensors)]
    optimizer = getattr(optim, name)(
        params,
        lr=fraction / 128,
        betas=(0.0, 0.0),
        eps=0,
        weight_decay=0,
        rounding="stochastic",
        **options,
    )
    choices = []
    for _ in range(steps):
        for param in params:
            param.data.fill_(1)
            param.grad = -torch.ones_like(param)
        optimizer.step()
        choices += [(param.detach().double().cpu() - 1) * 128 for param in params]
    return choices


def assert_uncorrelated(a, b):
    assert torch.corrcoef(torch.stack([a, b]))[0, 1].abs() < 4.5 / len(a) ** 0.5


@pytest.mark.parametrize("name", ["AdamW", "SelectiveAdam"])
@pytest.mark.parametrize("fraction", [2**-10, 0.125, 0.5, 0.75, 1 - 2**-10])
def test_stochastic_rounding_is_unbiased(device, name, fraction):
    ups = torch.cat(rounding_choices(device, fraction, steps=8, name=name))
    assert set(ups.unique().tolist()) == {0, 1}
    assert abs(ups.mean() - fraction) < 4.5 * (fraction * (1 - fraction) / len(ups)) ** 0.5


def test_noise_is_independent_between_elements_tensors_steps_and_seeds(device):
    runs = rounding_choices(device, 0.5, steps=3, tensors=2) + rounding_choices(
        device, 0.5, seed=2**64 - 1
    )
    for i, first in enumerate(runs):
        for lag in (1, 2, 3, 8, 32, 128, 4096, 65536):
            assert_uncorrelated(first[lag:], first[:-lag])
        for second in runs[:i]:
            assert_uncorrelated(first, second)


def test_noise_is_unbiased_and_independent_between_a_weight_and_its_states(device):
    def stored(dtype, **options):
        param = torch.nn.Parameter(torch.ones(N, dtype=dtype, device=device))
        optimizer = optim.Adan([param], lr=0.01, **options)
        for value in (0.3, 0.7):
            for tensor in optimizer.state.get(param, {}).values():
                tensor.fill_(1)
            param.data.fill_(1)
            param.grad_dtype = torch.float32
            param.grad = torch.full((N,), value, device=device)
            optimizer.step()
        return [references.wide(t) for t in (param, *optimizer.state[param].values()) if t.dim()]

    errors = [a - b for a, b in zip(stored(BF16, rounding="stochastic"), stored(torch.float32))]
    assert len(errors) == 5
    for i, first in enumerate(errors):
        assert first.mean().abs() < 4.5 * first.std() / N**0.5
        for second in errors[:i]:
            assert_uncorrelated(first, second)


@pytest.mark.parametrize("option", ["stochastic", "master"])
def test_representable_values_infinities_and_nan_are_left_alone(device, option):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(BF16).repeat(4).to(device)
    param = torch.nn.Parameter(values.clone())
    param.grad = torch.ones_like(param)
    optim.AdamW([param], lr=0, **PRECISIONS[option]).step()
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
@pytest.mark.parametrize("option", PRECISIONS)
@pytest.mark.parametrize(("name", "extra"), RULES, ids=str)
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_cpu_and_cuda_give_the_same_bits(name, extra, option, dtype):
    params = make_params("cpu", dtype)
    pair = [
        getattr(optim, name)(own, **extra, **PRECISIONS[option])
        for own in (params, twins(params, device="cuda"))
    ]
    train(*pair)
    assert_same_bits(*map(snapshot, pair))


def test_noise_ignores_torchs_generator_and_other_parameters_gradients(device):
    replicas = [make_params(device, BF16, [(999,)] * 2)]
    replicas.append(twins(replicas[0]))
    set_grads(*replicas)
    replicas[1][0].grad = None
    for seed, params in enumerate(replicas):
        generator_state = torch.manual_seed(seed).get_state()
        optim.AdamW(params, rounding="stochastic").step()
        assert torch.equal(torch.get_rng_state(), generator_state)
    assert_same_bits(replicas[0][1], replicas[1][1])


def test_the_noise_stays_the_same_from_release_to_release(device):
    (ups,) = rounding_choices(device, 0.5)
    assert hashlib.sha256(ups.bool().numpy().tobytes()).hexdigest()[:16] == "bb6a96061972532d"


@pytest.mark.parametrize("start", [2.0**24 - 2, 2.0**127])
def test_noise_keeps_changing_when_the_counter_runs_out_of_integers(device, start):
    param = torch.nn.Parameter(torch.ones(10000, dtype=BF16, device=device))
    param.grad = torch.ones_like(param)
    optimizer = optim.AdamW(
        [param], lr=1e-4, betas=(0.0, 0.0), weight_decay=0, rounding="stochastic"
    )
    optimizer.step()
    counter, seen = optimizer.state[param]["step"].fill_(start), set()
    for _ in range(500):
        optimizer.step()
        seen.add(counter.item())
    assert len(seen) == 500
    assert 2**24 < counter < 2**25
    assert param.float().mean().item() == pytest.approx(0.95, abs=1e-3)
    assert param.float().std() < 0.02


@pytest.mark.parametrize(("name", "extra"), RULES, ids=str)
def test_master_weights_are_a_float32_run(device, name, extra):
    ours = make_params(device, BF16)
    exact = twins(ours, dtype=torch.float32)
    optimizer = getattr(optim, name)(ours, master_weights=True, max_grad_norm=1e9, **extra)
    reference = getattr(optim, name)(exact, **extra)
    train(optimizer, reference, steps=30)
    for param, twin in zip(ours, exact):
        assert_same_bits(optimizer.master_weight(param), twin.detach())
        assert_same_bits(
            {k: v for k, v in optimizer.state[param].items() if k != "residual"},
            reference.state[twin],
        )


def test_master_split_over_every_exponent(device):
    highs = torch.arange(2**16, dtype=torch.int64) << 16
    lows = torch.tensor([0, 1, 0x1234, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    exact = (highs[:, None] + lows).flatten().to(torch.int32).view(torch.float32).to(device)
    param = torch.nn.Parameter(torch.zeros_like(exact, dtype=BF16))
    optimizer = optim.AdamW([param], lr=0, master_weights=True)
    optimizer.set_master_weight(param, exact)
    number = ~exact.isnan()
    split = [param[number].detach(), optimizer.state[param]["residual"][number]]

    param.grad = torch.ones_like(param)
    optimizer.step()
    assert_same_bits([param[number].detach(), optimizer.state[param]["residual"][number]], split)
    assert_same_bits(optimizer.master_weight(param)[number], exact[number])
    assert param[~number].isnan().all()
    assert optimizer.master_weight(param)[~number].isnan().all()
    errors = [
        (rounded.double() - exact.double()).abs().nan_to_num()
        for rounded in (param, exact.to(BF16))
    ]
    assert torch.equal(*errors)


def test_a_master_weight_that_is_pruned_to_zero_stays_near_zero(device):
    (param,) = make_params(device, BF16, [(999,)])
    optimizer = optim.AdamW([param], master_weights=True)
    train(optimizer)
    param.data.mul_(0)
    assert optimizer.master_weight(param).abs().max() < 1e-38
    train(optimizer, steps=1)
    assert param.abs().max() < 2e-3


@pytest.mark.parametrize("option", ["stochastic", "master"])
def test_options_about_bfloat16_weights_leave_float32_ones_alone(device, option):
    params = make_params(device, shapes=[(300,)]) + make_params(device, BF16, [(300,)])
    mixed, plain = optim.AdamW(params, **PRECISIONS[option]), optim.AdamW(twins(params))
    train(mixed, plain)
    assert_same_bits(*([part[0] for part in snapshot(o)] for o in (mixed, plain)))
    assert not torch.equal(params[1], params_of(plain)[1])


@pytest.mark.parametrize("option", PRECISIONS)
@pytest.mark.parametrize(("name", "extra"), RULES, ids=str)
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_every_option_tracks_float32(device, name, extra, option, dtype):
    ours = [torch.nn.Parameter(torch.zeros(shape, dtype=dtype, device=device)) for shape in SHAPES]
    exact = twins(ours, dtype=torch.float32)
    optimizer = getattr(optim, name)(ours, **extra, **PRECISIONS[option])
    train(optimizer, getattr(optim, name)(exact, **extra), steps=20)
    assert (
        relative_error(*(torch.cat([p.flatten() for p in params]) for params in (ours, exact)))
        < 0.06
    )
    expected = PRECISIONS[option].get("state_dtype", torch.float32 if "master" in option else dtype)
    assert {state["exp_avg_sq"].dtype for state in optimizer.state.values()} == {expected}


def relative_error(actual, exact):
    return ((actual.double() - exact).norm() / exact.double().norm()).item()


def int8_and_float32(device, gradient, size, steps=200, name="AdamW"):
    params = [torch.nn.Parameter(torch.zeros(size, device=device)) for _ in range(2)]
    optimizers = [
        getattr(optim, name)([p], eps=1e-15, weight_decay=0, state_dtype=dtype)
        for p, dtype in zip(params, (torch.int8, None))
    ]
    for step in range(steps):
        params[0].grad = params[1].grad = gradient(step).to(device)
        for optimizer in optimizers:
            optimizer.step()
    return params, [optimizer.state[p] for optimizer, p in zip(optimizers, params)]


@pytest.mark.parametrize("scale", [1e-10, 1e-6, 1e-2, 1, 1e4])
@pytest.mark.parametrize("size", [100, 129, 4099])
@pytest.mark.parametrize("name", ["AdamW", "Adan"])
def test_int8_at_every_scale_and_size(device, name, scale, size):
    params, (packed, exact) = int8_and_float32(
        device, lambda _: scale * (torch.randn(size) + 0.3), size, name=name
    )
    assert relative_error(*params) < 0.04
    for key in set(exact) - {"step"}:
        assert relative_error(references.decode_int8(packed, key), exact[key].cpu()) < 0.12


@pytest.mark.parametrize("outlier", [1e2, 1e5, 1e8])
@pytest.mark.parametrize("lasting", [False, True])
def test_int8_beside_an_outlier(device, outlier, lasting):
    def gradient(step):
        grad = 1e-4 * (torch.randn(1024) + 0.3)
        grad[::128] *= outlier if lasting or step == 10 else 1
        return grad

    params, _ = int8_and_float32(device, gradient, 1024)
    assert relative_error(*params) < 0.15


def test_int8_zero_blocks_and_zero_elements_stay_zero(device):
    active = (torch.arange(512) >= 200) & (torch.arange(512) % 3 == 0)
    params, (packed, _) = int8_and_float32(device, lambda _: torch.randn(512) * active, 512)
    for values in (
        params[0].cpu(),
        references.decode_int8(packed, "exp_avg"),
        references.decode_int8(packed, "exp_avg_sq"),
    ):
        assert torch.equal(values != 0, active)


@pytest.mark.parametrize("eps", [1e-8, 1e-30])
def test_int8_never_blows_up_an_update(device, eps):
    scales = 10 ** torch.empty(4096).uniform_(-18, 12)
    param = torch.nn.Parameter(torch.zeros(4096, device=device))
    optimizer = optim.AdamW([param], lr=1, eps=eps, weight_decay=0, state_dtype=torch.int8)
    for step in range(100):
        param.data.zero_()
        param.grad = (scales * torch.randn(4096) * (step % 20 < 3)).to(device)
        optimizer.step()
        assert param.abs().max() < 4


@pytest.mark.parametrize(("option", "limit"), [("stochastic_int8", 6.25), ("master_int8", 8.25)])
def test_bytes_per_parameter(device, option, limit):
    (param,) = make_params(device, BF16, [(1000, 1000)])
    set_grads([param])
    optimizer = optim.AdamW([param], **PRECISIONS[option])
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        optimizer.step()
    state = sum(t.nbytes for t in optimizer.state[param].values() if torch.is_tensor(t))
    assert (state + param.nbytes + param.grad.nbytes) / param.numel() <= limit
    sizes = [
        e.self_device_memory_usage if device == "cuda" else e.self_cpu_memory_usage
        for e in profile.events()
    ]
    assert state <= sum(size for size in sizes if size > 0) < state + 500_000


@pytest.mark.parametrize("option", PRECISIONS)
def test_options_work_with_clipping_and_loss_scaling(device, option):
    params = make_params(device, BF16)
    scaled, plain = (
        optim.AdamW(own, max_grad_norm=1.0, fused=True, **PRECISIONS[option])
        for own in (params, twins(params))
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


@pytest.mark.parametrize("option", ["stochastic", "float32_states", "stochastic_float32"])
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


@pytest.mark.parametrize(
    ("name", "dtype", "options", "named"),
    [
        ("AdamW", torch.float16, {"master_weights": True}, "master_weights"),
        ("AdamW", torch.float16, {"rounding": "stochastic"}, "stochastic"),
        ("AdamW", torch.float16, {"state_dtype": torch.int8}, "int8"),
        ("Adan", torch.float64, {"state_dtype": BF16}, "bfloat16"),
        ("Adan", torch.complex64, {"state_dtype": torch.int8}, "int8"),
        ("AdamW", BF16, {"state_dtype": torch.float16}, "state_dtype"),
        ("AdamW", BF16, {"rounding": "up"}, "rounding"),
        ("Adam", BF16, {"state_dtype": torch.int8, "skip_zero_grads": True}, "skip_zero_grads"),
        ("SelectiveAdam", BF16, {"state_dtype": torch.int8}, "int8"),
        ("SelectiveAdam", BF16, {"master_weights": True}, "master_weights"),
    ],
    ids=str,
)
def test_combinations_that_are_not_built_are_refused_by_name(device, name, dtype, options, named):
    params = make_params(device, dtype, [(4,)])
    with pytest.raises((ValueError, RuntimeError), match=named):
        train(getattr(optim, name)([{"params": params, **options}]))
