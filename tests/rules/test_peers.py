"""Each class against an independent one: torch's, timm's or lion-pytorch's."""

import lion_pytorch
import pytest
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
    randn,
    relative_error,
    set_grads,
    snapshot,
    through_a_file,
    train,
    twins,
)

from benchmarks.peers import timm_adan


def peer(name, params, **options):
    if name == "Lion":
        return lion_pytorch.Lion(params, **options)
    cls = timm_adan() if name == "Adan" else getattr(torch.optim, name)
    return cls(params, **options, foreach=False)


# The options of a third and a fourth group.
VARIANTS = {
    "AdamW": ({"betas": [0.5, 0.8]}, {"eps": 0.1, "amsgrad": True, "maximize": True}),
    "Adam": ({"betas": [0.5, 0.8]}, {"eps": 0.1, "amsgrad": True, "maximize": True}),
    "Adan": ({"betas": [0.5, 0.8, 0.7]}, {"eps": 0.1, "no_prox": True}),
    "Lion": ({"betas": [0.5, 0.8]}, {"betas": (0.0, 0.0)}),
    "SGD": (
        {"momentum": 0.8, "dampening": 0.3},
        {"momentum": 0.9, "nesterov": True, "maximize": True},
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_groups_follow_the_peer(device, name, dtype):
    def groups(params):
        return [
            {"params": params[:3], "lr": 0.03},
            {"params": [], "lr": 5.0},
            {"params": params[3:5], "weight_decay": 0.3, **VARIANTS[name][0]},
            {"params": params[5:7], **VARIANTS[name][1]},
        ]

    ours = make_params(device, dtype)
    theirs = twins(ours)
    pair = getattr(optim, name)(groups(ours)), peer(name, groups(theirs))
    train(*pair, steps=10)
    for optimizer, params in zip(pair, (ours, theirs)):
        optimizer.add_param_group({"params": params[7:], "lr": 0.02})
        optimizer.param_groups[0]["weight_decay"] = 0.5
    train(*pair, steps=10)
    assert_close(ours, theirs, 1e-5 if dtype == torch.float32 else 1e-12)


@pytest.mark.parametrize("name", ["Lion", "SGD"])
@pytest.mark.parametrize("option", PRECISIONS)
def test_every_precision_follows_the_peer_in_float32(device, name, option):
    ours = [torch.zeros(5000, dtype=BF16, device=device)]
    options = {"lr": 0.01, "weight_decay": 0.1, **({"momentum": 0.9} if name == "SGD" else {})}
    optimizer = getattr(optim, name)(ours, **options, **PRECISIONS[option])
    reference = peer(name, twins(ours, dtype=torch.float32), **options)
    train(optimizer, reference, steps=30)
    # One sign that rounding flips is a whole step of Lion.
    limit = 1e-6 if option == "master" else 0.07 if name == "Lion" else 0.02
    assert relative_error(exact_weights(optimizer), params_of(reference)) < limit


def test_sgd_on_complex_weights(device):
    ours = make_params(device, torch.complex64)
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    pair = optim.SGD(ours, **options), peer("SGD", twins(ours), **options)
    train(*pair)
    assert_close(*map(params_of, pair))


def test_sgd_has_a_buffer_only_once_it_has_momentum_and_starts_it_as_torch_does(device):
    ours = make_params(device, shapes=ROWS)
    pair = optim.SGD(ours, 0.1, dampening=0.5), peer("SGD", twins(ours), lr=0.1, dampening=0.5)
    train(*pair)
    assert set(pair[0].state[ours[0]]) == {"step"}
    for momentum in (0.9, 0, 0.5):
        for optimizer in pair:
            optimizer.param_groups[0]["momentum"] = momentum
        train(*pair, steps=2)
        assert_close(*map(params_of, pair))


def test_sgd_starts_its_buffer_after_a_first_step_that_was_skipped(device):
    ours = make_params(device, shapes=ROWS)
    options = {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}
    pair = optim.SGD(ours, skip_nonfinite=True, **options), peer("SGD", twins(ours), **options)
    train(pair[0], steps=1, scale=torch.inf)
    train(*pair)
    assert_close(*map(params_of, pair))


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9, "dampening": 0.1}], ids=str)
def test_nesterov_needs_a_momentum_without_dampening(options):
    with pytest.raises(ValueError, match="Nesterov"):
        optim.SGD(make_params("cpu"), nesterov=True, **options)


