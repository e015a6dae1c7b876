"""The classes, as training scripts use them."""

import contextlib
import inspect
import signal

import numpy
import pytest
import torch
from omegaconf import OmegaConf
from support import (
    ROWS,
    assert_close,
    assert_same_bits,
    make_params,
    optim,
    params_of,
    profiled,
    randn,
    run_python,
    set_grads,
    snapshot,
    train,
    twins,
)
from table import ALL, CLASSES, each
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


@each(ALL)
def test_groups_step_as_optimizers_of_their_own_would(device, row):
    ours = make_params(device, shapes=ROWS)
    apart = twins(ours)
    options = [{"lr": 0.03}, {"lr": 0.01, "weight_decay": 0.3}, {}]
    optimizer = row([{"params": []}, *({"params": [p], **own} for p, own in zip(ours, options))])
    others = [row([p], **own) for p, own in zip(apart, options)]
    for _ in range(3):
        set_grads(ours, apart)
        for own in (optimizer, *others):
            own.step()
    assert_same_bits(ours, apart)


def test_more_different_groups_than_a_launch_holds(device):
    ours = make_params(device, shapes=[(5,)] * 1100)
    theirs = twins(ours, device="cpu")
    pair = [
        cls(
            [
                {"params": [p], "lr": 1e-4 * i, "weight_decay": 0.01 * (i % 700)}
                for i, p in enumerate(params)
            ]
        )
        for cls, params in ((optim.AdamW, ours), (torch.optim.AdamW, theirs))
    ]
    train(*pair, steps=2)
    assert_close(ours, theirs)


@pytest.mark.parametrize("betas", [tuple, list, lambda values: tuple(map(torch.tensor, values))])
@pytest.mark.parametrize("modes", [contextlib.nullcontext, torch._C.DisableTorchFunction])
def test_many_groups_of_few_kinds(device, betas, modes):
    ours = make_params(device, shapes=[(5,)] * 50)
    theirs = twins(ours, device="cpu")
    optimizer, reference = (
        cls([{"params": [p], "weight_decay": 3.0 * (i % 3)} for i, p in enumerate(params)])
        for cls, params in ((optim.AdamW, ours), (torch.optim.AdamW, theirs))
    )
    for index in (20, 21, 49):
        optimizer.param_groups[index]["betas"] = betas([0.5, 0.75])
        reference.param_groups[index]["betas"] = (0.5, 0.75)
    with modes():
        train(optimizer, reference, steps=3)
    assert_close(ours, theirs, 1e-6)


def test_parameters_without_a_gradient_are_left_out(device):
    ours = make_params(device, shapes=[(5,)] * 4)
    theirs = twins(ours)
    pair = [
        cls([{"params": params[:2], "lr": 0.1}, {"params": params[2:]}])
        for cls, params in ((optim.AdamW, ours), (torch.optim.AdamW, theirs))
    ]
    for missing in ([0, 1, 2, 3], [0, 3], [1, 3], [0, 1, 3]):
        set_grads(ours, theirs)
        for index in missing:
            ours[index].grad = theirs[index].grad = None
        for optimizer in pair:
            optimizer.step()
    assert_close(ours, theirs)
    assert [pair[0].state[p]["step"] for p in ours[:3]] == [1, 1, 3]
    assert ours[3] not in pair[0].state


@each(CLASSES)
def test_closure_hooks_names_and_profile(device, row):
    model = torch.nn.Linear(3, 2, device=device)
    optimizer = row(model.named_parameters())
    events = []
    optimizer.register_step_pre_hook(lambda *_: events.append("pre"))
    optimizer.register_step_post_hook(lambda *_: events.append("post"))

    def closure():
        events.append("closure")
        model(torch.ones(3, device=device)).sum().backward()
        return 7

    with torch.no_grad(), profiled() as profile:
        assert optimizer.step(closure) == 7
    assert events == ["pre", "closure", "post"]
    assert optimizer.param_groups[0]["param_names"] == ["weight", "bias"]
    step = optimizer.state[model.bias]["step"]
    assert (step.shape, step.dtype, step.device.type, step.item()) == ((), torch.float32, device, 1)
    assert [e.name for e in profile.events()].count(f"Optimizer.step#{row.cls.__name__}.step") == 1


