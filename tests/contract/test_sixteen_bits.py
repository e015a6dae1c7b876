"""With no option, 16-bit weights learn as float32 ones do, in every class and function."""

import pytest
import torch
from support import BF16, assert_same_bits, make_params, optim, params_of, snapshot, train, twins
from table import ALL, each

HALVES = pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)


def ones(device, dtype, grad=1.0):
    param = torch.ones(64, 64, dtype=dtype, device=device)
    param.grad = torch.full_like(param, grad)
    return param


def fall_of(param):
    return 1 - param.double().mean().item()


@each(ALL)
@HALVES
def test_updates_far_below_the_spacing_add_up(device, row, dtype):
    params = [ones(device, own) for own in (dtype, torch.float32, dtype)]
    optimizers = [row([p], lr=1e-4) for p in params[:2]]
    optimizers.append(row(params[2:], lr=1e-7, rounding="nearest"))
    for optimizer in optimizers * 60:
        optimizer.step()
    # Six standard errors of the mean, since no step's rounding has a variance over its size.
    noise = 6 * (fall_of(params[1]) * torch.finfo(dtype).eps / 2 / params[0].numel()) ** 0.5
    assert fall_of(params[0]) == pytest.approx(fall_of(params[1]), abs=noise, rel=0.02)
    assert fall_of(params[1]) > 2 * noise and fall_of(params[2]) == 0


def test_a_second_moment_follows_gradients_that_shrink(device):
    param = ones(device, BF16)
    optimizer = optim.AdamW([param])
    for size, steps in ((1.0, 3000), (0.01, 8000)):
        param.grad.fill_(size)
        for _ in range(steps):
            optimizer.step()
    expected = (1 - 0.999**3000) * 0.999**8000 + param.grad[0, 0].item() ** 2
    found = optimizer.state[param]["exp_avg_sq"].double().mean().item()
    assert found == pytest.approx(expected, rel=0.02)


@HALVES
def test_weight_decay_alone_shrinks_the_weights(device, dtype):
    param = ones(device, dtype, grad=0)
    optimizer = optim.AdamW([param], lr=1e-3, weight_decay=0.1)
    for _ in range(3000):
        optimizer.step()
    assert 1 - fall_of(param) == pytest.approx(0.9999**3000, abs=3e-3)


@pytest.mark.parametrize("grad", [5e-3, 1e-5])
def test_float16_updates_are_float32s_whatever_the_gradients_size(device, grad):
    params = [ones(device, dtype, grad) for dtype in (torch.float16, torch.float32)]
    for optimizer in [optim.AdamW([p], lr=1e-4, weight_decay=0) for p in params] * 3000:
        optimizer.step()
    assert fall_of(params[0]) == pytest.approx(fall_of(params[1]), rel=0.005)


def test_float16_rounding_has_no_bias_among_subnormals(device):
    param = torch.zeros(100_000, dtype=torch.float16, device=device)
    param.grad = torch.full_like(param, -1)
    optim.SGD([param], lr=2.3 * 2**-24).step()
    assert set(param.tolist()) == {2 * 2**-24, 3 * 2**-24}
    assert param.double().mean().item() * 2**24 == pytest.approx(2.3, abs=0.01)


def adamw(p, states, count, **options):
    optim.fused_adamw(
        [p], [p.grad], states[:1], states[1:2], [], [count], False, 0.9, 0.99, 1e-4, 0, 1e-8, False,
        **options,
    )  # fmt: skip


def adan(p, states, count, **options):
    numbers = dict(beta1=0.9, beta2=0.9, beta3=0.99, lr=1e-4, weight_decay=0, eps=1e-8)
    optim.adan([p], [p.grad], *([s] for s in states), [count], **numbers, **options)


def selective_adam(p, states, count, step=1, **options):
    optim.selective_adam(
        p.data, p.grad, *states[:2], None, step, 1e-4, 0.9, 0.99, 1e-8, bias_correction=False,
        **options,
    )  # fmt: skip


def single_tensor_adam(p, states, count, **options):
    optim.compat.single_tensor_adam(
        [p], [p.grad], states[:1], states[1:2], [], [count], None, None, amsgrad=False,
        has_complex=False, beta1=0.9, beta2=0.99, lr=1e-4, weight_decay=0, eps=1e-8, maximize=False,
        capturable=False, differentiable=False, **options,
    )  # fmt: skip


def step_adamw(p, states, count, **options):
    group = {"params": [p], "lr": 1e-4, "adamw_betas": (0.9, 0.99), "adamw_eps": 1e-8}
    state = {p: {"moment1": states[0], "moment2": states[1], "step": count}}
    optim.compat.step_adamw(state, {**group, "weight_decay": 0}, **options)


