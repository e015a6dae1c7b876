"""Whatever a program does between steps, the next step is right or is refused.

The library remembers what it validated, so each edit follows steps that have filled that memory.
"""

import copy
import gc
import weakref

import pytest
import references
import torch
from support import (
    BF16,
    PRECISIONS,
    REFUSED,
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
    train,
    twins,
)
from table import ALL, DENSE, PLAIN, each

WITH_MOMENTS = [row for row in DENSE if row.moments]


def warmed_up(row, device, dtype=torch.float32, **options):
    optimizer = row(make_params(device, dtype, [(9,), (12, 12), (12, 12)]), lr=0.1, **options)
    train(optimizer, steps=3)
    return optimizer


def tensors_of(optimizer):
    """The last parameter, its gradient and each of its states."""
    param = params_of(optimizer)[-1]
    return [param, param.grad, *optimizer.state[param].values()]


def moved(tensor):
    """Other memory with other values. The old memory is kept, so a stale address would show."""
    return (tensor.detach() + 1).contiguous()


EDITS = {
    "data": lambda t: setattr(t, "data", moved(t)),
    "set_": lambda t: t.set_(moved(t)),
    "transpose_": lambda t: t.t_(),
    "new storage": lambda t: t.share_memory_() if t.is_cpu else t.untyped_storage().resize_(9999),
}


@each(ALL)
@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_a_tensor_that_changes_in_place_is_read_anew(device, row, edit):
    for index in range(len(tensors_of(warmed_up(row, device)))):
        optimizer = warmed_up(row, device)
        old_memory = tensors_of(optimizer)[index].detach()
        EDITS[edit](tensors_of(optimizer)[index])
        fresh = copy.deepcopy(optimizer)
        for param, twin in zip(params_of(optimizer), params_of(fresh)):
            twin.grad = param.grad.clone()
        optimizer.step()
        fresh.step()
        assert_same_bits(snapshot(optimizer), snapshot(fresh))
        del old_memory


SPOILERS = {
    "freed": lambda t: t.untyped_storage().resize_(0),
    "shorter": lambda t: setattr(t, "data", t.data.flatten()[:0]),
    "reinterpreted": lambda t: setattr(
        t, "data", t.data.view(getattr(torch, f"int{8 * t.itemsize}"))
    ),
}


@each(ALL)
@pytest.mark.parametrize("edit", SPOILERS)
def test_a_tensor_that_is_spoilt_in_place_is_refused(device, row, edit):
    for index in range(len(tensors_of(warmed_up(row, device)))):
        optimizer = warmed_up(row, device)
        params_of(optimizer)[-1].requires_grad_(False)
        before = params_of(optimizer)[0].detach().clone()
        SPOILERS[edit](tensors_of(optimizer)[index])
        with pytest.raises(REFUSED, match="parameter 2"):
            optimizer.step()
        assert_same_bits(params_of(optimizer)[0], before)


@each(ALL)
def test_a_gradient_or_a_rate_that_comes_to_lie_in_a_weight_is_refused(device, row):
    optimizer = warmed_up(row, device)
    _, first, second = params_of(optimizer)
    before, good = snapshot(optimizer), second.grad
    second.grad = first.detach()
    with pytest.raises(RuntimeError, match="overlap"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)
    second.grad = good
    train(optimizer, steps=2)
    optimizer.param_groups[0]["lr"] = first.detach()[0, 0]
    with pytest.raises(RuntimeError, match="overlap"):
        optimizer.step()


@each(ALL)
def test_states_that_change_places_follow_their_new_parameters(device, row):
    optimizer = warmed_up(row, device)
    _, first, second = params_of(optimizer)
    optimizer.state[first], optimizer.state[second] = (
        optimizer.state[second],
        optimizer.state[first],
    )
    fresh = copy.deepcopy(optimizer)
    train(optimizer, fresh, steps=1)
    assert_same_bits(snapshot(optimizer), snapshot(fresh))


@each(ALL)
def test_no_tensor_is_held_between_steps(device, row):
    optimizer = warmed_up(row, device)
    held = [weakref.ref(tensor) for tensor in tensors_of(optimizer)]
    optimizer.state.pop(optimizer.param_groups[0]["params"].pop())
    gc.collect()
    assert not any(reference() is not None for reference in held)


