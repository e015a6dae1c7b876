"""SelectiveAdam's own options, its views, and its masks for each group."""

import math

import pytest
import references
import torch
from support import (
    BF16,
    FORMATS,
    PRECISIONS,
    assert_close,
    assert_same_bits,
    make_params,
    optim,
    params_of,
    profiled,
    randn,
    set_grads,
    snapshot,
    train,
    twins,
)
from torch import nn

from benchmarks.workloads import WORKLOADS

OPTIONS = {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-3, "weight_decay": 0.3}


@pytest.mark.parametrize("shape", [(300,), (300, 3), (70, 15, 3), (40, 200), (4, 40000)], ids=str)
@pytest.mark.parametrize("second_moment", ["per_element", "per_row"])
@pytest.mark.parametrize("decoupled", [False, True])
@pytest.mark.parametrize("rows_from", ["mask", "gradient", "sparse gradient"])
def test_all_options_at_once_follow_the_formula(device, shape, second_moment, decoupled, rows_from):
    (param,) = make_params(device, shapes=[shape])
    scale = torch.rand(shape[-1:] if len(shape) > 1 else ())
    optimizer = optim.SelectiveAdam(
        [{"params": [param], "lr_scale": scale.to(device)}], **OPTIONS, maximize=True,
        bias_correction="per_row", second_moment=second_moment, decoupled_weight_decay=decoupled,
        max_grad_norm=2.0,
    )  # fmt: skip
    squares = torch.zeros(shape[:1] if second_moment == "per_row" else shape)
    exact = [references.wide(t) for t in (param, torch.zeros(shape), squares)]
    seen = torch.zeros(shape[0]).double()
    for _ in range(5):
        mask, grad = torch.rand(shape[0]) < 0.4, randn(shape)
        seen += mask
        norm = grad[mask].double().norm()
        grad[~mask] = math.nan if rows_from == "mask" else 0
        param.grad = (grad.to_sparse(1) if rows_from == "sparse gradient" else grad).to(device)
        before = param.detach().clone()
        optimizer.step(visibility=mask.to(device) if rows_from == "mask" else None)
        clipped = -grad.double() * min(1, 2 / (norm + 1e-6))
        options = {**OPTIONS, "lr": OPTIONS["lr"] * scale.double(), "decoupled": decoupled}
        exact = references.selective(exact[0], clipped, exact[1:], seen, mask, **options)
        assert_close(optimizer.grad_norm, norm)
        assert_same_bits(param[~mask], before[~mask])
    state = optimizer.state[param]
    assert_close([param, state["exp_avg"], state["exp_avg_sq"]], exact)


def test_splats_take_at_most_two_and_a_half_bytes_of_state(device):
    params = make_params(device, shapes=[(1000, width) for _, width in WORKLOADS["splats"]])
    optimizer = optim.SelectiveAdam(params, state_dtype=BF16, second_moment="per_row")
    set_grads(params)
    optimizer.step()
    held = sum(t.nbytes for entry in optimizer.state.values() for t in entry.values())
    assert held / sum(p.numel() for p in params) <= 2.5


def test_one_tensor_with_lr_scale_is_two_tensors_with_two_rates(device):
    sh = randn((500, 16, 3), device)
    bands = [sh[:, :1].clone(), sh[:, 1:].clone()]
    scale = torch.tensor([1] + [1 / 20] * 15, device=device)[:, None]
    one = optim.SelectiveAdam([{"params": [sh], "lr_scale": scale}], lr=0.02)
    two = optim.SelectiveAdam([{"params": [p], "lr": lr} for p, lr in zip(bands, (0.02, 0.001))])
    for _ in range(5):
        mask, sh.grad = torch.rand(500, device=device) < 0.3, randn(sh.shape, device)
        bands[0].grad, bands[1].grad = sh.grad[:, :1], sh.grad[:, 1:]
        one.step(mask)
        two.step(mask)
    assert_close(sh, torch.cat(bands, 1), 1e-6)


def test_a_number_under_lr_scale_is_left_to_timms_schedulers():
    params = make_params("cpu", shapes=[(5, 3)])
    pair = (
        optim.SelectiveAdam([{"params": params, "lr_scale": 0.5}]),
        optim.SelectiveAdam(twins(params)),
    )
    set_grads(*map(params_of, pair))
    for optimizer in pair:
        optimizer.step()
    assert_same_bits(*map(snapshot, pair))


@pytest.mark.parametrize(
    "scale", [torch.ones(5, 1), torch.ones(2), -torch.ones(3), torch.ones(3) * math.nan], ids=str
)
def test_a_bad_lr_scale_is_refused(scale):
    params = make_params("cpu", shapes=[(5, 3)])
    optimizer, before = optim.SelectiveAdam([{"params": params, "lr_scale": scale}]), twins(params)
    set_grads(params)
    with pytest.raises(ValueError, match="lr_scale of parameter 0 of group 0: expected"):
        optimizer.step()
    assert_same_bits(params, before)


@pytest.mark.parametrize("scale", [[1.0, 0.0, 0.0], torch.ones(3).numpy(), "1"], ids=str)
def test_an_lr_scale_that_would_be_ignored_is_refused(scale):
    with pytest.raises(TypeError, match="lr_scale: expected a number or a tensor"):
        optim.SelectiveAdam([{"params": make_params("cpu", shapes=[(5, 3)]), "lr_scale": scale}])
    optimizer = optim.SelectiveAdam(make_params("cpu", shapes=[(5, 3)]))
    optimizer.param_groups[0]["lr_scale"] = scale
    with pytest.raises(TypeError, match="lr_scale of group 0: expected a number or a tensor"):
        train(optimizer, steps=1)


