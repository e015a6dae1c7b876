"""An optimizer loads what it saved, converts what it is asked to, and refuses the rest."""

import copy
import inspect
import pickle
from collections import deque

import pytest
import references
import torch
from omegaconf import OmegaConf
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
    snapshot,
    through_a_file,
    train,
    twins,
)
from table import ALL, BY_LABEL, CLASSES, DENSE, each, each_format
from torch.optim.lr_scheduler import OneCycleLR

from benchmarks.peers import timm_module

WITH_MOMENTS = [row for row in DENSE if row.moments]


def trained(row, device, dtype=BF16, **options):
    optimizer = row(make_params(device, dtype, ROWS), **{"lr": 0.01, **options})
    train(optimizer, steps=3)
    return optimizer


def resumed(original, make, **options):
    optimizer = make(twins(params_of(original)), **options)
    optimizer.load_state_dict(through_a_file(original.state_dict()))
    return optimizer


def assert_go_on_alike(original, other):
    train(original, other)
    assert_same_bits(snapshot(other), snapshot(original))


@each_format(ALL)
def test_an_optimizer_with_defaults_takes_the_options_of_a_file(device, row, dtype, options):
    extra = {} if row.by_rows else {"max_grad_norm": 1.0, "ema_decay": 0.9, "maximize": True}
    original = trained(row, device, dtype, seed=3, weight_decay=0.1, **options, **extra)
    needs_rate = inspect.signature(row.cls).parameters["lr"].default is inspect.Parameter.empty
    other = resumed(original, row.cls, **({"lr": 5.0} if needs_rate else {}))
    assert_same_bits(snapshot(other), snapshot(original))
    assert_go_on_alike(original, other)


@each(ALL)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_copies_continue_bit_for_bit(device, row, duplicate):
    options = PRECISIONS["master_int8"]
    original = trained(row, device, fused=True, **options)
    other = duplicate(original)
    assert other._step_supports_amp_scaling
    assert_go_on_alike(original, other)
    assert_go_on_alike(original, resumed(other, row))


@each(ALL)
def test_two_optimizers_never_share_a_state_and_hooks_run(device, row):
    source = trained(row, device)
    before, target, events = snapshot(source), row(twins(params_of(source))), []
    target.register_load_state_dict_pre_hook(lambda _, saved: events.append(sorted(saved)))
    target.register_load_state_dict_post_hook(lambda own: events.append(len(own.state)))
    target.load_state_dict(source.state_dict())
    train(target)
    assert events == [["param_groups", "state"], 3]
    assert_same_bits(snapshot(source), before)


@each(DENSE)
@pytest.mark.parametrize("option", ["float32_states", "master_int8"])
def test_a_checkpoint_that_is_kept_can_be_loaded_again(device, row, option):
    source = trained(row, device, **PRECISIONS[option])
    saved, before = copy.deepcopy(source.state_dict()), through_a_file(source.state_dict())
    first = row(twins(params_of(source)))
    first.load_state_dict(saved)
    train(first)
    assert_same_bits(saved, before)


@each(DENSE)
def test_a_rollback_takes_back_what_the_run_turned_on_since(device, row):
    optimizer = trained(row, device, skip_nonfinite=True)
    twin, saved = copy.deepcopy(optimizer), through_a_file(optimizer.state_dict())
    optimizer.param_groups[0].update(max_grad_norm=1.0, ema_decay=0.5, state_dtype=torch.int8, lr=0)
    train(optimizer)
    with torch.no_grad():
        torch._foreach_copy_(params_of(optimizer), params_of(twin))
    optimizer.load_state_dict(saved)
    assert_go_on_alike(twin, optimizer)


@each(DENSE)
@pytest.mark.parametrize("options", [{}, PRECISIONS["master"]], ids=str)
def test_saving_while_the_model_is_in_float32_changes_nothing(device, row, options):
    optimizer = trained(row, device, **options)
    twin, model = copy.deepcopy(optimizer), torch.nn.ParameterList(params_of(optimizer))
    model.float()
    saved = through_a_file(optimizer.state_dict())
    early = row(twins(model))
    early.load_state_dict(saved)
    model.bfloat16()
    torch.nn.ParameterList(params_of(early)).bfloat16()
    assert_same_bits(exact_weights(early), exact_weights(twin))
    assert_go_on_alike(twin, optimizer)


def test_a_programs_own_values_in_a_group_keep_their_types():
    values = {"dtype": BF16, "size": torch.Size([2]), "queue": deque([1], 4), "range": range(3)}
    optimizer = optim.AdamW([{"params": make_params("cpu"), **values}])
    optimizer.load_state_dict(optimizer.state_dict())
    assert {key: repr(optimizer.param_groups[0][key]) for key in values} == {
        key: repr(value) for key, value in values.items()
    }


def test_a_master_checkpoint_comes_back_from_torch_in_float32(device):
    ours = trained(optim.AdamW, device, master_weights=True)
    theirs = resumed(ours, lambda _: torch.optim.AdamW(exact_weights(ours)))
    back = resumed(theirs, optim.AdamW)
    train(theirs, back)
    assert_close(params_of(back), params_of(theirs))


