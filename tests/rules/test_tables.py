"""What large tables need: 8-bit rows, sparse steps, a group's own mask, and fewer moments."""

import copy
import math

import numpy as np
import pytest
import torch
from routes import ROUTES
from support import (
    BF16,
    PRECISIONS,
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

INT8 = PRECISIONS["int8"]


def sparse_grads(*params, count=40):
    """The same for each, with duplicates."""
    rows = torch.randint(len(params[0]) - 1, (1, count))
    values = randn((count, *params[0].shape[1:]), dtype=params[0].dtype)
    for param in params:
        grad = torch.sparse_coo_tensor(rows, values.clone(), param.shape, check_invariants=True)
        param.grad = grad.to(param.device, param.dtype)


@pytest.mark.parametrize("shape", [(60,), (60, 3), (60, 32), (60, 15, 3), (60, 300), (5, 33000)])
@pytest.mark.parametrize("second_moment", ["per_element", "per_row"])
def test_8_bit_rows_follow_float32_and_hidden_ones_keep_every_bit(device, shape, second_moment):
    (param,) = make_params(device, shapes=[shape])
    (twin,), start = twins([param]), param.detach().clone()
    ours, exact = (
        optim.SelectiveAdam([own], 0.01, second_moment=second_moment, **options)
        for own, options in ((param, INT8), (twin, {}))
    )
    # A block that crossed rows would crush the small ones.
    sizes = torch.logspace(-4, 3, shape[0])[torch.randperm(shape[0])].view(
        -1, *[1] * len(shape[1:])
    )
    for _ in range(30):
        mask = (torch.rand(shape[0]) < 0.5).to(device)
        param.grad = twin.grad = (randn(shape) * sizes).to(device)
        param.grad[~mask] = math.nan
        (weights,), (entry,) = snapshot(ours)
        ours.step(mask)
        exact.step(mask)
        assert_same_bits(param[~mask], weights[~mask])
        for key in entry.keys() - {"step"}:
            assert_same_bits(ours.state[param][key][~mask], entry[key][~mask])
    assert relative_error([param - start], [twin - start]) < 0.04
    blocks = math.ceil(math.prod(shape[1:]) / 128)
    assert ours.state[param]["exp_avg_scale"].shape == (shape[0], blocks)


@pytest.mark.parametrize("view", ["columns", "spaced", "transposed", "sparse"])
def test_8_bit_rows_have_the_same_bits_however_they_lie(device, view):
    (param,) = make_params(device, BF16, [(50, 140)])
    (twin,) = twins([param])
    wide = param.new_zeros(50, 280)
    views = {"columns": wide[:, 7:147], "spaced": wide[:, ::2], "transposed": wide.view(280, 50).T}
    param.data = views.get(view, wide[:, :140].clone())[:, :140].copy_(param.data)
    optimizers = [optim.SelectiveAdam([p], 0.1, **PRECISIONS["master_int8"]) for p in (param, twin)]
    for _ in range(3):
        set_grads([param], [twin])
        for own in (param, twin):
            own.grad[::3] = 0
        param.grad = param.grad.to_sparse(1) if view == "sparse" else param.grad
        for optimizer in optimizers:
            optimizer.step()
    assert_same_bits(*map(snapshot, optimizers))


def test_8_bit_rows_keep_their_bits_through_densification(device):
    (old,) = make_params(device, shapes=[(20, 45)])
    optimizer, rows = optim.SelectiveAdam([old], **INT8), [7, 7, 0, 19]
    train(optimizer)
    before, new = snapshot(optimizer)[1][0], old.detach()[rows]
    optimizer.replace_parameter(old, new, rows)
    assert_same_bits(
        optimizer.state[new], {k: v[rows] if v.dim() else v for k, v in before.items()}
    )


@pytest.mark.parametrize("second_moments", [("per_element", "per_row"), ("per_row", "per_element")])
@pytest.mark.parametrize("dtypes", [(None, "int8"), ("int8", None), ("int8", "int8")], ids=str)
@pytest.mark.parametrize("cls", [optim.SelectiveAdam, optim.Adagrad], ids=lambda c: c.__name__)
def test_the_second_moment_changes_its_extent_in_8_bits_too(device, cls, dtypes, second_moments):
    params, moves = make_params(device, shapes=[(20, 45)]), []
    for own in ((None, None), dtypes):
        torch.manual_seed(0)
        optimizer = cls(twins(params), second_moment=second_moments[0], state_dtype=own[0])
        train(optimizer, steps=20)
        optimizer.param_groups[0].update(second_moment=second_moments[1], state_dtype=own[1])
        (before,) = exact_weights(optimizer)
        train(optimizer, steps=1)
        moves.append([exact_weights(optimizer)[0] - before])
    assert relative_error(*moves) < 0.05


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("shape", [(30,), (30, 7), (30, 3, 50)], ids=str)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"maximize": True}),
        ("Adagrad", {}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "maximize": True}),
    ],
    ids=str,
)
def test_sparse_gradients_are_taken_as_torch_takes_them(device, name, options, shape):
    (param,) = make_params(device, shapes=[shape])
    (twin,), last = twins([param], device="cpu"), param.detach()[-1].clone()
    ours, theirs = (
        getattr(m, name)([p], 0.1, **options) for m, p in ((optim, param), (torch.optim, twin))
    )
    for is_dense in (False, False, True, True, False):
        sparse_grads(param, twin)
        for own in (param, twin) if is_dense else ():
            own.grad = own.grad.to_dense()
        ours.step()
        theirs.step()
    assert_close(param, twin)
    assert_same_bits(param[-1], last)
    assert_close(ours.state[param].get("sum"), theirs.state[twin].get("sum"))


