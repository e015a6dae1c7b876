"""AdEMAMix, RMSprop, Adagrad, RAdam and cautious decay against their references."""

import pytest
import torch
from references import moments
from support import (
    BF16,
    PRECISIONS,
    ROWS,
    assert_close,
    make_params,
    optim,
    params_of,
    relative_error,
    through_a_file,
    train,
    twins,
)

LIKE_TORCH = [
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.9, "weight_decay": 0.1, "lr": 1e-3}),
    ("RMSprop", {"centered": True, "alpha": 0.9, "maximize": True}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "eps": 0.1}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 2.0}),
    ("RAdam", {"lr": 0.01, "weight_decay": 0.1, "betas": (0.5, 0.9), "eps": 0.1}),
    ("RAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
]
MIXES = [{}, {"t_alpha": 100, "t_beta3": 150, "alpha": 8.0, "betas": (0.8, 0.9, 0.99)}]


def bitsandbytes_mix(params, **options):
    return pytest.importorskip("bitsandbytes.optim").AdEMAMix(params, **options)


@pytest.mark.parametrize(("name", "options"), LIKE_TORCH, ids=str)
def test_follows_torch_and_checkpoints_move_both_ways(device, name, options):
    classes = getattr(optim, name), getattr(torch.optim, name)
    params = make_params(device, shapes=ROWS)
    pair = [cls(own, **options) for cls, own in zip(classes, (params, twins(params)))]
    train(*pair, steps=200)
    assert_close(*map(params_of, pair), 1e-4)
    swapped = [cls(twins(params_of(own))) for cls, own in zip(reversed(classes), pair)]
    for new, old in zip(swapped, pair):
        new.load_state_dict(through_a_file(old.state_dict()))
    train(*pair, *swapped)
    for new, old in zip(swapped, pair):
        assert_close(params_of(new), params_of(old))


@pytest.mark.parametrize("options", MIXES, ids=str)
def test_ademamix_follows_bitsandbytes_and_goes_on_from_its_checkpoint(device, options):
    params = make_params(device, shapes=ROWS)
    ours, theirs = optim.AdEMAMix(params, **options), bitsandbytes_mix(twins(params), **options)
    train(ours, theirs, steps=200)
    assert_close(params, params_of(theirs), 1e-4)
    resumed = optim.AdEMAMix(twins(params_of(theirs)))
    resumed.load_state_dict(through_a_file(theirs.state_dict()))
    train(resumed, theirs)
    assert_close(params_of(resumed), params_of(theirs))


def test_ademamix_follows_pytorch_optimizer(device):
    peer = pytest.importorskip("pytorch_optimizer").AdEMAMix
    params, options = make_params(device, torch.float64, ROWS), {"weight_decay": 0.1}
    ours = optim.AdEMAMix(params, t_alpha=50, t_beta3=50, **options)
    theirs = peer(twins(params), t_alpha_beta3=50, weight_decouple=True, **options)
    train(ours, theirs, steps=100)
    assert_close(params, params_of(theirs), 1e-7)


@pytest.mark.parametrize("option", ["stochastic", "int8"])
@pytest.mark.parametrize(
    ("name", "options", "key"),
    [
        ("AdEMAMix", {}, "exp_avg_slow"),
        ("RMSprop", {"alpha": 0.9999}, "square_avg"),
        ("RMSprop", {"alpha": 0.9999, "centered": True}, "grad_avg"),
    ],
    ids=str,
)
def test_increments_of_a_ten_thousandth_add_up(device, option, name, options, key):
    (param,) = make_params(device, BF16, [(2048,)])
    param.grad = torch.linspace(0.5, 1.5, 2048).to(param)
    optimizer = getattr(optim, name)([param], lr=0, **options, **PRECISIONS[option])
    for _ in range(3000):
        optimizer.step()
    target = param.grad.cpu().double() ** (2 if key == "square_avg" else 1)
    share = (moments(optimizer, key)[0] / target).mean()
    assert share == pytest.approx(1 - 0.9999**3000, rel=0.03)


@pytest.mark.parametrize("option", ["stochastic", "nearest", "int8"])
def test_a_centred_variance_that_rounding_would_wipe_out_stays_positive(device, option):
    param = torch.zeros(5000, dtype=BF16, device=device)
    options = {"lr": 1e-3, "alpha": 0.9, "centered": True}
    pair = optim.RMSprop([param], **options, **PRECISIONS[option])
    pair = pair, torch.optim.RMSprop(twins([param], dtype=torch.float64), **options)
    for _ in range(100):
        grad = (1 + 0.05 * torch.randn(5000)).to(param)
        for optimizer in pair:
            (own,) = params_of(optimizer)
            own.grad = grad.to(own)
            optimizer.step()
    assert param.isfinite().all()
    assert param.median() > 3 * params_of(pair[1])[0].median()


@pytest.mark.parametrize("name", ["AdamW", "Lion", "Muon"])
def test_cautious_decay_spares_the_weights_that_the_update_takes_away_from_zero(device, name):
    params = make_params(device, shapes=[(33, 20), (40,)])
    cautious = getattr(optim, name)(params, lr=0.1, weight_decay=0.5, cautious_decay=True)
    undecayed = getattr(optim, name)(twins(params), lr=0.1, weight_decay=0)
    for _ in range(3):
        before = [p.detach().clone() for p in params]
        with torch.no_grad():
            torch._foreach_copy_(params_of(undecayed), before)
        train(cautious, undecayed, steps=1)
        for param, old, other in zip(params, before, params_of(undecayed)):
            decays = (old - other) * old >= 0
            assert 0.1 < decays.float().mean() < 0.9
            decay = 0.05 * old * decays * (name != "Muon" or old.dim() == 2)
            assert relative_error([param], [other - decay]) < 1e-6


def test_cautious_decay_is_refused_beside_a_penalty():
    with pytest.raises(ValueError, match="decoupled_weight_decay"):
        optim.Adam(make_params("cpu"), cautious_decay=True)