VIEWS = {
    "bands": lambda base: base.view(-1, 16, 3)[:, 1:],
    "columns": lambda base: base[:, 5:25],
    "every other column": lambda base: base[:, ::2],
    "one column": lambda base: base[:, 7],
    "transposed": lambda base: base.view(48, -1).t(),
}


@pytest.mark.parametrize(("dtype", "options"), FORMATS, ids=str)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("rows_from", ["mask", "gradient", "sparse gradient"])
def test_views_are_stepped_where_they_lie(device, dtype, options, view, rows_from):
    base, grads = (randn((4000, 48), device, dtype) for _ in range(2))
    mask, expected = torch.rand(4000, device=device) < 0.01, base.clone()
    param, grad = VIEWS[view](base), VIEWS[view](grads)
    if rows_from != "mask":
        grad[~mask] = 0
    plain = param.contiguous()
    param.grad = grad.to_sparse(1) if rows_from == "sparse gradient" else grad
    plain.grad = grad.contiguous()
    pair = [optim.SelectiveAdam([p], lr=0.1, **options) for p in (param, plain)]
    for _ in range(2):
        with profiled(profile_memory=True) as profile:
            pair[0].step(mask if rows_from == "mask" else None)
        pair[1].step(mask)
    assert_same_bits(*map(snapshot, pair))
    VIEWS[view](expected).copy_(plain)
    assert_same_bits(base, expected)
    key = "self_device_memory_usage" if device == "cuda" else "self_cpu_memory_usage"
    assert max(getattr(event, key) for event in profile.events()) < max(plain.nbytes, 8000)


def recommender(device):
    tables = [nn.Embedding(rows, 8, sparse=rows > 20) for rows in (50, 20, 13)]
    return nn.ModuleList([*tables, nn.Linear(8, 1)]).to(device)


def test_a_whole_recommender_under_one_clip(device):
    model, twin = recommender(device), recommender(device)
    twin.load_state_dict(model.state_dict())
    bias, twin_bias = (torch.tensor(0.5, device=device, requires_grad=True) for _ in range(2))
    groups = [{"params": table.parameters()} for table in model[:3]]
    groups.append({"params": [*model[3].parameters(), bias], "weight_decay": 0.1})
    ours = optim.SelectiveAdam(
        groups, 0.01, eps=1e-12, decoupled_weight_decay=True, max_grad_norm=0.1
    )
    tables, dense = list(twin[:3].parameters()), [*twin[3].parameters(), twin_bias]
    theirs = [
        torch.optim.SparseAdam(tables, 0.01, eps=1e-12),
        torch.optim.AdamW(dense, 0.01, eps=1e-12, weight_decay=0.1),
    ]
    for _ in range(6):
        ids, mask = torch.randint(13, (3, 30), device=device), torch.rand(13, device=device) < 0.5
        for own, offset in ((model, bias), (twin, twin_bias)):
            own.zero_grad()
            offset.grad = None
            (
                own[3](sum(table(i) for table, i in zip(own, ids))) + offset
            ).square().mean().backward()
        grads = [p.grad.to_dense() for p in (*tables, *dense)]
        grads[2][~mask] = 0
        norm = torch.cat([grad.flatten() for grad in grads]).norm()
        for param, grad in zip((*tables, *dense), grads):
            param.grad = grad * 0.1 / (norm + 1e-6)
        for param in tables:
            param.grad = param.grad.to_sparse(1)
        tables[2].grad = torch.sparse_coo_tensor(
            mask.nonzero().T, tables[2].grad.to_dense()[mask], (13, 8), check_invariants=True
        )
        ours.step([None, None, mask, True])
        for optimizer in theirs:
            optimizer.step()
        assert norm > 0.1
        assert_close(ours.grad_norm, norm)
    assert_close([*model.parameters(), bias], [*twin.parameters(), twin_bias])


@pytest.mark.parametrize(
    ("masks", "message"),
    [([None], "an entry for each of 2 groups"), ([None, False], "expected a tensor or None"),
     ([True, torch.ones(3)], r"mask: expected shape \[5\]")],
    ids=str,
)  # fmt: skip
def test_bad_masks_for_groups_are_refused(masks, message):
    params = make_params("cpu", shapes=[(3, 2), (5, 2)])
    optimizer, before = optim.SelectiveAdam([{"params": [p]} for p in params]), twins(params)
    set_grads(params)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        optimizer.step(masks)
    assert_same_bits(params, before)


def test_sparse_gaussian_adam_passes_precision_on(device):
    params = make_params(device, BF16, [(9, 3)])
    options = {**PRECISIONS["master_bfloat16"], "second_moment": "per_row", "seed": 4}
    compat = optim.compat.SparseGaussianAdam(params, 0.1, 1e-15, **options)
    plain = optim.SelectiveAdam(twins(params), 0.1, eps=1e-15, bias_correction="none", **options)
    set_grads(params, params_of(plain))
    compat.step(torch.arange(9, device=device) % 2, 9)
    plain.step(torch.arange(9, device=device) % 2)
    assert_same_bits(snapshot(compat), snapshot(plain))
