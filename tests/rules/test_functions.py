"""fused_adamw and adan against torch and timm, and the rules that hold for every entry point."""

import itertools

import pytest
import references
import torch
from support import (
    FLOATS,
    SHAPES,
    assert_close,
    assert_same_bits,
    make_params,
    optim,
    randn,
    set_grads,
    twins,
)

from benchmarks.peers import timm_adan

ADAMW = {"lr": 1e-2, "betas": (0.9, 0.99), "eps": 1e-3, "weight_decay": 0.1}
ADAN = {"lr": 1e-2, "betas": (0.98, 0.92, 0.99), "eps": 1e-3, "weight_decay": 0.1}
EXACT = [torch.float32, torch.float64, torch.complex64, torch.complex128]


class Run:
    """The lists that a function takes."""

    def __init__(self, rule, params, state_dtypes=None, step_device=None):
        self.rule, self.params = rule, params
        dtypes = state_dtypes or [None] * {"adamw": 2, "amsgrad": 3, "adan": 4}[rule]
        self.states = [[torch.zeros_like(p, dtype=dtype) for p in params] for dtype in dtypes]
        self.steps = [torch.zeros((), device=step_device or p.device) for p in params]

    def step(self, grads=None, **options):
        grads = grads or [p.grad for p in self.params]
        settings = {**(ADAN if self.rule == "adan" else ADAMW), "maximize": False, **options}
        settings.update({f"beta{i + 1}": beta for i, beta in enumerate(settings.pop("betas"))})
        if self.rule == "adan":
            return optim.adan(self.params, grads, *self.states, self.steps, **settings)
        states = [*self.states, []][:3]
        return optim.fused_adamw(
            self.params, grads, *states, self.steps, self.rule == "amsgrad", **settings
        )

    def everything(self):
        return [t.detach().clone() for t in itertools.chain(self.params, *self.states, self.steps)]


@pytest.fixture(params=["adamw", "amsgrad", "adan"])
def rule(request):
    return request.param


def tolerance(dtype):
    return 1e-11 if torch.finfo(dtype).bits == 64 else 2e-5


@pytest.mark.parametrize("dtype", EXACT, ids=str)
@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("maximize", [False, True])
def test_adamw_follows_torch(device, dtype, amsgrad, maximize):
    run = Run("amsgrad" if amsgrad else "adamw", make_params(device, dtype))
    theirs = twins(run.params, device="cpu")
    reference = torch.optim.AdamW(
        theirs, **ADAMW, amsgrad=amsgrad, maximize=maximize, foreach=False
    )
    for step in range(50):
        set_grads(run.params, theirs, scale=0.9**step)
        run.step(maximize=maximize)
        reference.step()
    assert_close(run.params, theirs, tolerance(dtype))
    for key, states in zip(["exp_avg", "exp_avg_sq", "max_exp_avg_sq"], run.states):
        assert_close(states, [reference.state[p][key] for p in theirs], tolerance(dtype))
    assert all(step == 50 for step in run.steps)


@pytest.mark.parametrize("dtype", EXACT, ids=str)
@pytest.mark.parametrize("no_prox", [False, True])
@pytest.mark.parametrize("maximize", [False, True])
def test_adan_follows_timm(device, dtype, no_prox, maximize):
    run = Run("adan", make_params(device, dtype))
    theirs = [references.wide(p) for p in run.params]
    reference = timm_adan()(theirs, **ADAN, no_prox=no_prox, foreach=False)
    for _ in range(50):
        set_grads(run.params)
        for ours, twin in zip(run.params, theirs):
            twin.grad = references.wide(ours.grad) * (-1 if maximize else 1)
        run.step(no_prox=no_prox, maximize=maximize)
        reference.step()
    assert_close([references.wide(p) for p in run.params], theirs, tolerance(dtype))
    for key, states in zip(["exp_avg", "exp_avg_sq", "exp_avg_diff", "neg_pre_grad"], run.states):
        expected = [reference.state[p][key] for p in theirs]
        assert_close([references.wide(s) for s in states], expected, tolerance(dtype))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex32], ids=str)