def peak_bytes(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.cuda
@each(WITH_MOMENTS)
@pytest.mark.parametrize("option", ["master", "master_int8"])
@pytest.mark.parametrize("into", ["a new optimizer", "itself"])
def test_loading_makes_no_second_copy_on_the_gpu(row, option, into):
    params = make_params("cuda", BF16, [(64, 1024)] * 30)
    optimizer = row(params, **PRECISIONS[option])
    train(optimizer, steps=1)
    saved = optimizer.state_dict()
    if into == "a new optimizer":
        saved, optimizer = copy.deepcopy(saved), row(params, **PRECISIONS[option])
    assert 0 < peak_bytes(lambda: optimizer.load_state_dict(saved)) <= 4 * 64 * 1024


@each(WITH_MOMENTS)
@pytest.mark.parametrize("option", ["float32_states", "master_bfloat16", "int8"])
@pytest.mark.parametrize("source_dtype", [None, torch.int8], ids=str)
def test_states_are_converted_to_the_precision_asked_for(device, row, option, source_dtype):
    source = row(make_params(device), state_dtype=source_dtype)
    train(source, steps=20)
    target = row(twins(params_of(source), dtype=BF16), **PRECISIONS[option])
    native = row(twins(params_of(target)), **PRECISIONS[option])
    train(native, steps=1)
    target.load_state_dict(through_a_file(source.state_dict()))

    kinds = [[{k: v.dtype for k, v in e.items()} for e in snapshot(o)[1]] for o in (target, native)]
    assert kinds[0] == kinds[1]
    for key in row.moments:
        assert relative_error(*(references.moments(o, key) for o in (target, source))) < 0.01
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


@each(ALL)
def test_a_wrappers_entries_are_carried_untouched(device, row):
    original = trained(row, device)
    extras = {"slow": torch.tensor([1, 2], dtype=torch.int16), "count": 3, "nested": {"a": [1.5]}}
    original.state[params_of(original)[1]].update(extras)
    original.state["wrapper"] = {"calls": 7}
    other = resumed(original, row)
    assert_go_on_alike(original, other)
    assert other.state["wrapper"] == {"calls": 7}


@each(ALL)
def test_timms_lookahead_resumes(device, row):
    def wrapped(params):
        return timm_module("lookahead").Lookahead(row(params, lr=0.01), k=2)

    original = wrapped(make_params(device, shapes=ROWS))
    train(original, steps=3)
    other = resumed(original, wrapped)
    train(original, other)
    assert_same_bits(params_of(other), params_of(original))


@pytest.mark.parametrize(
    "key", ["state1", "__bnb_optimizer_quant_state__", "momentum_buffer::quantized"]
)
def test_sgd_does_not_drop_the_momentum_of_bitsandbytes_or_flashoptim(key):
    checkpoint = torch.optim.SGD(make_params("cpu", shapes=[(3,)]), momentum=0.9).state_dict()
    checkpoint["state"][0] = {"step": 5, key: torch.ones(3)}
    with pytest.raises(ValueError, match=f"{key}.*another optimizer"):
        optim.SGD(make_params("cpu", shapes=[(3,)]), momentum=0.9).load_state_dict(checkpoint)


@each(CLASSES)
def test_a_rate_that_a_scheduler_left_below_zero_loads(row):
    original = row(make_params("cpu", shapes=ROWS))
    schedule = OneCycleLR(original, 0.1, 10, anneal_strategy="linear", cycle_momentum=False)
    for _ in range(10):
        train(original, steps=1)
        schedule.step()
    assert original.param_groups[0]["lr"] < 0
    assert_go_on_alike(original, resumed(original, row))


@each(CLASSES)
def test_a_configs_containers_are_saved_as_plain_values(row):
    original = trained(row, "cpu")
    group = original.param_groups[0]
    betas = {"betas": group["betas"]} if "betas" in group else {}
    group.update(OmegaConf.create({**betas, "tags": {"a": [1]}}))
    assert_go_on_alike(original, resumed(original, row))


@each(WITH_MOMENTS)
@pytest.mark.parametrize("steps_since", [0, 2])
@pytest.mark.parametrize(
    ("built", "changed"),
    [
        ({}, {"state_dtype": torch.int8}),
        ({"state_dtype": torch.int8}, {"state_dtype": torch.float32}),
        ({"state_dtype": torch.float32}, {"state_dtype": None}),
        ({"master_weights": True}, {"master_weights": False}),
        ({"max_grad_norm": 1.0, "ema_decay": 0.9}, {"max_grad_norm": None, "ema_decay": None}),
    ],
    ids=str,
)
def test_options_that_changed_in_mid_run_resume(device, row, built, changed, steps_since):
    original = trained(row, device, **built)
    original.param_groups[0].update(changed)
    train(original, steps=steps_since)
    other = resumed(original, row)
    assert_go_on_alike(original, other)
    assert_go_on_alike(original, resumed(other, row))


@each(ALL)
@pytest.mark.parametrize("widened", [slice(None), slice(1, 2)], ids=["all", "one"])
def test_bfloat16_states_that_densification_made_float32_resume(device, row, widened):
    original, keys = trained(row, device), row.moments
    for entry in list(original.state.values())[widened]:
        entry.update({key: entry[key].float() for key in keys})
    train(original, steps=1)
    assert_go_on_alike(original, resumed(original, row))


@each(ALL)
def test_float32_states_that_no_option_names_are_named_by_a_checkpoint(device, row):
    original = trained(row, device)
    for entry in original.state.values():
        entry.update({key: entry[key].float() for key in row.moments})
    original.state.pop(params_of(original)[0])
    other = resumed(original, row)
    train(other, steps=1)
    assert all(e[key].dtype == torch.float32 for e in other.state.values() for key in row.moments)


@each(DENSE)
def test_what_the_constructor_turned_on_stays_on(device, row):
    options = {"max_grad_norm": 2.0, "skip_nonfinite": True, "ema_decay": 0.5}
    other = resumed(trained(row, device), row, **options)
    assert options.items() <= other.param_groups[0].items()
    before = twins(params_of(other))
    train(other, steps=1, scale=torch.inf)
    assert_same_bits(params_of(other), before)


def last(saved):
    return saved["state"][2]


def spoil(key, change):
    return lambda saved: last(saved).update({key: change(last(saved)[key])})


DAMAGE = {
    "no groups": (lambda s: s.pop("param_groups"), "param_groups"),
    "more groups": (lambda s: s["param_groups"].append({}), "number of parameter groups"),
    "fewer parameters": (
        lambda s: s["param_groups"][0]["params"].pop(),
        "expected a state's key in a group, got 2",
    ),
    "no betas": (lambda s: s["param_groups"][0].pop("betas"), "betas"),
    "nan lr": (lambda s: s["param_groups"][0].update(lr=torch.nan), "learning rate"),
    "newer format": (
        lambda s: s["param_groups"][0].update(format_version=4),
        "format_version: expected 1 to 3, got 4",
    ),
    "no format": (lambda s: s["param_groups"][0].pop("format_version"), "format_version"),
    "missing codes": (lambda s: last(s).pop("exp_avg_sq_codes"), "parameter 2.*exp_avg_sq"),
    "missing scales": (lambda s: last(s).pop("exp_avg_scale"), "exp_avg_scale"),
    "missing layout": (lambda s: last(s).pop("block_layout"), "block_layout"),
    "another optimizer's state": (lambda s: last(s).update(mu_product=1.0), "mu_product"),
    "shape": (spoil("exp_avg_codes", torch.t), r"\[700, 3\], got \[3, 700\]"),
    "cast codes": (spoil("exp_avg_codes", torch.Tensor.float), "int8, got torch.float32"),
    "cast scales": (spoil("exp_avg_scale", torch.Tensor.bfloat16), "exp_avg_scale"),
    "pruned scales": (spoil("exp_avg_scale", lambda t: t[::2]), "exp_avg_scale"),
    "negative scales": (spoil("exp_avg_sq_scale", torch.neg), "negative"),
    "cast residual": (spoil("residual", torch.Tensor.bfloat16), "residual"),
    "nan step": (spoil("step", lambda t: t * torch.nan), "step"),
    "another layout": (spoil("block_layout", torch.zeros_like), "block_layout"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_refused_checkpoint_leaves_the_old_state(device, damage):
    optimizer, source = (trained(optim.AdamW, device, **PRECISIONS["master_int8"]) for _ in "ab")
    saved = through_a_file(source.state_dict())
    saved["param_groups"][0]["eps"] = 0.5
    DAMAGE[damage][0](saved)
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=DAMAGE[damage][1]):
        optimizer.load_state_dict(saved)
    assert_same_bits(optimizer.state_dict(), before)
    train(optimizer, steps=1)


@each([row for row in ALL if "exp_avg_sq" in row.moments])
def test_a_negative_second_moment_never_loads(device, row):
    saved = through_a_file(trained(row, device).state_dict())
    last(saved)["exp_avg_sq"][-1, -1] = -1e-9
    with pytest.raises(ValueError, match="exp_avg_sq: expected no negative"):
        row(make_params(device, BF16, ROWS)).load_state_dict(saved)


OTHERS = {
    **{name: getattr(torch.optim, name) for name in ("RMSprop", "NAdam", "Adamax", "Adagrad")},
    **{label: BY_LABEL[label] for label in ("AdamW", "Adan", "Lion", "MomentumSGD")},
}


@pytest.mark.parametrize(
    ("row", "source"),
    [
        (row, source)
        for row in CLASSES
        for source in OTHERS
        if row.label not in source and not (source == "AdamW" and "Adam" in row.label)
    ],
    ids=str,
)
def test_checkpoints_of_other_optimizers_are_refused(row, source):
    params = make_params("cpu", shapes=ROWS)
    other, optimizer = OTHERS[source](params), row(params)
    train(other, steps=1)
    with pytest.raises(ValueError, match="checkpoint"):
        optimizer.load_state_dict(other.state_dict())
