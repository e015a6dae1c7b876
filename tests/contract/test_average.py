"""`ema_decay`, `ema_state_dict` and `ema_weights`."""

import contextlib
import copy
import pickle

import pytest
import torch
from support import (
    BF16,
    ROWS,
    assert_close,
    assert_same_bits,
    exact_weights,
    make_params,
    optim,
    params_of,
    relative_error,
    set_grads,
    snapshot,
    through_a_file,
    train,
    twins,
)
from table import DENSE, each, each_format
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn


def averages(optimizer):
    return [optimizer.state[p]["ema"] for p in params_of(optimizer)]


def averaged_model(params, decay):
    """torch's average in float32. Its first update is a copy."""
    model = nn.ParameterList(twins(params, dtype=torch.float32))
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay))
    averaged.update_parameters(model)
    return averaged


@each_format(DENSE)
def test_the_average_follows_torchs_and_changes_nothing_else(device, row, dtype, options):
    optimizer = row(make_params(device, dtype), lr=0.05, ema_decay=0.8, ema_warmup=False, **options)
    plain = row(twins(params_of(optimizer)), lr=0.05, **options)
    reference = averaged_model(params_of(plain), 0.8)
    for _ in range(5):
        train(optimizer, plain, steps=1)
        reference.update_parameters(nn.ParameterList(exact_weights(plain)))
    assert {average.dtype for average in averages(optimizer)} == {torch.float32}
    assert_close(averages(optimizer), list(reference.parameters()), 1e-6)
    weights, states = snapshot(optimizer)
    without = [{key: value for key, value in own.items() if key != "ema"} for own in states]
    assert_same_bits((weights, without), snapshot(plain))


def test_a_slow_average_of_master_weights_moves_as_far_as_float32s(device):
    ours = [torch.ones(256, dtype=BF16, device=device)]
    theirs = twins(ours, dtype=torch.float32)
    optimizer = optim.AdamW(ours, master_weights=True, ema_decay=0.999, ema_warmup=False)
    stepper, reference = torch.optim.AdamW(theirs), averaged_model(theirs, 0.999)
    ours[0].grad, theirs[0].grad = torch.ones_like(ours[0]), torch.ones_like(theirs[0])
    for _ in range(1000):
        optimizer.step()
        stepper.step()
        reference.update_parameters(nn.ParameterList(theirs))
    moved = [1 - average for average in (*averages(optimizer), *reference.parameters())]
    assert moved[1].min() > 0.3
    assert relative_error(moved[:1], moved[1:]) < 1e-4


@each(DENSE)
def test_the_decay_is_read_at_every_step(device, row):
    optimizer = row(make_params(device, shapes=ROWS), lr=0.1, ema_warmup=False)
    train(optimizer, steps=2)
    expected = exact_weights(optimizer)
    for decay in (0.5, 1.0, 0.0, torch.tensor(0.25, device=device), None):
        optimizer.param_groups[0]["ema_decay"] = decay
        train(optimizer, steps=1)
        if decay is not None:
            expected = [decay * e + (1 - decay) * p for e, p in zip(expected, params_of(optimizer))]
        assert_close(averages(optimizer), expected, 1e-6)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_weights_have_a_complex_average(device, dtype):
    params = make_params(device, dtype, ROWS)
    before, optimizer = twins(params), optim.AdamW(params, lr=0.1, ema_decay=0.5, ema_warmup=False)
    train(optimizer, steps=1)
    assert_close(averages(optimizer), [(a + b) / 2 for a, b in zip(before, params)], 1e-6)


def small_model(device, dtype):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)).to(device, dtype)
    model[2].bias.requires_grad_(False)
    return model


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


@each_format(DENSE, lambda dtype, options: options in ({}, {"master_weights": True}))
def test_the_model_holds_its_averages_inside_and_its_own_bits_afterwards(
    device, row, dtype, options
):
    model = small_model(device, dtype)
    optimizer = row(trainable(model), lr=0.1, ema_decay=0.9, **options)
    assert_close(optimizer.ema_state_dict(model), dict(model.state_dict()), 1e-7)
    train(optimizer)
    exported, before = optimizer.ema_state_dict(model), snapshot(optimizer)
    names = [name for name, p in model.named_parameters() if p.requires_grad]
    assert_same_bits(exported, {**model.state_dict(), **dict(zip(names, averages(optimizer)))})
    expected = copy.deepcopy(model)
    expected.load_state_dict(exported)

    with pytest.raises(ZeroDivisionError), optimizer.ema_weights():
        assert_same_bits(model.state_dict(), expected.state_dict())
        with pytest.raises(RuntimeError, match="ema_weights"):
            optimizer.step()
        raise ZeroDivisionError
    exported[names[0]].zero_()
    assert_same_bits(snapshot(optimizer), before)
    train(optimizer, steps=1)


