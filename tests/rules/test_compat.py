import copy
from collections import defaultdict

import pytest
import references
import torch
from support import (
    assert_close,
    assert_same_bits,
    make_params,
    optim,
    randn,
    set_grads,
    snapshot,
    twins,
)

from benchmarks.peers import timm_adan

compat = optim.compat
BETAS = (0.98, 0.92, 0.99)


def adan_numbers(step, no_prox, scale):
    b1, b2, b3 = BETAS
    return (
        *BETAS,
        1 - b1**step,
        1 - b2**step,
        (1 - b3**step) ** 0.5,
        0.01,
        0.1,
        1e-8,
        no_prox,
        scale,
    )


@pytest.mark.parametrize("no_prox", [False, True])
@pytest.mark.parametrize("form", ["single", "multi", "multi with a tensor factor"])
def test_adan_called_as_sail_sg_calls_it(device, form, no_prox):
    params = make_params(device)
    reference = timm_adan()(
        twins(params), lr=0.01, weight_decay=0.1, no_prox=no_prox, foreach=False
    )
    expected = reference.param_groups[0]["params"]
    states = [[torch.zeros_like(p) for p in params] for _ in range(3)]
    for step in range(1, 9):
        set_grads(params, expected)
        for param in expected:
            param.grad *= 0.3
        reference.step()
        if step == 1:
            pre_grads = [-p.grad for p in expected]
        lists = [params, [p.grad for p in params], *states, pre_grads]
        if form == "single":
            for p, *others in zip(*lists):
                compat.adan_single_tensor(
                    p.data, p.data, *others, *adan_numbers(step, no_prox, 0.3)
                )
        else:
            factor = 0.3 if form == "multi" else torch.tensor(0.3, device=device)
            compat.adan_multi_tensor(
                2048, torch.zeros(1), lists, *adan_numbers(step, no_prox, factor)
            )
        assert_close([p.grad for p in params], [p.grad for p in expected])
        assert_same_bits(pre_grads, [-p.grad for p in params])
    assert_close(params, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("copies", [False, True])
def test_adan_on_a_float32_weight_beside_16_bit_tensors(device, dtype, copies):
    p, (g, *states) = (
        randn(5123, device),
        [(randn(5123).abs() + 0.1).to(device, dtype) for _ in range(5)],
    )
    p_copy = torch.zeros(5123 * copies, dtype=dtype, device=device)
    # The adapter has no special first step, so the reference takes its second.
    exact = references.adan(
        *map(references.wide, (p, g)),
        list(map(references.wide, states)),
        2,
        lr=0.01,
        betas=BETAS,
        eps=1e-8,
        weight_decay=0.1,
    )
    compat.adan_single_tensor(p, p_copy, g, *states, *adan_numbers(2, False, 1.0))
    for actual, expected in zip([p, *states], exact):
        references.assert_rounded_once(actual, expected, stochastic=True)
    assert_same_bits(p_copy, p.to(dtype)[: len(p_copy)])


def test_a_bad_p_copy_is_refused_before_the_step(device):
    tensors = [torch.ones(8, device=device) for _ in range(6)]
    for p_copy in (torch.ones(7, device=device), torch.ones(1, device=device).expand(8)):
        with pytest.raises(ValueError, match="p_copy"):
            compat.adan_single_tensor(
                tensors[0], p_copy, *tensors[1:], *adan_numbers(1, False, 0.5)
            )
    assert torch.stack(tensors).eq(1).all()


@pytest.mark.parametrize("name", ["adam", "fused_adam", "single_tensor_adam"])
def test_easyvolcap(device, name):
    lists = name == "single_tensor_adam"
    p, *states = [randn(999, device).abs() + 0.1 for _ in range(4 if lists else 3)]
    g, step = randn(999, device).relu(), torch.tensor(4.0)
    numbers = {"lr": 0.01, "eps": 1e-8, "weight_decay": 0.1 * lists}
    exact = references.adam(
        references.wide(p),
        references.wide(-g / 4 if lists else g),
        list(map(references.wide, states)),
        5,
        betas=(0.9, 0.99),
        decoupled=False,
        skip_zero=name != "adam",
        **numbers,
    )
    if lists:
        for found_inf in (1.0, 0.0):
            compat.single_tensor_adam(
                [p],
                [g],
                *([s] for s in states),
                [step],
                torch.tensor(4.0),
                torch.tensor(found_inf),
                amsgrad=True,
                has_complex=False,
                beta1=0.9,
                beta2=0.99,
                maximize=True,
                capturable=False,
                differentiable=False,
                **numbers,
            )
    else:
        getattr(compat, name)(p, g, *states, step, 0.9, 0.99, 0.01, 1e-8)
    assert_close([p, *states], exact)
    assert step == 5


@pytest.mark.parametrize("holder", [dict, lambda: defaultdict(dict)])
def test_motif(device, holder):
    params, state = make_params(device), holder()
    expected = twins(params)
    reference = torch.optim.AdamW(
        expected, lr=0.01, betas=(0.9, 0.95), eps=1e-6, weight_decay=0.1, foreach=False
    )
    group = {
        "params": params,
        "lr": 0.01,
        "adamw_betas": (0.9, 0.95),
        "adamw_eps": 1e-6,
        "weight_decay": 0.1,
    }
    for step in range(6):
        set_grads(params, expected)
        params[step].grad = expected[step].grad = None
        if step == 3:
            for entry in state.values():
                entry.update(copy.deepcopy(entry), step=int(entry["step"]))
        if step % 2:
            compat.step_adamw(state, group)
        else:
            compat.step_adamw_params(state, params, {**group, "params": []})
        reference.step()
    assert_close(params, expected)
    for param, twin in zip(params, expected):
        ours, theirs = state[param], reference.state[twin]
        assert_close([ours["step"], ours["moment1"], ours["moment2"]], list(theirs.values()))


def test_sparse_gaussian_adam(device):
    (param,) = make_params(device, shapes=[(50, 15, 3)])
    optimizer = compat.SparseGaussianAdam(
        [{"params": [param], "lr": 0.01, "name": "f_rest"}], lr=0.0, eps=1e-15
    )
    exact = [references.wide(param), *torch.zeros(2, *param.shape, dtype=torch.float64)]
    for _ in range(4):
        set_grads([param])
        visible = torch.rand(50) < 0.5
        exact = references.selective(
            exact[0],
            references.wide(param.grad),
            exact[1:],
            1,
            visible,
            lr=0.01,
            betas=(0.9, 0.999),
            eps=1e-15,
            weight_decay=0,
            corrected=False,
        )
        optimizer.step(visible.to(device), 50)
    assert_close(param, exact[0])
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="expected 49 elements, got 50"):
        optimizer.step(visible, 49)
    assert_same_bits(snapshot(optimizer), before)