@pytest.mark.parametrize("name", ["Lion", "SGD"])
def test_zero_and_nonfinite_gradients_move_weights_as_in_the_peer(device, name):
    pair = []
    for make in (getattr(optim, name), lambda params, lr: peer(name, params, lr=lr)):
        param = torch.ones(5, device=device)
        param.grad = torch.tensor([0, -0.0, torch.inf, -torch.inf, torch.nan], device=device)
        make([param], lr=0.5).step()
        pair.append(param)
    if name == "Lion":  # the peer's weight stays finite, and never moves again
        pair[1][2:] = torch.nan
    torch.testing.assert_close(*pair, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("scale", [1e-8, 1e-3, 1.0])
def test_clipping_follows_clip_grad_norm(device, name, scale):
    ours = make_params(device, torch.float64)
    theirs = twins(ours)
    limit = 1e-6 if scale == 1e-8 else 1.0
    optimizer = getattr(optim, name)(
        [{"params": ours[:4]}, {"params": ours[4:]}], max_grad_norm=limit, weight_decay=0.1
    )
    reference = peer(name, theirs, weight_decay=0.1)
    for _ in range(5):
        set_grads(ours, theirs, scale=scale)
        if name == "Adan":
            norm = torch.cat([twin.grad.flatten() for twin in theirs]).norm()
            for twin in theirs:
                twin.grad *= min(1, limit / (norm + 1e-8))
        else:
            torch.nn.utils.clip_grad_norm_(theirs, limit)
        optimizer.step()
        reference.step()
    assert_close(ours, theirs, 1e-12)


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


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(
            (name, {"amsgrad": True, "fused": f})
            for name in ("AdamW", "Adam")
            for f in (None, True)
        ),
        ("SGD", {}),
        *(("SGD", {"momentum": 0.9, "dampening": 0.5, "fused": f}) for f in (None, True)),
    ],
    ids=str,
)
@pytest.mark.parametrize("to_torch", [False, True])
def test_checkpoints_move_to_and_from_torch(device, name, options, to_torch):
    modules = (optim, torch.optim) if to_torch else (torch.optim, optim)
    params = make_params(device, shapes=ROWS)
    source = getattr(modules[0], name)(params, lr=0.01, weight_decay=0.1, **options)
    train(source)
    target = getattr(modules[1], name)(twins(params))
    target.load_state_dict(through_a_file(source.state_dict()))
    train(source, target)
    assert_close(params_of(target), params)


@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", {}), ("Adam", {}), ("SGD", {"momentum": 0.9})], ids=str
)
@pytest.mark.parametrize("fused", [None, True])
def test_torch_fails_on_8_bit_states_before_a_weight_changes(device, name, options, fused):
    params = make_params(device, shapes=ROWS)
    source = getattr(optim, name)(params, state_dtype=torch.int8, fused=fused, **options)
    train(source)
    before, target = twins(params), getattr(torch.optim, name)(params, fused=fused)
    with pytest.raises((KeyError, RuntimeError)):
        target.load_state_dict(through_a_file(source.state_dict()))
        target.step()
    assert_same_bits(params, before)


@pytest.mark.parametrize(("name", "restarted"), [("Adan", False), ("Adan", True), ("Lion", False)])
def test_checkpoints_of_timm_and_lion_pytorch_load(device, name, restarted):
    source = peer(name, make_params(device), lr=0.01, weight_decay=0.1)
    source.restart_opt() if restarted else train(source)
    target = getattr(optim, name)(twins(params_of(source)))
    target.load_state_dict(through_a_file(source.state_dict()))
    train(source, target)
    assert_close(params_of(target), params_of(source))
    assert "step" not in target.param_groups[0]


@pytest.mark.parametrize("correction", ["global", "per_row"])
def test_sparse_adam_checkpoint_with_an_int_step_loads(device, correction):
    source = torch.optim.SparseAdam(make_params("cpu", shapes=[(9, 3)]), lr=0.01)
    target = optim.SelectiveAdam(
        twins(params_of(source), device=device), bias_correction=correction
    )
    for step in range(6):
        grad = randn((9, 3)).to_sparse(1)
        params_of(source)[0].grad, params_of(target)[0].grad = grad, grad.to(device)
        source.step()
        if step == 2:
            params_of(target)[0].data.copy_(params_of(source)[0])
            target.load_state_dict(source.state_dict())
        elif step > 2:
            target.step()
    assert_close(params_of(target), params_of(source))


def test_an_adamw_checkpoint_keeps_its_decoupled_decay_in_selective_adam(device):
    param = torch.ones(1, device=device)
    param.grad = torch.full_like(param, -0.01)
    optimizer = optim.SelectiveAdam([param])
    optimizer.load_state_dict(torch.optim.AdamW([param], lr=0.1, weight_decay=0.1).state_dict())
    optimizer.step()
    assert param.item() == pytest.approx(1.09, abs=1e-5)


def test_selective_adam_refuses_the_option_of_torch_that_it_lacks():
    params = make_params("cpu", shapes=ROWS)
    saved = torch.optim.AdamW(params, amsgrad=True).state_dict()
    with pytest.raises(ValueError, match="amsgrad"):
        optim.SelectiveAdam(params).load_state_dict(saved)


def test_torchs_float32_states_stay_float32_beside_float16_weights(device):
    source = torch.optim.AdamW(make_params(device, shapes=ROWS))
    train(source, scale=1e-4)
    target = optim.AdamW(twins(params_of(source), dtype=torch.float16))
    target.load_state_dict(source.state_dict())
    assert_same_bits(snapshot(target)[1], snapshot(source)[1])


def test_a_float16_second_moment_does_not_underflow(device):
    param = torch.zeros(100, dtype=torch.float16, device=device)
    optimizer = optim.AdamW([param], lr=1e-3)
    for step, value in enumerate([1e-3, 0, 0, 0], 1):
        param.grad = torch.full_like(param, value)
        optimizer.step()
        assert param.abs().max() < 1.01e-3 * step
        assert optimizer.state[param]["exp_avg_sq"].gt(0).all()
