"""`replace_parameter`: densifying, pruning, reordering and growing, in every precision."""

import pytest
import references
import torch
from support import (
    BF16,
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
from table import ALL, DENSE, each, each_format, is_packed

ROWS = [8, 0, 0, -1, 3, -1, 5, 4, 2, 1, 7]


def taken(tensor, fresh=0):
    return torch.stack([tensor[row] if row >= 0 else tensor[0] * 0 + fresh for row in ROWS])


@each_format(ALL)
@pytest.mark.parametrize("width", [45, 256])
@pytest.mark.parametrize("in_place", [False, True])
def test_rows_bring_their_state_and_the_run_resumes(device, row, dtype, options, width, in_place):
    options = options if row.by_rows else {**options, "ema_decay": 0.5}
    other, old = make_params(device, dtype, [(3,), (9, width)])
    optimizer = row([("other", other), ("table", old)], lr=0.01, **options)
    train(optimizer, steps=3)
    before, weights = snapshot(optimizer)[1][1], exact_weights(optimizer)[1]
    moments = {key: references.moments(optimizer, key)[1] for key in row.moments}

    new = old if in_place else torch.nn.Parameter(old.detach())
    new.grad, new.data = None, taken(old.detach(), fresh=2)
    optimizer.replace_parameter(old, new, torch.tensor(ROWS) if in_place else ROWS)
    entry = optimizer.state[new]
    assert params_of(optimizer)[1] is new and len(optimizer.state) == 2
    assert {k: v.dtype for k, v in entry.items()} == {k: v.dtype for k, v in before.items()}
    assert entry["step"] == 3
    assert torch.equal(exact_weights(optimizer)[1], taken(weights, fresh=2))
    for key in entry.keys() & {"ema", "row_step"}:
        assert torch.equal(entry[key], taken(before[key], fresh=2 * (key == "ema")))
    for key, values in moments.items():
        found = references.moments(optimizer, key)[1]
        is_rounded = is_packed(dtype, options) and width % 128 and not row.by_rows
        assert relative_error([found], [taken(values)]) <= (0.025 if is_rounded else 0)
        assert found[[3, 5]].eq(0).all()

    resumed = row(twins(params_of(optimizer)), **options)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    train(optimizer, resumed, steps=2)
    assert_same_bits(snapshot(resumed), snapshot(optimizer))


@each(DENSE)
def test_a_weight_that_a_split_has_moved_loses_its_residual(device, row):
    (old,) = make_params(device, BF16, [(2, 50)])
    optimizer = row([old], master_weights=True)
    train(optimizer)
    new, exact = torch.stack([old[1], old[1] + 1]).detach(), optimizer.master_weight(old)
    optimizer.replace_parameter(old, new, [1, 1])
    assert_same_bits(optimizer.master_weight(new), torch.stack([exact[1], new[1].float()]))


@each(ALL)
def test_before_the_first_step_and_through_no_rows_at_all(device, row):
    optimizer = row(make_params(device, shapes=[(4, 3)]))
    for rows in ([1, 2], [], [-1, -1]):
        new = randn((len(rows), 3), device)
        optimizer.replace_parameter(*params_of(optimizer), new, rows)
        before = new.clone()
        train(optimizer, steps=1)
    assert new.isfinite().all() and new.ne(before).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"old": torch.zeros(4, 3)}, "old: expected a parameter of this optimizer"),
        ({"new": torch.zeros(2, 4)}, r"new: expected rows like those of \[4, 3\]"),
        ({"new": torch.zeros(2, 3, dtype=BF16)}, "new: expected rows like.*float32"),
        ({"new": torch.zeros(2, 3, requires_grad=True) * 2}, "new: expected a leaf"),
        ({"rows": [0]}, "rows: expected 2 signed integers"),
        ({"rows": [True, False]}, "rows: expected 2 signed integers"),
        ({"rows": [0.0, 1.0]}, "rows: expected 2 signed integers"),
        ({"rows": [0, 4]}, "rows: expected -1 or a row below 4, got 4"),
        ({"rows": [-2, 0]}, "got -2"),
    ],
    ids=str,
)
def test_bad_arguments_change_nothing(change, message):
    optimizer = optim.AdamW(make_params("cpu", shapes=[(4, 3), (2, 3)]))
    train(optimizer, steps=1)
    before, (old, other) = snapshot(optimizer), params_of(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.replace_parameter(
            **{"old": old, "new": torch.zeros(2, 3), "rows": [0, 1], **change}
        )
    with pytest.raises(ValueError, match="not yet in this optimizer"):
        optimizer.replace_parameter(old, other, [0, 1])
    assert_same_bits(snapshot(optimizer), before)
