import copy
import pickle

import pytest
import references
import torch
from support import (
    PRECISIONS,
    ROOT,
    assert_close,
    assert_same_bits,
    make_params,
    optim,
    params_of,
    randn,
    snapshot,
    through_a_file,
    train,
    twins,
)

from benchmarks.peers import timm_adan

BF16 = torch.bfloat16
ROWS = [(7,), (33, 5), (700, 3)]
CASES = {
    "AdamW": (
        "AdamW",
        {"amsgrad": True, "max_grad_norm": 1.0, "skip_nonfinite": True, "fused": True},
    ),
    "Adam": ("Adam", {"weight_decay": 0.1, "skip_zero_grads": True, "maximize": True}),
    "Adan": ("Adan", {"max_grad_norm": 1.0, "no_prox": True, "weight_decay": 0.1}),
    "per_row": (
        "SelectiveAdam",
        {"bias_correction": "per_row", "rounding": "stochastic", "seed": 5},
    ),
    "Adan_int8": ("Adan", PRECISIONS["master_int8"]),
    "amsgrad_int8": ("AdamW", {"amsgrad": True, **PRECISIONS["int8"]}),
    **{option: ("AdamW", {**options, "seed": 3}) for option, options in PRECISIONS.items()},
}


def trained(case, device, dtype=BF16, shapes=ROWS):
    name, options = CASES[case]
    optimizer = getattr(optim, name)(make_params(device, dtype, shapes), lr=0.01, **options)
    train(optimizer, steps=3)
    return optimizer


def leaves(value):
    if isinstance(value, (dict, list, tuple)):
        return [
            leaf
            for item in (value.values() if isinstance(value, dict) else value)
            for leaf in leaves(item)
        ]
    return [value]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("repeats_options", [False, True])
def test_resuming_is_bit_for_bit(device, case, dtype, repeats_options):
    original = trained(case, device, dtype)
    saved = original.state_dict()
    assert {type(leaf) for leaf in leaves(saved)} <= {
        torch.Tensor,
        int,
        float,
        bool,
        str,
        type(None),
    }
    resumed = type(original)(
        twins(params_of(original)), **(CASES[case][1] if repeats_options else {})
    )
    resumed.load_state_dict(through_a_file(saved))
    assert_same_bits(snapshot(resumed), snapshot(original))
    assert {t.device.type for t in leaves(dict(resumed.state)) if torch.is_tensor(t)} == {device}
    train(original, resumed)
    assert_same_bits(snapshot(resumed), snapshot(original))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_copies_continue_bit_for_bit(device, case, duplicate):
    original = trained(case, device)
    other = duplicate(original)
    assert other._step_supports_amp_scaling == original._step_supports_amp_scaling
    train(original, other)
    assert_same_bits(snapshot(other), snapshot(original))


def test_a_loaded_state_is_a_copy_and_hooks_run(device):
    source = trained("AdamW", device)
    before, target, events = snapshot(source), optim.AdamW(twins(params_of(source))), []
    target.register_load_state_dict_pre_hook(lambda _, saved: events.append(sorted(saved)))
    target.register_load_state_dict_post_hook(lambda own: events.append(len(own.state)))
    target.load_state_dict(source.state_dict())
    train(target)
    assert events == [["param_groups", "state"], 3]
    assert_same_bits(snapshot(source), before)


@pytest.mark.parametrize("name", ["AdamW", "Adam"])
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("to_torch", [False, True])
def test_checkpoints_move_to_and_from_torch(device, name, fused, to_torch):
    modules = (optim, torch.optim) if to_torch else (torch.optim, optim)
    source = getattr(modules[0], name)(
        make_params(device, shapes=ROWS), lr=0.01, weight_decay=0.1, amsgrad=True, fused=fused
    )
    train(source)
    target = getattr(modules[1], name)(twins(params_of(source)))
    target.load_state_dict(through_a_file(source.state_dict()))
    train(source, target)
    assert_close(snapshot(target), snapshot(source))


@pytest.mark.parametrize("restarted", [False, True])
def test_timm_checkpoint_loads(device, restarted):
    source = timm_adan()(make_params(device), lr=0.01, weight_decay=0.1, foreach=False)
    source.restart_opt() if restarted else train(source)
    target = optim.Adan(twins(params_of(source)))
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


def moments(optimizer, key):
    entries = [optimizer.state[p] for p in params_of(optimizer)]
    values = [
        references.decode_int8(e, key) if "block_layout" in e else references.wide(e[key])
        for e in entries
    ]
    return torch.cat([value.flatten() for value in values])


@pytest.mark.parametrize("option", PRECISIONS)
@pytest.mark.parametrize("source_kind", ["torch", "ours", "int8"])
def test_checkpoints_are_converted_to_the_options_asked_for(device, option, source_kind):
    options = PRECISIONS["int8"] if source_kind == "int8" else {}
    source = (torch.optim if source_kind == "torch" else optim).AdamW(
        make_params(device), **options
    )
    train(source, steps=20)
    target = optim.AdamW(twins(params_of(source), dtype=BF16), **PRECISIONS[option])
    native = optim.AdamW(twins(params_of(target)), **PRECISIONS[option])
    train(native, steps=1)
    target.load_state_dict(through_a_file(source.state_dict()))

    kinds = [
        [{k: getattr(v, "dtype", v) for k, v in e.items()} for e in snapshot(o)[1]]
        for o in (target, native)
    ]
    assert kinds[0] == kinds[1]
    first, second = (moments(source, key) for key in ("exp_avg", "exp_avg_sq"))
    assert ((moments(target, "exp_avg") - first).abs() <= 0.03 * second.sqrt() / 0.02**0.5).all()
    torch.testing.assert_close(moments(target, "exp_avg_sq"), second, rtol=0.02, atol=0)
    train(target, steps=1)
    assert all(entry["step"] == 21 for entry in target.state.values())