ADAN = (0.9, 0.9, 0.99, 1.0, 1.0, 1.0, 1e-4, 0.0, 1e-8, False, 1.0)
FUNCTIONS = {
    **{f.__name__: f for f in (adamw, adan, selective_adam, single_tensor_adam, step_adamw)},
    "selective_adam with a tensor": lambda p, s, count, **o: selective_adam(p, s, 0, count, **o),
    "adan_multi_tensor": lambda p, s, _, **o: optim.compat.adan_multi_tensor(
        0, None, [[t] for t in (p.data, p.grad, *s)], *ADAN, **o
    ),
    "adan_single_tensor": lambda p, s, _, **o: optim.compat.adan_single_tensor(
        p.data, p.new_empty(0), p.grad, *s, *ADAN, **o
    ),
    **{
        name: lambda p, s, count, name=name, **o: getattr(optim.compat, name)(
            p, p.grad, *s[:2], count, 0.9, 0.99, 1e-4, 1e-8, **o
        )
        for name in ("adam", "fused_adam")
    },
}


def run(name, param, steps, **options):
    states = [torch.zeros_like(param) for _ in range(4)]
    count = torch.zeros((), device=param.device)
    for _ in range(steps):
        FUNCTIONS[name](param, states, count, **options)
    return param


@HALVES
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_draw_fresh_noise_even_if_the_step_never_changes(device, dtype, name):
    narrow, wide = (run(name, ones(device, own), 400) for own in (dtype, torch.float32))
    assert fall_of(narrow) == pytest.approx(fall_of(wide), rel=0.03)
    # Under the same noise at every step, most weights would stay and a few would run away.
    assert (narrow - wide).abs().max() < 6 * (fall_of(wide) * torch.finfo(dtype).eps / 2) ** 0.5


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_repeat_their_bits_and_take_rounding_and_a_seed(device, name):
    first, again, other = (run(name, ones(device, BF16), 5, seed=seed) for seed in (0, 0, 1))
    assert_same_bits(first, again)
    assert not torch.equal(first, other)
    assert fall_of(run(name, ones(device, BF16), 5, rounding="nearest")) == 0
    for bad in ({"rounding": "up"}, {"seed": 0.5}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            run(name, first, 1, **bad)


def test_a_caller_that_counts_its_steps_resumes_bit_for_bit(device):
    param, resumed = ones(device, BF16), ones(device, BF16)
    states = [torch.zeros_like(param) for _ in range(2)]
    for step in (1, 2):
        selective_adam(param, states, None, step)
    resumed.copy_(param)
    for own, moments in ((resumed, [state.clone() for state in states]), (param, states)):
        selective_adam(own, moments, None, 3)
    assert_same_bits(resumed, param)


@pytest.mark.cuda
def test_a_replayed_function_draws_fresh_noise():
    param, twin = ones("cuda", BF16), run("selective_adam", ones("cuda", BF16), 21)
    states = [torch.zeros_like(param) for _ in range(2)]
    selective_adam(param, states, None)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        selective_adam(param, states, None)
    for _ in range(20):
        graph.replay()
    assert_same_bits(param, twin)


@pytest.mark.parametrize("stepper", ["AdamW", "step_adamw", "a function with float16 states"])
def test_one_large_gradient_does_not_stop_a_float16_weight(device, stepper):
    param, state = ones(device, torch.float16, grad=1e4), {}
    states, count = [torch.zeros_like(param) for _ in range(2)], torch.zeros((), device=device)
    group = {"params": [param], "lr": 1e-4, "adamw_betas": (0.9, 0.99), "adamw_eps": 1e-8}
    step = {
        "AdamW": optim.AdamW([param], 1e-4, (0.9, 0.99), weight_decay=0).step,
        "step_adamw": lambda: optim.compat.step_adamw(state, {**group, "weight_decay": 0}),
    }.get(stepper, lambda: adamw(param, states, count))
    step()
    param.grad.fill_(1)
    for _ in range(2000):
        step()
    assert fall_of(param) > 0.05


@each(ALL)
def test_float16_states_are_widened_when_nearest_rounding_is_given_up(device, row):
    optimizer = row(make_params(device, torch.float16, [(5, 3)]), rounding="nearest")
    train(optimizer, steps=1)
    optimizer.param_groups[0]["rounding"] = "stochastic"
    train(optimizer, steps=1)
    (entry,) = optimizer.state.values()
    assert all(entry[key].dtype == torch.float32 for key in row.moments)


@each(ALL)
@HALVES
def test_replicas_keep_the_same_bits(device, row, dtype):
    one = row(make_params(device, dtype, [(33, 5), (700, 3)]))
    other = row(twins(params_of(one)))
    train(one, other)
    assert_same_bits(snapshot(one), snapshot(other))
