"""The classes, as training scripts use them."""

import contextlib
import inspect

import pytest
import torch
from support import (
    PRECISIONS,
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
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from benchmarks.peers import timm_adan

ALL = ["AdamW", "Adam", "Adan", "SelectiveAdam"]
ROWS = [(7,), (33, 5), (2000, 3)]


def reference_class(name):
    return timm_adan() if name == "Adan" else getattr(torch.optim, name)


@pytest.mark.parametrize("name", ["AdamW", "Adam", "Adan"])
def test_groups_have_their_own_options(device, name):
    def groups(params):
        betas = [0.5, 0.8, 0.7][: 3 if name == "Adan" else 2]
        variant = {"no_prox": True} if name == "Adan" else {"amsgrad": True, "maximize": True}
        return [
            {"params": params[:3], "lr": 0.03},
            {"params": [], "lr": 5.0},
            {"params": params[3:5], "betas": betas, "weight_decay": 0.3},
            {"params": params[5:7], "eps": 0.1, **variant},
        ]

    ours = make_params(device)
    theirs = twins(ours)
    pair = getattr(optim, name)(groups(ours)), reference_class(name)(groups(theirs), foreach=False)
    train(*pair, steps=10)
    for optimizer, params in zip(pair, (ours, theirs)):
        optimizer.add_param_group({"params": params[7:], "lr": 0.02})
        optimizer.param_groups[0]["weight_decay"] = 0.5
    train(*pair, steps=10)
    assert_close(ours, theirs)


def test_hundreds_of_different_groups(device):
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
    with (
        modes(),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        train(optimizer, reference, steps=3)
    assert_close(ours, theirs, 1e-6)
    assert "aten::eq" not in {event.name for event in profile.events()}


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


@pytest.mark.parametrize("name", ALL)
def test_closure_hooks_names_and_profile(device, name):
    model = torch.nn.Linear(3, 2, device=device)
    optimizer = getattr(optim, name)(model.named_parameters())
    events = []
    optimizer.register_step_pre_hook(lambda *_: events.append("pre"))
    optimizer.register_step_post_hook(lambda *_: events.append("post"))

    def closure():
        events.append("closure")
        model(torch.ones(3, device=device)).sum().backward()
        return 7

    with (
        torch.no_grad(),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        assert optimizer.step(closure) == 7
    assert events == ["pre", "closure", "post"]
    assert optimizer.param_groups[0]["param_names"] == ["weight", "bias"]
    step = optimizer.state[model.bias]["step"]
    assert (step.shape, step.dtype, step.device.type, step.item()) == ((), torch.float32, device, 1)
    names = {event.name.split("::")[-1] for event in profile.events()}
    op = {"Adan": "adan_step", "SelectiveAdam": "selective_adam_step"}.get(name, "adam_step")
    assert {f"Optimizer.step#{name}.step", op} <= names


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
@pytest.mark.parametrize("name", ALL)
def test_each_kind_of_hook_runs_by_itself_until_it_is_removed(name, register):
    optimizer, calls = getattr(optim, name)(make_params("cpu", shapes=[(2,)])), []
    train(optimizer, steps=1)
    with register(optimizer, lambda own, *_: calls.append(own)):
        train(optimizer, steps=2)
    train(optimizer, steps=1)
    assert calls == [optimizer] * 2


def test_a_step_without_hooks_has_its_label_in_a_profile():
    optimizer = optim.AdamW(make_params("cpu", shapes=[(2,)]))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(optimizer, steps=1)
    assert [event.name for event in profile.events()].count("Optimizer.step#AdamW.step") == 1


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
@pytest.mark.parametrize("name", ["AdamW", "Adan"])
@pytest.mark.parametrize("tensor_lr", [False, True])
def test_schedulers(device, scheduler, name, tensor_lr):
    ours = make_params(device, shapes=[(50,)])
    theirs = twins(ours)
    lr = torch.tensor(0.05, device=device) if tensor_lr else 0.05
    pair = getattr(optim, name)(ours, lr=lr), reference_class(name)(theirs, lr=0.05, foreach=False)
    schedulers = [
        getattr(lr_scheduler, scheduler)(optimizer=o, **SCHEDULERS[scheduler](o)) for o in pair
    ]
    for _ in range(8):
        train(*pair, steps=1)
        for each in schedulers:
            each.step(*([1.0] if scheduler == "ReduceLROnPlateau" else []))
    assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["AdamW", "Adam", "Adan"])
@pytest.mark.parametrize("scale", [1e-8, 1e-3, 1.0])
def test_clipping(device, name, scale):
    ours = make_params(device, torch.float64)
    theirs = twins(ours)
    limit = 1e-6 if scale == 1e-8 else 1.0
    optimizer = getattr(optim, name)(
        [{"params": ours[:4]}, {"params": ours[4:]}], max_grad_norm=limit, weight_decay=0.1
    )
    reference = reference_class(name)(theirs, weight_decay=0.1, foreach=False)
    norms = []
    for _ in range(5):
        set_grads(ours, theirs, scale=scale)
        kept = [p.grad.clone() for p in ours]
        norm = torch.cat([grad.flatten() for grad in kept]).norm()
        if name == "Adan":
            for twin in theirs:
                twin.grad *= min(1, limit / (norm + 1e-8))
        else:
            torch.nn.utils.clip_grad_norm_(theirs, limit)
        optimizer.step()
        reference.step()
        norms.append((optimizer.grad_norm, norm))
        assert_same_bits([p.grad for p in ours], kept)
    assert_close(ours, theirs, 1e-12)
    assert_close(*zip(*norms), 1e-12)
    assert (optimizer.grad_norm.shape, optimizer.grad_norm.device.type) == ((), device)


def test_an_infinite_limit_only_measures(device):
    a = optim.AdamW(make_params(device), max_grad_norm=torch.inf)
    b = optim.AdamW(twins(params_of(a)))
    train(a, b)
    assert_same_bits(snapshot(a), snapshot(b))
    assert a.grad_norm > 100
    assert b.grad_norm is None


@pytest.mark.parametrize("name", ["AdamW", "Adan"])
@pytest.mark.parametrize("special", [torch.inf, torch.nan])
@pytest.mark.parametrize("limit", [None, 1.0])
def test_skip_nonfinite(device, name, special, limit):
    params = make_params(device)
    optimizer = getattr(optim, name)(params, skip_nonfinite=True, max_grad_norm=limit)
    train(optimizer, steps=2)
    before = snapshot(optimizer)
    params[-1].grad[-1, -1] = special
    optimizer.step()
    assert not optimizer.grad_norm.isfinite()
    assert_same_bits(snapshot(optimizer), before)
    train(optimizer, steps=1)
    assert optimizer.state[params[0]]["step"] == 3


def test_skip_zero_grads(device):
    ours = make_params(device, shapes=[(3000,)])
    theirs = twins(ours)
    pair = (
        optim.Adam(ours, weight_decay=0.1, skip_zero_grads=True),
        torch.optim.Adam(theirs, weight_decay=0.1),
    )
    train(*pair)
    (weight,), (state,) = snapshot(pair[0])
    zero = torch.rand(3000, device=device) < 0.5
    for optimizer in pair:
        params_of(optimizer)[0].grad[zero] = 0
        optimizer.step()
    assert_same_bits(ours[0][zero], weight[zero])
    for key in ("exp_avg", "exp_avg_sq"):
        assert_same_bits(pair[0].state[ours[0]][key][zero], state[key][zero])
    assert_close(ours[0][~zero], theirs[0][~zero])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("AdamW", {"max_grad_norm": 1.0}),
        ("Adan", {"max_grad_norm": 1.0}),
        ("SelectiveAdam", {}),
    ],
    ids=str,
)
def test_grad_scaler(device, name, options, fused, unscale_first):
    ours = make_params(device, shapes=ROWS)
    plain = twins(ours)
    optimizer, unscaled = (
        getattr(optim, name)(ours, fused=fused, **options),
        getattr(optim, name)(plain, **options),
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


@pytest.mark.parametrize("options", [{}, PRECISIONS["master_int8"]], ids=str)
def test_restart_opt(device, options):
    optimizer = optim.Adan(make_params(device, torch.bfloat16), **options)
    train(optimizer)
    optimizer.restart_opt()
    fresh = optim.Adan(twins(params_of(optimizer)), **options)
    for old, new in zip(params_of(optimizer), params_of(fresh)) if options else ():
        fresh.set_master_weight(new, optimizer.master_weight(old))
    train(optimizer, fresh)
    assert_same_bits(snapshot(optimizer), snapshot(fresh))


@pytest.mark.parametrize("name", ALL)
def test_parameters_swapped_after_construction_or_between_steps(device, name):
    optimizer = getattr(optim, name)(make_params(device, shapes=[(4, 3)]))
    for rows in (9, 2):
        old, new = params_of(optimizer)[0], torch.nn.Parameter(randn((rows, 3), device))
        optimizer.param_groups[0]["params"] = [new]
        optimizer.state.pop(old, None)
        fresh, kept = getattr(optim, name)(twins([new])), old.detach().clone()
        train(optimizer, fresh)
        assert_same_bits(snapshot(optimizer), snapshot(fresh))
        assert_same_bits(old, kept)
