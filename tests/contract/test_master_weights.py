"""Master weights: a float32 run in bfloat16 parameters, and whole models in and out."""

import copy

import pytest
import safetensors.torch
import torch
from support import (
    BF16,
    PRECISIONS,
    ROWS,
    assert_same_bits,
    exact_weights,
    make_params,
    optim,
    params_of,
    snapshot,
    through_a_file,
    train,
    twins,
)
from table import ALL, DENSE, PLAIN, each
from torch import nn


@each(ALL)
def test_master_weights_are_a_float32_run(device, row):
    ours = make_params(device, BF16, ROWS)
    exact = twins(ours, dtype=torch.float32)
    optimizer = row(ours, master_weights=True, max_grad_norm=1e9, weight_decay=0.1)
    reference = row(exact, weight_decay=0.1)
    train(optimizer, reference, steps=30)
    for param, twin in zip(ours, exact):
        assert_same_bits(optimizer.master_weight(param), twin.detach())
        assert_same_bits(
            {k: v for k, v in optimizer.state[param].items() if k != "residual"},
            reference.state[twin],
        )


def test_the_split_over_every_exponent(device):
    highs = torch.arange(2**16, dtype=torch.int64) << 16
    lows = torch.tensor([0, 1, 0x1234, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    exact = (highs[:, None] + lows).flatten().to(torch.int32).view(torch.float32).to(device)
    param = nn.Parameter(torch.zeros_like(exact, dtype=BF16))
    optimizer = optim.AdamW([param], lr=0, master_weights=True)
    optimizer.set_master_weight(param, exact)
    # What rounds to infinity in bfloat16 is infinite as a master weight too.
    finite, nan = exact.to(BF16).isfinite(), exact.isnan()
    split = [param[finite].detach(), optimizer.state[param]["residual"][finite]]

    param.grad = torch.ones_like(param)
    optimizer.step()
    assert_same_bits([param[finite].detach(), optimizer.state[param]["residual"][finite]], split)
    expected = torch.where(finite, exact, exact.to(BF16).float())
    assert_same_bits(optimizer.master_weight(param)[~nan], expected[~nan])
    assert param[nan].isnan().all() and optimizer.master_weight(param)[nan].isnan().all()
    errors = [(own.double() - exact.double()).abs().nan_to_num() for own in (param, exact.to(BF16))]
    assert torch.equal(*errors)


@each(PLAIN)
@pytest.mark.parametrize("value", [0.0, -0.0, torch.inf, -torch.inf])
def test_a_weight_that_is_overwritten_with_zero_or_infinity_keeps_it(device, row, value):
    (param,) = make_params(device, BF16, [(999,)])
    optimizer = row([param], master_weights=True, weight_decay=0)
    train(optimizer)
    param.data.fill_(value)
    expected = torch.full((999,), value, device=device)
    torch.testing.assert_close(optimizer.master_weight(param), expected, rtol=0, atol=1e-38)
    train(optimizer, steps=1)
    torch.testing.assert_close(param.float(), expected, rtol=0, atol=0.01)


class Tuned(nn.Module):
    """A frozen base with LoRA's factors, tied weights, buffers, and a norm for float32."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.base = nn.Linear(8, 8).requires_grad_(False)
        self.lora_a, self.lora_b = nn.Linear(8, 2), nn.Linear(2, 8)
        self.norm = nn.BatchNorm1d(8)


def narrowed(model, device):
    narrow = copy.deepcopy(model).to(device, BF16)
    narrow.norm.float()
    return narrow


@each(ALL)
@pytest.mark.parametrize("given", ["all parameters", "the trained ones"])
def test_a_float32_model_goes_in_trains_and_comes_out_exactly(device, row, given):
    wide = Tuned().to(device)
    model = narrowed(Tuned(), device)
    trained, twin = ([p for p in own.parameters() if p.requires_grad] for own in (model, wide))
    optimizer = row(
        model.parameters() if given == "all parameters" else trained, master_weights=True
    )
    reference = row(twin)
    optimizer.load_master_state_dict(model, wide.state_dict())
    for _ in range(3):
        for ours, theirs in zip(trained, twin):
            ours.grad = torch.randn_like(ours)
            theirs.grad = ours.grad.float()
        optimizer.step()
        reference.step()
    exported = optimizer.master_state_dict(model)
    frozen = {key: value.to(BF16) for key, value in wide.state_dict().items() if "base" in key}
    assert_same_bits(exported, {**wide.state_dict(), **frozen})
    assert exported["head.weight"] is exported["embedding.weight"]
    assert model.head.weight is model.embedding.weight
    assert model.base.weight not in optimizer.state


def test_bfloat16_values_clear_their_residuals_and_leave_the_moments(device):
    model = narrowed(Tuned(), device)
    optimizer = optim.AdamW(model.lora_a.parameters(), master_weights=True)
    best = copy.deepcopy(model.state_dict())
    train(optimizer)
    moments = [entry["exp_avg"] for entry in snapshot(optimizer)[1]]
    optimizer.load_master_state_dict(model, best)
    assert_same_bits(
        exact_weights(optimizer), [best[f"lora_a.{k}"].float() for k in ("weight", "bias")]
    )
    assert_same_bits([entry["exp_avg"] for entry in snapshot(optimizer)[1]], moments)


def test_a_safetensors_file_with_one_name_of_a_tied_weight_loads(device, tmp_path):
    wide, model = Tuned(), narrowed(Tuned(), device)
    safetensors.torch.save_model(wide, tmp_path / "model")
    optimizer = optim.AdamW(model.parameters(), master_weights=True)
    optimizer.load_master_state_dict(model, safetensors.torch.load_file(tmp_path / "model"))
    assert_same_bits(optimizer.master_weight(model.head.weight), wide.head.weight)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda given: given.pop("norm.bias"), "missing keys.*norm.bias"),
        (lambda given: given.update(extra=torch.ones(1)), "unexpected keys.*extra"),
        (lambda given: given.update({"norm.bias": torch.ones(3)}), r"norm.bias: expected.*\[8\]"),
        (lambda given: given.update({"norm.bias": None}), "norm.bias: expected a tensor"),
    ],
)
def test_a_refused_state_dict_changes_nothing(device, spoil, message):
    model, given = narrowed(Tuned(), device), Tuned().state_dict()
    optimizer = optim.AdamW(model.parameters(), master_weights=True)
    before = copy.deepcopy(model.state_dict())
    spoil(given)
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.load_master_state_dict(model, given)
    assert_same_bits(model.state_dict(), before)
    assert not optimizer.state


def test_residuals_survive_loading_torchs_moments(device):
    source = torch.optim.AdamW(make_params(device, shapes=ROWS))
    train(source)
    optimizer = optim.AdamW(twins(params_of(source), dtype=BF16), master_weights=True)
    for param, exact in zip(params_of(optimizer), params_of(source)):
        optimizer.set_master_weight(param, exact)
    optimizer.load_state_dict(source.state_dict())
    assert_same_bits(exact_weights(optimizer), params_of(source))


@each(DENSE)
@pytest.mark.parametrize("option", [name for name in PRECISIONS if "master" not in name])
def test_residuals_survive_an_optimizer_that_asks_for_other_states(device, row, option):
    source = row(make_params(device, BF16, ROWS), master_weights=True)
    train(source)
    target = row(twins(params_of(source)), **PRECISIONS[option])
    target.load_state_dict(through_a_file(source.state_dict()))
    assert_same_bits(exact_weights(target), exact_weights(source))