@pytest.mark.parametrize("wide_grads", [False, True])
@pytest.mark.parametrize("wide_states", ["none", "all", "second"])
def test_16_bit_steps_are_float32_steps_rounded_once(device, rule, dtype, wide_grads, wide_states):
    wide = torch.complex64 if dtype.is_complex else torch.float32
    count = {"adamw": 2, "amsgrad": 3, "adan": 4}[rule]
    dtypes = [
        wide if wide_states == "all" or (wide_states, k) == ("second", 1) else dtype
        for k in range(count)
    ]
    run = Run(rule, make_params(device, dtype), dtypes)
    for _ in range(10):
        grads = [randn(shape, device, wide if wide_grads else dtype) for shape in SHAPES]
        exact = Run(rule, twins(run.params, dtype=wide))
        exact.states = [[s.to(wide, copy=True) for s in states] for states in run.states]
        exact.steps = [step.clone() for step in run.steps]
        run.step(grads, rounding="nearest")
        exact.step([grad.to(wide) for grad in grads])
        # A second moment that is not zero is never stored as zero, if all states have one dtype.
        squared = (1, 2) if rule == "amsgrad" else (1,)
        for index in squared if wide_states == "none" else ():
            limits = torch.finfo(dtype)
            for state in exact.states[index]:
                parts = torch.view_as_real(state) if state.is_complex() else state
                parts.copy_(parts.clamp(min=limits.tiny * limits.eps) * (parts > 0))
        ours = run.everything()
        assert_same_bits(ours, [t.to(own.dtype) for t, own in zip(exact.everything(), ours)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_loads_and_every_tie_rounds_to_even(device, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).to(device)
    ordered = values[values.isfinite()].double().sort().values
    beyond = torch.finfo(dtype).max * (
        1 + torch.finfo(dtype).eps / 4 * torch.tensor([0.9, 1.1, 1e3])
    )
    ties = ((ordered[1:] + ordered[:-1]) / 2).float()
    cases = torch.cat(
        [
            ties,
            ties.nextafter(ties * 2),
            ties.nextafter(ties * 0),
            beyond.to(device),
            values.float(),
        ]
    )
    for grad in (values, cases):
        run = Run("adan", [torch.zeros_like(grad, dtype=dtype)])
        run.step([grad], rounding="nearest")
        torch.testing.assert_close(
            run.states[3][0], (-grad).to(dtype), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("on_cpu", [False, True])
def test_tensor_lr(device, rule, dtype, on_cpu):
    a = Run(rule, make_params(device))
    b = Run(rule, twins(a.params))
    set_grads(a.params, b.params)
    a.step(lr=2**-6)
    b.step(lr=torch.tensor([2**-6], dtype=dtype, device="cpu" if on_cpu else device))
    assert_same_bits(b.everything(), a.everything())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_grad_scale_unscales_and_writes_back(device, rule, dtype):
    a = Run(rule, make_params(device, dtype))
    b = Run(rule, twins(a.params))
    set_grads(a.params)
    kept = [p.grad.clone() for p in a.params]
    scaled = [grad * 128 for grad in kept]
    a.step()
    b.step(
        scaled,
        grad_scale=torch.tensor(128.0, device=device),
        found_inf=torch.zeros((), device=device),
    )
    assert_same_bits(b.everything(), a.everything())
    assert_same_bits(scaled, kept)
    assert_same_bits([p.grad for p in a.params], kept)


@pytest.mark.parametrize("step_device", [None, "cpu"])
@pytest.mark.parametrize("found_inf", [1.0, 2.0, float("nan")])
def test_found_inf_changes_nothing(device, rule, found_inf, step_device):
    run = Run(rule, make_params(device), step_device=step_device)
    set_grads(run.params)
    run.step(found_inf=0)
    before, grads = run.everything(), [p.grad.clone() for p in run.params]
    run.step(
        grad_scale=torch.tensor(4.0, device=device),
        found_inf=torch.tensor(found_inf, device=device),
    )
    run.step(found_inf=1)
    assert_same_bits(run.everything(), before)
    assert_same_bits([p.grad for p in run.params], grads)
    assert all(step == 1 for step in run.steps)


def test_one_call_mixes_devices_dtypes_and_step_counts(device, rule):
    params = [randn((300,), where, dtype) for dtype in FLOATS for where in (device, "cpu")]
    grads = [torch.randn_like(p) for p in params]
    together = Run(rule, params, step_device="cpu")
    apart = [Run(rule, [p.clone()]) for p in params]
    for count, (run, step) in enumerate(zip(apart, together.steps)):
        run.steps[0].fill_(count)
        step.fill_(count)
    lr = torch.tensor(0.01, device=device)
    # The noise of stochastic rounding depends on the position in the list.
    together.step(grads, lr=lr, rounding="nearest")
    for run, grad, param, step in zip(apart, grads, params, together.steps):
        run.step([grad], lr=lr, rounding="nearest")
        assert_same_bits([param, step], [run.params[0], run.steps[0]])


def test_empty_lists_do_nothing(rule):
    assert Run(rule, []).step() is None


def test_version_counters_are_bumped(device, rule):
    run = Run(rule, make_params(device))
    set_grads(run.params)
    versions = [p._version for p in run.params]
    run.step()
    assert all(p._version > version for p, version in zip(run.params, versions))


def test_conjugated_gradient(device):
    a = Run("adamw", make_params(device, torch.complex64))
    b = Run("adamw", twins(a.params))
    set_grads(a.params)
    a.step([p.grad.conj() for p in a.params])
    b.step([p.grad.conj().resolve_conj() for p in a.params])
    assert_same_bits(a.everything(), b.everything())


@pytest.mark.parametrize("special", [float("nan"), float("inf"), -float("inf"), 1e30])
@pytest.mark.parametrize("rule", ["adamw", "amsgrad", "adan"])
def test_nonfinite_gradients_spread_as_in_the_references(device, rule, special):
    run = Run(rule, make_params(device, shapes=[(300,)]))
    theirs = twins(run.params, device="cpu")
    if rule == "adan":
        reference = timm_adan()(theirs, **ADAN, foreach=False)
    else:
        reference = torch.optim.AdamW(theirs, **ADAMW, amsgrad=rule == "amsgrad", foreach=False)
    for step in range(4):
        set_grads(run.params, theirs)
        run.params[0].grad[step * 70] = theirs[0].grad[step * 70] = special
        run.step()
        reference.step()
        torch.testing.assert_close(run.params[0].cpu(), theirs[0], equal_nan=True)
        keys = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * (rule == "amsgrad")]
        for key, states in zip(keys, run.states):
            assert torch.equal(
                states[0].isfinite().cpu(), reference.state[theirs[0]][key].isfinite()
            )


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


def test_adan_with_two_betas():
    with pytest.raises(ValueError, match="expected 3 values"):
        optim.Adan(make_params("cpu"), betas=(0.9, 0.999))