def test_a_graph_from_before_the_averages_is_refused_by_autograd(device):
    (param,) = make_params(device, shapes=[(5,)])
    optimizer = optim.AdamW([param], ema_decay=0.9)
    train(optimizer)
    loss = param.square().sum()
    with optimizer.ema_weights(), pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_autocast_does_not_keep_the_other_weights(device):
    model, batch = nn.Linear(4, 4, device=device), torch.randn(4, device=device)
    optimizer = optim.AdamW(model.parameters(), lr=1.0, ema_decay=1.0, ema_warmup=False)
    with torch.autocast(device):
        first = model(batch)
    train(optimizer)
    with torch.autocast(device):
        trained = model(batch)
        with optimizer.ema_weights():
            assert_same_bits(model(batch), first)
        assert_same_bits(model(batch), trained)


def test_a_model_without_the_optimizers_parameters_is_refused():
    model = small_model("cpu", torch.float32)
    with pytest.raises(ValueError, match="this optimizer's parameters"):
        optim.AdamW(trainable(model), ema_decay=0.9).ema_state_dict(copy.deepcopy(model))


def test_a_load_inside_ema_weights_is_refused(device):
    optimizer = optim.AdamW(make_params(device, BF16, ROWS), ema_decay=0.9, master_weights=True)
    train(optimizer)
    saved = through_a_file(optimizer.state_dict())
    with optimizer.ema_weights(), pytest.raises(RuntimeError, match="ema_weights"):
        optimizer.load_state_dict(saved)


def test_without_a_decay_there_is_no_average():
    model = small_model("cpu", torch.float32)
    optimizer = optim.AdamW(trainable(model))
    train(optimizer, steps=1)
    with pytest.raises(ValueError, match="ema_decay"):
        optimizer.ema_state_dict(model)
    with pytest.raises(ValueError, match="ema_decay"), optimizer.ema_weights():
        pass


@each(DENSE)
def test_an_average_that_a_checkpoint_lacks_starts_from_the_loaded_weights(device, row):
    source = row(make_params(device, shapes=ROWS), lr=0.1)
    train(source)
    resumed = row(make_params(device, shapes=ROWS), ema_decay=0.5, ema_warmup=False)
    resumed.load_state_dict(through_a_file(source.state_dict()))
    for param, weight in zip(params_of(resumed), params_of(source)):
        param.data.copy_(weight)
    train(resumed, steps=1)
    expected = [(a + b) / 2 for a, b in zip(params_of(source), params_of(resumed))]
    assert_close(averages(resumed), expected, 1e-6)


@pytest.mark.callers
@each(DENSE)
@pytest.mark.parametrize("decay", [0.9999, 0.5])
def test_by_default_it_warms_up_as_diffusers_does(device, row, decay):
    from diffusers.training_utils import EMAModel

    params = make_params(device, shapes=ROWS)
    optimizer, reference = row(params, lr=0.05, ema_decay=decay), EMAModel(params, decay=decay)
    for _ in range(30):
        train(optimizer, steps=1)
        reference.step(params)
        assert_close(averages(optimizer), reference.shadow_params, 1e-6)


def freeze_one(optimizer, step, steps=3):
    """The first parameter gets no gradient. Gives what its average must be afterwards."""
    frozen, *others = params_of(optimizer)
    frozen.requires_grad_(False).grad = None
    weight, before = exact_weights(optimizer)[0], snapshot(optimizer)
    for _ in range(steps):
        set_grads(others)
        step()
    after = snapshot(optimizer)
    average = before[1][0].pop("ema").to(weight.device)
    del after[1][0]["ema"]
    assert_same_bits([own[0] for own in after], [own[0] for own in before])
    assert (average - weight).abs().max() > 1e-3
    return weight + 0.8**steps * (average - weight)


def averaging(row, params, **options):
    optimizer = row(params, lr=0.05, ema_decay=0.8, ema_warmup=False, **options)
    train(optimizer, steps=2)
    return optimizer


