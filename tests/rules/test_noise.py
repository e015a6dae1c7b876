"""The noise of stochastic rounding."""

import hashlib

import pytest
import references
import torch
from support import BF16, assert_same_bits, make_params, optim, set_grads, twins

N = 2**18


def rounding_choices(device, fraction, steps=1, tensors=1, name="AdamW", **options):
    """Whether each of the weights went up, when its exact value was 1 + fraction * spacing."""
    params = [torch.nn.Parameter(torch.ones(N, dtype=BF16, device=device)) for _ in range(tensors)]
    optimizer = getattr(optim, name)(
        params,
        lr=fraction / 128,
        betas=(0.0, 0.0),
        eps=0,
        weight_decay=0,
        rounding="stochastic",
        **options,
    )
    choices = []
    for _ in range(steps):
        for param in params:
            param.data.fill_(1)
            param.grad = -torch.ones_like(param)
        optimizer.step()
        choices += [(param.detach().double().cpu() - 1) * 128 for param in params]
    return choices


def assert_uncorrelated(a, b):
    assert torch.corrcoef(torch.stack([a, b]))[0, 1].abs() < 4.5 / len(a) ** 0.5


@pytest.mark.parametrize("name", ["AdamW", "SelectiveAdam"])
@pytest.mark.parametrize("fraction", [2**-10, 0.125, 0.5, 0.75, 1 - 2**-10])
def test_stochastic_rounding_is_unbiased(device, name, fraction):
    ups = torch.cat(rounding_choices(device, fraction, steps=8, name=name))
    assert set(ups.unique().tolist()) == {0, 1}
    assert abs(ups.mean() - fraction) < 4.5 * (fraction * (1 - fraction) / len(ups)) ** 0.5


def test_noise_is_independent_between_elements_tensors_steps_and_seeds(device):
    runs = rounding_choices(device, 0.5, steps=3, tensors=2) + rounding_choices(
        device, 0.5, seed=2**64 - 1
    )
    for i, first in enumerate(runs):
        for lag in (1, 2, 3, 8, 32, 128, 4096, 65536):
            assert_uncorrelated(first[lag:], first[:-lag])
        for second in runs[:i]:
            assert_uncorrelated(first, second)


def test_noise_is_unbiased_and_independent_between_a_weight_and_its_states(device):
    def stored(dtype, **options):
        param = torch.nn.Parameter(torch.ones(N, dtype=dtype, device=device))
        optimizer = optim.Adan([param], lr=0.01, **options)
        for value in (0.3, 0.7):
            for tensor in optimizer.state.get(param, {}).values():
                tensor.fill_(1)
            param.data.fill_(1)
            param.grad_dtype = torch.float32
            param.grad = torch.full((N,), value, device=device)
            optimizer.step()
        return [references.wide(t) for t in (param, *optimizer.state[param].values()) if t.dim()]

    errors = [a - b for a, b in zip(stored(BF16, rounding="stochastic"), stored(torch.float32))]
    assert len(errors) == 5
    for i, first in enumerate(errors):
        assert first.mean().abs() < 4.5 * first.std() / N**0.5
        for second in errors[:i]:
            assert_uncorrelated(first, second)


def test_noise_ignores_torchs_generator_and_other_parameters_gradients(device):
    replicas = [make_params(device, BF16, [(999,)] * 2)]
    replicas.append(twins(replicas[0]))
    set_grads(*replicas)
    replicas[1][0].grad = None
    for seed, params in enumerate(replicas):
        generator_state = torch.manual_seed(seed).get_state()
        optim.AdamW(params, rounding="stochastic").step()
        assert torch.equal(torch.get_rng_state(), generator_state)
    assert_same_bits(replicas[0][1], replicas[1][1])


def test_the_noise_stays_the_same_from_release_to_release(device):
    (ups,) = rounding_choices(device, 0.5)
    assert hashlib.sha256(ups.bool().numpy().tobytes()).hexdigest()[:16] == "bb6a96061972532d"


@pytest.mark.parametrize("start", [2.0**24 - 2, 2.0**127])
def test_noise_keeps_changing_when_the_counter_runs_out_of_integers(device, start):
    param = torch.nn.Parameter(torch.ones(10000, dtype=BF16, device=device))
    param.grad = torch.ones_like(param)
    optimizer = optim.AdamW(
        [param], lr=1e-4, betas=(0.0, 0.0), weight_decay=0, rounding="stochastic"
    )
    optimizer.step()
    counter, seen = optimizer.state[param]["step"].fill_(start), set()
    for _ in range(500):
        optimizer.step()
        seen.add(counter.item())
    assert len(seen) == 500
    assert 2**24 < counter < 2**25
    assert param.float().mean().item() == pytest.approx(0.95, abs=1e-3)
    assert param.float().std() < 0.02