@pytest.mark.parametrize(
    "register",
    [
        torch.optim.Optimizer.register_step_pre_hook,
        torch.optim.Optimizer.register_step_post_hook,
        lambda _, hook: register_optimizer_step_pre_hook(hook),
        lambda _, hook: register_optimizer_step_post_hook(hook),
    ],
    ids=["pre", "post", "global pre", "global post"],
)
@each(CLASSES)
def test_each_kind_of_hook_runs_by_itself_until_it_is_removed(row, register):
    optimizer, calls = row(make_params("cpu", shapes=[(2,)])), []
    train(optimizer, steps=1)
    with register(optimizer, lambda own, *_: calls.append(own)):
        train(optimizer, steps=2)
    train(optimizer, steps=1)
    assert calls == [optimizer] * 2


@pytest.mark.slow
def test_a_subclass_that_calls_super_runs_hooks_once_as_in_torch():
    """In a new process, because torch wraps a class's step when it makes the first instance."""
    script = """
import torch
from support import make_params, optim, train

for base in [torch.optim.AdamW, *(getattr(optim, name) for name in optim.__all__)]:
    if isinstance(base, type):
        class Subclass(base):
            def step(self):
                return super().step()

        optimizer = Subclass(
            make_params("cpu", shapes=[(2, 2)]), lr=0.1, **getattr(base, "_trainer_defaults", {})
        )
        optimizer.register_step_post_hook(lambda *_: print(base.__name__))
        train(optimizer, steps=1)
"""
    assert run_python("-c", script).stdout.split() == ["AdamW", *map(repr, CLASSES)]


@each(CLASSES)
def test_a_wrapper_may_set_attributes(row):
    optimizer = row(make_params("cpu", shapes=ROWS))
    plain = row(twins(params_of(optimizer)))
    optimizer.grad_norm, optimizer._step = 3.0, 7
    train(optimizer, plain)
    assert_same_bits(snapshot(optimizer), snapshot(plain))
    assert (optimizer.grad_norm, optimizer._step) == (3.0, 7)


@each(CLASSES)
@pytest.mark.parametrize("source", ["numpy", "0-d arrays", "OmegaConf"])
def test_options_from_numpy_and_from_a_config(device, row, source):
    plain = row(make_params(device, torch.bfloat16, ROWS), lr=0.25, seed=3, rounding="stochastic")
    numbers = {k: v for k, v in plain.defaults.items() if type(v) in (int, float, tuple)}
    del numbers["format_version"]
    given = {
        "numpy": lambda: {key: numpy.array(value)[()] for key, value in numbers.items()},
        "0-d arrays": lambda: {key: numpy.array(value) for key, value in numbers.items()},
        "OmegaConf": lambda: OmegaConf.create(numbers),
    }[source]()
    optimizer = row(twins(params_of(plain)), rounding="stochastic", **given)
    train(optimizer, plain)
    assert_same_bits(snapshot(optimizer), snapshot(plain))


@each(CLASSES)
@torch.enable_grad()  # an interrupt can fall inside the exit of no_grad
def test_ctrl_c_takes_a_step_whole_or_not_at_all(row):
    class Interrupt(BaseException):
        pass

    def interrupt(*_):
        raise Interrupt

    outcomes, previous = set(), signal.signal(signal.SIGALRM, interrupt)
    try:
        # The alarm comes ever later, until it has fallen before, inside and after a first step.
        for delay in numpy.geomspace(1e-6, 1, 300):
            params = [torch.zeros(50_000) for _ in range(8)]
            for param in params:
                param.grad = torch.ones_like(param)
            optimizer = row(params)
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                optimizer.step()
                signal.setitimer(signal.ITIMER_REAL, 0)
                break
            except Interrupt:
                facts = {bool(p.ne(0).all()) for p in params} | {bool(p.any()) for p in params}
                facts |= {bool(optimizer.state.get(p)) for p in params}
                assert len(facts) == 1
                assert not facts.issuperset({True}) or all(p._version for p in params)
                outcomes |= facts
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert False in outcomes