@each(ALL)
def test_a_module_can_swap_its_tensors_for_another_dtype(device, row):
    model = torch.nn.Linear(4, 4, device=device)
    optimizer = row(model.parameters())
    train(optimizer, steps=3)
    optimizer.zero_grad(set_to_none=True)
    optimizer.state.clear()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.double()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    fresh = row(twins(model.parameters()))
    train(optimizer, fresh)
    assert_same_bits(snapshot(optimizer), snapshot(fresh))


@each(WITH_MOMENTS)
@pytest.mark.parametrize("pruned", ["the codes", "torch's keys", "every tensor with rows"])
def test_8_bit_states_that_are_pruned_by_hand_are_refused(device, row, pruned):
    optimizer = row(make_params(device, shapes=[(40, 3)]), state_dtype=torch.int8)
    train(optimizer)
    old, entry = optimizer.state.popitem()
    for key, value in list(entry.items()):
        if key.endswith("_codes") or (pruned == "every tensor with rows" and value.dim()):
            entry[key.removesuffix("_codes") if pruned == "torch's keys" else key] = value[::2]
    new = torch.nn.Parameter(old.detach()[::2].clone())
    optimizer.param_groups[0]["params"], optimizer.state[new] = [new], entry
    with pytest.raises(REFUSED, match="parameter 0"):
        train(optimizer, steps=1)
    assert_same_bits(new, old[::2])
    with pytest.raises(REFUSED, match="expected"):
        optimizer.state_dict()


@each(DENSE)
@pytest.mark.parametrize("option", PRECISIONS)
@pytest.mark.parametrize("to_cpu", [False, True])
def test_states_of_a_channels_last_weight_may_be_copied_into_any_buffers(
    device, row, option, to_cpu
):
    weight = randn((4, 6, 5, 7), device, BF16).contiguous(memory_format=torch.channels_last)
    optimizer, plain = (row([weight.clone()], lr=0.1, **PRECISIONS[option]) for _ in range(2))
    train(optimizer, plain)
    for entry in optimizer.state.values():
        for key, value in entry.items():
            entry[key] = value.to("cpu").to(device) if to_cpu else value.contiguous()
    train(optimizer, plain)
    assert_same_bits(snapshot(optimizer), snapshot(plain))


@each(WITH_MOMENTS)
@pytest.mark.parametrize("before", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("after", ["float32", "bfloat16", "int8"])
def test_states_follow_a_state_dtype_that_changes_in_mid_run(device, row, before, after):
    optimizer = row(make_params(device, shapes=ROWS), state_dtype=before)
    plain = row(twins(params_of(optimizer)))
    train(optimizer, plain)
    optimizer.param_groups[0]["state_dtype"] = getattr(torch, after)
    train(optimizer, plain, steps=1)
    for key in row.moments:
        stored = optimizer.state[params_of(optimizer)[0]][key + "_codes" * (after == "int8")]
        assert stored.dtype == getattr(torch, after)
        assert relative_error(*(references.moments(o, key) for o in (optimizer, plain))) < 0.05


@each(PLAIN)
def test_master_weights_turned_off_and_on_leave_no_stale_residual(device, row):
    optimizer = warmed_up(row, device, BF16, master_weights=True)
    optimizer.param_groups[0]["master_weights"] = False
    train(optimizer, steps=1)
    optimizer.param_groups[0].update(master_weights=True, lr=0.0)
    weights = twins(params_of(optimizer), dtype=torch.float32)
    train(optimizer, steps=1)
    assert_same_bits(exact_weights(optimizer), weights)


def test_amsgrad_turned_on_in_mid_run_starts_its_maximum(device):
    optimizer = warmed_up(optim.AdamW, device)
    plain = copy.deepcopy(optimizer)
    optimizer.param_groups[0]["amsgrad"] = True
    train(optimizer, plain, steps=1)
    assert_close(params_of(optimizer), params_of(plain), 0)


@each(ALL)
def test_a_step_leaves_a_wrappers_entries_alone(device, row):
    optimizer = row(make_params(device, shapes=ROWS))
    plain, slow = row(twins(params_of(optimizer))), torch.ones(3, dtype=torch.int16)
    optimizer.state[params_of(optimizer)[0]]["slow"] = slow
    set_grads(params_of(optimizer))
    train(optimizer, plain)
    assert optimizer.state[params_of(optimizer)[0]].pop("slow") is slow
    assert_same_bits(snapshot(optimizer), snapshot(plain))