def test_one_clip_covers_sparse_and_dense_gradients(device):
    params = make_params(device, shapes=[(30, 7), (5,), (30, 2)])
    ours, dense = (optim.Adagrad(own, max_grad_norm=0.5) for own in (params, twins(params)))
    for _ in range(3):
        set_grads(params)
        sparse_grads(params[0])
        for param, twin in zip(params, params_of(dense)):
            twin.grad = param.grad.to_dense()
        ours.step()
        dense.step()
        assert_close(ours.grad_norm, dense.grad_norm)
    assert_close(snapshot(ours), snapshot(dense))


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (optim.SGD, {"momentum": 0.9}),
        (optim.SGD, {"weight_decay": 0.1}),
        (optim.SGD, {"ema_decay": 0.9}),
        (optim.Adagrad, {"weight_decay": 0.1}),
        (optim.Adagrad, INT8),
    ],
    ids=str,
)
def test_what_would_move_untouched_rows_is_refused_by_name(device, cls, options):
    optimizer = cls(make_params(device, shapes=[(5,), (30, 7)]), **options)
    train(optimizer, steps=2)
    sparse_grads(params_of(optimizer)[1])
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=f"{next(iter(options))}.*sparse"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.parametrize("shape", [(30,), (30, 7), (30, 3, 50)], ids=str)
@pytest.mark.parametrize("decay", [0, 0.1])
def test_row_wise_adagrad_follows_its_formula_and_resumes(device, shape, decay):
    (param,) = make_params(device, shapes=[shape])
    optimizer = optim.Adagrad([param], 0.1, 0, decay, 0.2, 1e-3, second_moment="per_row")
    exact = param.detach().cpu().double().view(30, -1)
    sums = torch.full((30, 1), 0.2, dtype=torch.float64)
    for step in range(6):
        sparse_grads(param)
        grad = param.grad.to_dense()
        param.grad = grad if decay or step % 2 else param.grad
        optimizer.step()
        grad = grad.cpu().double().view(30, -1) + decay * exact
        sums += grad.square().mean(1, keepdim=True)
        exact -= 0.1 * grad / (sums.sqrt() + 1e-3)
        saved, optimizer = through_a_file(optimizer.state_dict()), optim.Adagrad([param])
        optimizer.load_state_dict(saved)
    assert_close([param.view(30, -1), optimizer.state[param]["sum"]], [exact, sums.flatten()])


def test_row_wise_adagrad_refuses_an_average_by_name():
    with pytest.raises(ValueError, match="ema_decay"):
        optim.Adagrad([torch.zeros(3, 2)], second_moment="per_row", ema_decay=0.9)


@pytest.mark.parametrize("form", [torch.tensor, list, np.array])
def test_a_groups_mask_serves_the_steps_that_are_given_none(device, form):
    params, own = make_params(device, shapes=[(3, 2), (3,)]), [False, True, True]
    groups = [{"params": params[:1], "mask": form(own)}, {"params": params[1:]}]
    ours, given = (
        optim.SelectiveAdam(groups),
        optim.SelectiveAdam([{"params": [p]} for p in twins(params)]),
    )
    other, own = (torch.tensor(flags, device=device) for flags in ([True, False, False], own))
    ours.load_state_dict(given.state_dict())
    for passed, meant in ((None, [own, None]), (other, other), ([None, other], [own, other])):
        set_grads(params, params_of(given))
        ours.step(passed)
        given.step(meant)
        assert_same_bits(snapshot(ours), snapshot(given))
    assert ours.state_dict()["param_groups"][0]["mask"].tolist() == own.tolist()


@pytest.mark.parametrize(("cls", "key"), [(optim.SelectiveAdam, "mask"), (optim.AdamW, "lr_scale")])
@pytest.mark.parametrize("route", ["torch.save", "sharded", "full"])
def test_a_mask_or_lr_scale_is_loaded_in_place_and_never_dropped(cls, key, route, tmp_path):
    def build(**keys):
        model = torch.nn.ParameterList([torch.zeros(2, 2)])
        return model, cls([{"params": model.parameters(), **keys}])

    saved, held = build(**{key: torch.tensor([0.0, 1.0])}), torch.ones(2)
    train(saved[1])
    saved[1].zero_grad()
    ROUTES[route].save(*saved, tmp_path)
    ROUTES[route].load(*(resumed := build(**{key: held})), tmp_path)
    assert resumed[1].param_groups[0][key] is held and held.tolist() == [0, 1]
    try:
        ROUTES[route].load(*(without := build()), tmp_path)
    except ValueError as error:
        assert route != "torch.save" and f"built with {key}" in str(error)
    else:
        assert without[1].param_groups[0][key].tolist() == [0, 1]