@pytest.mark.parametrize("target_options", [{}, {"state_dtype": torch.float32}], ids=str)
def test_int8_blocks_survive_a_change_of_memory_format(device, target_options):
    weight = randn((4, 6, 5, 7), device).contiguous(memory_format=torch.channels_last)
    source = optim.AdamW([torch.nn.Parameter(weight)], state_dtype=torch.int8)
    train(source)
    saved = copy.deepcopy(source.state_dict())
    as_saved = optim.AdamW(twins(params_of(source)), **target_options)
    as_saved.load_state_dict(saved)
    saved["state"][0] = {
        k: v.contiguous() if torch.is_tensor(v) else v for k, v in saved["state"][0].items()
    }
    contiguous = optim.AdamW([torch.nn.Parameter(weight.contiguous())], **target_options)
    contiguous.load_state_dict(saved)
    train(source, as_saved, contiguous)
    assert_same_bits(snapshot(contiguous), snapshot(as_saved))
    assert_close(params_of(contiguous), params_of(source), 5e-4)


def test_a_tensor_lr_keeps_its_identity(device):
    lr = torch.tensor(0.5, device=device)
    optimizer = optim.AdamW([{"params": [p]} for p in make_params(device, shapes=ROWS)], lr=lr)
    saved = through_a_file(optimizer.state_dict())
    for group, value in zip(saved["param_groups"], (torch.tensor(0.25), 0.25, 0.125)):
        group["lr"] = value
    optimizer.load_state_dict(saved)
    assert [(g["lr"] is lr, g["lr"].item()) for g in optimizer.param_groups] == [
        (True, 0.25),
        (True, 0.25),
        (False, 0.125),
    ]


def last(saved):
    return saved["state"][2]


DAMAGE = {
    "no groups": (lambda s: s.pop("param_groups"), "param_groups"),
    "more groups": (lambda s: s["param_groups"].append({}), "number of parameter groups"),
    "fewer parameters": (
        lambda s: s["param_groups"][0]["params"].pop(),
        "expected 3 parameters, got 2",
    ),
    "no betas": (lambda s: s["param_groups"][0].pop("betas"), "betas"),
    "negative lr": (lambda s: s["param_groups"][0].update(lr=-1.0), "learning rate"),
    "newer format": (
        lambda s: s["param_groups"][0].update(format_version=2),
        "format_version: expected 1, got 2",
    ),
    "no format": (lambda s: s["param_groups"][0].pop("format_version"), "format_version"),
    "missing state": (lambda s: last(s).pop("exp_avg_sq"), "parameter 2.*exp_avg_sq"),
    "missing scales": (lambda s: last(s).pop("exp_avg_scale"), "exp_avg_scale"),
    "unknown state": (lambda s: last(s).update(mu_product=1.0), "mu_product"),
    "shape": (
        lambda s: last(s).update(exp_avg=last(s)["exp_avg"].t()),
        r"\[700, 3\], got \[3, 700\]",
    ),
    "cast codes": (
        lambda s: last(s).update(exp_avg=last(s)["exp_avg"].float()),
        "int8, got torch.float32",
    ),
    "cast residual": (lambda s: last(s).update(residual=last(s)["residual"].to(BF16)), "residual"),
    "nan step": (lambda s: last(s).update(step=torch.tensor(torch.nan)), "step"),
    "other sharding": (lambda s: last(s).update(block_layout="order=0,1;shards=0:2:1"), "sharding"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_refused_checkpoint_leaves_the_old_state(device, damage):
    optimizer = trained("master_int8", device)
    saved = through_a_file(trained("master_int8", device).state_dict())
    saved["param_groups"][0]["eps"] = 0.5
    DAMAGE[damage][0](saved)
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=DAMAGE[damage][1]):
        optimizer.load_state_dict(saved)
    assert_same_bits(optimizer.state_dict(), before)


@pytest.mark.parametrize("target", ["AdamW", "Adan", "SelectiveAdam"])
@pytest.mark.parametrize("source", ["SGD", "RMSprop", "NAdam", "Adamax", "Adan"])
def test_checkpoints_of_other_optimizers_are_refused(source, target):
    params = make_params("cpu", shapes=ROWS)
    other = (
        timm_adan()(params, caution=True, foreach=False)
        if source == "Adan"
        else getattr(torch.optim, source)(params)
    )
    train(other, steps=1)
    with pytest.raises(ValueError, match="checkpoint"):
        getattr(optim, target)(params).load_state_dict(other.state_dict())


@pytest.mark.parametrize("case", CASES)
def test_checkpoints_of_format_1_still_resume(device, case):
    """The file holds weights and a state_dict, a gradient, and the weights two steps on."""
    kept = torch.load(ROOT / "tests/data/format_1.pt", weights_only=True)[case]
    param = torch.nn.Parameter(kept["weight"].to(device))
    optimizer = getattr(optim, CASES[case][0])([param])
    optimizer.load_state_dict(kept["state_dict"])
    assert_same_bits(optimizer.state[param], kept["state_dict"]["state"][0])
    for _ in range(2):
        param.grad = kept["grad"].to(device)
        optimizer.step()
    assert_same_bits(param.detach(), kept["weight_after"])