SCHEDULERS = {
    "LambdaLR": lambda o: {"lr_lambda": lambda epoch: 0.8**epoch},
    "MultiplicativeLR": lambda o: {"lr_lambda": lambda epoch: 0.8},
    "StepLR": lambda o: {"step_size": 2},
    "MultiStepLR": lambda o: {"milestones": [1, 4]},
    "ConstantLR": lambda o: {},
    "LinearLR": lambda o: {},
    "ExponentialLR": lambda o: {"gamma": 0.7},
    "PolynomialLR": lambda o: {},
    "CosineAnnealingLR": lambda o: {"T_max": 6},
    "CosineAnnealingWarmRestarts": lambda o: {"T_0": 3},
    "CyclicLR": lambda o: {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2},
    "OneCycleLR": lambda o: {"max_lr": 0.1, "total_steps": 10},
    "ReduceLROnPlateau": lambda o: {"patience": 1},
    "SequentialLR": lambda o: {
        "schedulers": [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)],
        "milestones": [3],
    },
    "ChainedScheduler": lambda o: {
        "schedulers": [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)]
    },
}


def test_every_scheduler_is_covered():
    assert set(SCHEDULERS) == set(lr_scheduler.__all__) - {"LRScheduler"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@each(CLASSES)
@pytest.mark.parametrize("tensor_lr", [False, True])
def test_a_scheduler_gives_the_run_of_its_values_set_by_hand(device, scheduler, row, tensor_lr):
    lr = torch.tensor(0.05, device=device, dtype=torch.float64) if tensor_lr else 0.05
    optimizer = row(make_params(device, shapes=[(50,)]), lr=lr)
    by_hand = row(twins(params_of(optimizer)))
    options = SCHEDULERS[scheduler](optimizer)
    if scheduler in ("CyclicLR", "OneCycleLR") and not {"betas", "momentum"} & {
        *optimizer.defaults
    }:
        options = {**options, "cycle_momentum": False}
    schedule = getattr(lr_scheduler, scheduler)(optimizer=optimizer, **options)
    rates = set()
    for _ in range(8):
        group = optimizer.param_groups[0]
        values = {key: group[key] for key in ("betas", "momentum") if key in group}
        by_hand.param_groups[0].update(values, lr=float(group["lr"]))
        rates.add(float(group["lr"]))
        train(optimizer, by_hand, steps=1)
        schedule.step(*([1.0] if scheduler == "ReduceLROnPlateau" else []))
    assert len(rates) > 1
    assert_close(params_of(optimizer), params_of(by_hand), 1e-7)


@each(CLASSES)
def test_a_rate_that_a_scheduler_rounds_below_zero_is_stepped(row):
    optimizer = row(make_params("cpu", shapes=ROWS))
    before = twins(params_of(optimizer))
    optimizer.param_groups[0]["lr"] = -4e-21
    train(optimizer)
    assert_same_bits(params_of(optimizer), before)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize(
    ("row", "options"),
    [(row, {}) for row in CLASSES]
    + [(row, {"max_grad_norm": 1.0}) for row in CLASSES if not row.by_rows],
    ids=str,
)
def test_grad_scaler(device, row, options, fused, unscale_first):
    ours = make_params(device, shapes=ROWS)
    plain = twins(ours)
    optimizer, unscaled = (
        row(ours, fused=fused, **options),
        row(plain, **options),
    )
    assert optimizer._step_supports_amp_scaling == fused
    assert "grad_scaler" not in inspect.signature(optimizer.step).parameters
    scaler = torch.amp.GradScaler(device, init_scale=1024.0)
    for step in range(5):
        set_grads(plain)
        optimizer.zero_grad()
        scaler.scale(sum((p * twin.grad).sum() for p, twin in zip(ours, plain))).backward()
        if step == 2:
            ours[1].grad[0, 0] = torch.inf
        else:
            unscaled.step()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    assert_same_bits(snapshot(optimizer), snapshot(unscaled))
    assert_same_bits([p.grad for p in ours], [p.grad for p in plain])
    assert_same_bits(optimizer.grad_norm, unscaled.grad_norm)


@each(CLASSES)
def test_parameters_swapped_after_construction_or_between_steps(device, row):
    optimizer = row(make_params(device, shapes=[(4, 3)]))
    for rows in (9, 2):
        old, new = params_of(optimizer)[0], torch.nn.Parameter(randn((rows, 3), device))
        optimizer.param_groups[0]["params"] = [new]
        optimizer.state.pop(old, None)
        fresh, kept = row(twins([new])), old.detach().clone()
        train(optimizer, fresh)
        assert_same_bits(snapshot(optimizer), snapshot(fresh))
        assert_same_bits(old, kept)