def test_a_mask_that_would_do_nothing_is_refused():
    with pytest.raises(TypeError, match="mask of group 0"):
        optim.SelectiveAdam([{"params": [torch.zeros(3)], "mask": "new"}])
    with pytest.raises(ValueError, match="mask is not built"):
        optim.AdamW([{"params": [torch.zeros(3)], "mask": torch.ones(3)}])


@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"offload": True}], ids=str)
@pytest.mark.parametrize("rows", [7, 3001])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_dense_lr_scale_is_a_rate_for_each_band(device, name, is_transposed, rows, options):
    (param,) = make_params(device, shapes=[(rows, 16, 3)])
    param.data = param.data.mT.contiguous().mT if is_transposed else param.data
    scale, bands = torch.linspace(0, 2, 16), twins(param.unbind(1), device="cpu")
    group = {"params": [param], "lr_scale": scale.to(device)[:, None]}
    ours = getattr(optim, name)([group], 0.1, weight_decay=0.3, **options)
    groups = [{"params": [band], "lr": 0.1 * float(own)} for band, own in zip(bands, scale)]
    theirs = getattr(torch.optim, name)(groups, weight_decay=0.3, amsgrad="amsgrad" in options)
    for _ in range(4):
        set_grads([param])
        for band, grad in zip(bands, param.grad.unbind(1)):
            band.grad = grad.cpu()
        ours.step()
        theirs.step()
    assert_close(param, torch.stack(bands, 1), 1e-4)
    assert_same_bits(param[:, 0], bands[0])


@pytest.mark.parametrize("precision", ["stochastic", "master", "master_int8"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_dense_lr_scale_may_come_in_mid_run_in_any_precision(device, precision, is_transposed):
    params = make_params(device, BF16, [(300, 45)])
    params[0].data = params[0].data.mT.contiguous().mT if is_transposed else params[0].data
    ours, plain = (optim.AdamW(p, 0.1, **PRECISIONS[precision]) for p in (params, twins(params)))
    train(ours, plain, steps=2)
    (before,), is_moved = exact_weights(ours), torch.arange(45, device=device) % 2 == 0
    ours.param_groups[0]["lr_scale"] = is_moved.float()
    train(ours, plain, steps=2)
    (found,), (unscaled,) = exact_weights(ours), exact_weights(plain)
    assert_same_bits(found[:, ~is_moved], before[:, ~is_moved])
    assert_close(found[:, is_moved], unscaled[:, is_moved], 0.04 * is_transposed)


@pytest.mark.parametrize("amsgrad", [False, True])
def test_without_a_first_moment_adam_follows_torch_and_swaps_checkpoints(device, amsgrad):
    params, options = make_params(device), {"betas": (0.0, 0.99), "amsgrad": amsgrad}
    ours, theirs = optim.Adam(params, **options), torch.optim.Adam(twins(params), **options)
    train(ours, theirs)
    saved = through_a_file(ours.state_dict())
    theirs.load_state_dict(copy.deepcopy(saved))
    ours.load_state_dict(saved)
    train(ours, theirs)
    assert not any("exp_avg" in entry for entry in ours.state.values())
    assert_close(params, params_of(theirs))


@pytest.mark.parametrize("cls", [optim.AdamW, optim.SelectiveAdam], ids=lambda cls: cls.__name__)
def test_a_first_moment_is_made_when_it_is_needed_and_then_kept_up(device, cls):
    (param,) = make_params(device, shapes=[(9, 4)])
    optimizer, found = cls([param]), []
    for beta1 in (0.0, 0.5, 0.0):
        optimizer.param_groups[0]["betas"] = (beta1, 0.99)
        train(optimizer, steps=1)
        found.append(optimizer.state[param].get("exp_avg", param * 0) / param.grad)
    assert [own.unique().tolist() for own in found] == [[0], [0.5], [1]]


def test_a_row_wise_adam_without_a_first_moment_keeps_one_number_for_a_row(device):
    (param,) = make_params(device, shapes=[(9, 4)])
    before, param.grad = param.detach().clone(), randn((9, 4), device)
    optimizer = optim.SelectiveAdam([param], 0.1, (0.0, 0.99), second_moment="per_row")
    optimizer.step()
    assert_close(before - param, 0.1 * param.grad / param.grad.square().mean(1, True).sqrt())
    for entry in (optimizer.state[param], optimizer.state_dict()["state"][0]):
        assert {key: value.numel() for key, value in entry.items()} == {"step": 1, "exp_avg_sq": 9}