@each_format(DENSE)
def test_the_average_of_a_parameter_without_a_gradient_goes_on(device, row, dtype, options):
    params = make_params(device, dtype, [(6, 5, 4, 3), (33, 5)])
    params[0].data = params[0].data.contiguous(memory_format=torch.channels_last)
    optimizer = averaging(row, params, max_grad_norm=100.0, **options)
    expected = freeze_one(optimizer, optimizer.step)
    assert_close(averages(optimizer)[0], expected, 1e-6)


@pytest.mark.parametrize("way", ["offloaded", "in backward", "under a mode", "compiled"])
def test_it_goes_on_however_the_step_is_taken(device, way):
    model = nn.ParameterList(make_params(device, BF16, [(600, 250), (33, 5)]))
    optimizer = averaging(optim.AdamW, list(model), master_weights=True, offload=way == "offloaded")

    def step():
        if way == "in backward":
            model[1].grad = None
            model[1].sum().backward()
        with torch.device("cpu") if way == "under a mode" else contextlib.nullcontext():
            optimizer.step()

    if way == "in backward":
        optimizer.step_in_backward(model, max_param_grad_norm=None)
    torch.compiler.reset()
    compiled = torch.compile(optimizer.step, backend="aot_eager")
    expected = freeze_one(optimizer, compiled if way == "compiled" else step)
    assert_close(averages(optimizer)[0], expected, 1e-6)


def test_a_skipped_step_moves_no_average(device):
    optimizer = averaging(optim.AdamW, make_params(device, shapes=ROWS), skip_nonfinite=True)
    set_grads(params_of(optimizer), scale=torch.nan)
    params_of(optimizer)[0].grad, before = None, snapshot(optimizer)
    optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.parametrize("loader", ["the model's", "load_master_state_dict"])
def test_it_forgets_weights_that_were_replaced_after_the_state_was_made(device, loader):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = nn.Linear(8, 8, device=device)
    optimizer = optim.AdamW(model.parameters(), lr=1e-6, ema_decay=0.9999)
    get_optimizer_state_dict(model, optimizer)
    pretrained = {name: value + 1 for name, value in model.state_dict().items()}
    if loader == "load_master_state_dict":
        optimizer.load_master_state_dict(model, pretrained)
    else:
        model.load_state_dict(pretrained)
        train(optimizer, steps=20)
    assert_close(optimizer.ema_state_dict(model), pretrained, 1e-4)


@pytest.mark.parametrize("save", [lambda own: own.state_dict(), pickle.dumps])
def test_a_checkpoint_inside_ema_weights_is_refused(device, save):
    optimizer = averaging(optim.AdamW, make_params(device, shapes=ROWS))
    with optimizer.ema_weights(), pytest.raises(RuntimeError, match="lose the trained weights"):
        save(optimizer)


def test_given_the_model_its_buffers_come_back_after_update_bn(device):
    model = small_model(device, torch.float32)
    model.register_buffer("replaced", torch.zeros(2, device=device))
    optimizer = averaging(optim.AdamW, trainable(model))
    before, batches = copy.deepcopy(model.state_dict()), torch.randn(3, 16, 4, device=device)
    expected = copy.deepcopy(model)
    expected.load_state_dict(optimizer.ema_state_dict(model))
    update_bn(batches, expected)
    with optimizer.ema_weights(model):
        update_bn(batches, model)
        assert_same_bits(optimizer.ema_state_dict(model), dict(expected.state_dict()))
        model.replaced = model.replaced + 1
    assert_same_bits(model.state_dict(), before)


@pytest.mark.parametrize("warms_up", [False, True])
def test_a_checkpoint_brings_its_warm_up(device, warms_up):
    source = optim.AdamW(make_params(device, shapes=ROWS), ema_decay=0.9, ema_warmup=warms_up)
    train(source)
    resumed = optim.AdamW(twins(params_of(source)), ema_warmup=not warms_up)
    resumed.load_state_dict(through_a_file(source.state_dict()))
    train(source, resumed)
    assert_same_bits(snapshot(resumed), snapshot(source))


def test_an_export_keeps_the_statistics_that_were_taken_on_the_averages(device):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).to(device)
    optimizer = optim.AdamW(model.parameters(), ema_decay=0.5)
    train(optimizer)
    with optimizer.ema_weights(model):
        torch.optim.swa_utils.update_bn([30 * torch.randn(16, 4, device=device)], model)
        exported, expected = optimizer.ema_state_dict(model), model[1].running_var.clone()
    assert_same_bits(exported["1.running_var"], expected)
    assert not torch.equal(model[1].running_var, expected)
