"""A class refuses bad input by name, changes nothing, and stays usable."""

import pytest
import torch
from support import (
    REFUSED,
    assert_same_bits,
    make_params,
    optim,
    params_of,
    set_grads,
    snapshot,
    train,
    twins,
)
from table import ALL, BY_LABEL, CLASSES, DENSE, each

NAN = float("nan")


def two_named_groups(row, device, **options):
    a, b, c = make_params(device, shapes=[(4, 3)] * 3)
    return row([{"params": [("a", a)]}, {"params": [("b", b), ("head.weight", c)]}], **options)


def assert_refused_and_usable(row, device, holder_of, key, value, message):
    optimizer = two_named_groups(row, device)
    twin = row(twins(params_of(optimizer)))
    train(optimizer, twin)
    holder = holder_of(optimizer)
    good, holder[key] = holder[key], value
    with pytest.raises(REFUSED, match=message):
        optimizer.step()
    holder[key] = good
    train(optimizer, twin)
    assert_same_bits(snapshot(optimizer), snapshot(twin))


@each(ALL)
@pytest.mark.parametrize(
    "spoilt",
    [torch.zeros(5), torch.zeros(4, 3, dtype=torch.int8), "text"],
    ids=["shape", "int8", "str"],
)
def test_a_bad_state(device, row, spoilt):
    for key in ["step", *row.moments]:
        assert_refused_and_usable(
            row,
            device,
            lambda optimizer: optimizer.state[params_of(optimizer)[2]],
            key,
            spoilt.to(device) if torch.is_tensor(spoilt) else spoilt,
            f"(?=.*'head.weight' of group 1)(?=.*{key}).*: expected",
        )


@each(CLASSES)
@pytest.mark.parametrize("value", [NAN, "1", (0.9,), torch.ones(7)], ids=str)
def test_a_number_that_goes_bad_in_mid_run(device, row, value):
    defaults = row(make_params("cpu")).defaults
    numbers = [key for key, own in defaults.items() if type(own) in (float, tuple)]
    numbers = [key for key in numbers if not key.startswith("adamw_")]  # not read in these groups
    assert "lr" in numbers
    for key in numbers:
        assert_refused_and_usable(
            row,
            device,
            lambda optimizer: optimizer.param_groups[1],
            key,
            value,
            f"{key} of group 1",
        )


@each(DENSE)
def test_a_refused_first_step_leaves_no_state(device, row):
    optimizer = two_named_groups(row, device)
    set_grads(params_of(optimizer))
    params_of(optimizer)[2].grad = params_of(optimizer)[2].grad.to_sparse()
    optimizer.param_groups[-1]["weight_decay"] = 0.1
    with pytest.raises(RuntimeError, match="grad of parameter 'head.weight'.*a sparse one"):
        optimizer.step()
    assert not optimizer.state


def test_a_stale_or_missing_row_step(device):
    optimizer = two_named_groups(BY_LABEL["PerRowAdam"], device)
    train(optimizer)
    entry = optimizer.state[params_of(optimizer)[2]]
    entry["row_step"] = entry["row_step"][:3]
    before = snapshot(optimizer)
    with pytest.raises(
        RuntimeError, match=r"row_step of parameter 'head.weight'.*\[4\].*got \[3\]"
    ):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)
    del entry["row_step"]
    with pytest.raises(ValueError, match="'head.weight'.*row_step"):
        optimizer.step()


def test_running_out_of_memory_leaves_no_half_made_state(device):
    (small,) = make_params(device, shapes=[(4,)])
    # Its state would take 4 PiB.
    huge = torch.zeros(1, device=device).expand(2**50).requires_grad_()
    small.grad, huge.grad = torch.ones_like(small), huge.detach()
    optimizer, before = optim.AdamW([small, huge]), small.detach().clone()
    with pytest.raises(RuntimeError, match="alloc"):
        optimizer.step()
    assert not optimizer.state
    assert_same_bits(small, before)
    huge.grad = None
    optimizer.step()
    assert optimizer.state[small]["step"] == 1


def bad_options(row):
    """A number that no rule takes, for each of the class's numbers; and the shared options."""
    for key, value in row(make_params("cpu")).defaults.items():
        if type(value) is float:
            yield from ({key: NAN}, {key: "0.1"})
        if key == "betas":
            yield from ({key: (*value[:-1], 1.0)}, {key: (-0.1, *value[1:])}, {key: value[1:]})
    yield from ({key: -1.0} for key in ("lr", "weight_decay", "max_grad_norm", "ema_decay"))
    yield from ({key: "false"} for key in ("master_weights", "maximize", "skip_nonfinite"))
    yield from (
        {"ema_decay": 1.5},
        {"ema_decay": True},
        {"differentiable": True},
        {"seed": 0.5},
        {"rounding": "up"},
    )


@each(CLASSES)
def test_bad_options_are_refused_by_the_constructor_and_when_a_group_is_added(row):
    optimizer = row(make_params("cpu", shapes=[(2,)]))
    for options in bad_options(row):
        (key,) = options
        name = {"lr": "lr|learning rate", "betas": "beta"}.get(key, key)
        with pytest.raises((ValueError, TypeError), match=name):
            optimizer.add_param_group({"params": make_params("cpu", shapes=[(2,)]), **options})
        with pytest.raises((ValueError, TypeError), match=name):
            row(make_params("cpu", shapes=[(2,)]), **options)
    assert len(optimizer.param_groups) == 1
