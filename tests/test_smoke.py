"""What `nix run .#ci-test` runs. It has none of the project's data, tools or other packages."""

import pytest
import torch
from kernels import get_kernel

pytestmark = pytest.mark.kernels_ci

optim = get_kernel("org/fused-optim", version=1)


def twin_parameters(device, shape=(67, 45)):
    ours = torch.randn(shape, device=device)
    ours.grad = torch.randn_like(ours)
    theirs = ours.clone()
    theirs.grad = ours.grad.clone()
    return ours, theirs


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_steps_match_torch(device, name):
    ours, theirs = twin_parameters(device)
    for module, parameter in ((optim, ours), (torch.optim, theirs)):
        optimizer = getattr(module, name)([parameter], lr=0.1, weight_decay=0.1)
        for _ in range(3):
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_selective_adam_steps_the_visible_rows_alone(device):
    ours, theirs = twin_parameters(device)
    before, visible = ours.clone(), torch.arange(len(ours), device=device) % 3 == 0
    # The two add eps at different points, so it is negligible here.
    optim.SelectiveAdam([ours], lr=0.1, eps=1e-15).step(visible)
    torch.optim.Adam([theirs], lr=0.1, eps=1e-15).step()
    torch.testing.assert_close(ours[visible], theirs[visible])
    assert torch.equal(ours[~visible], before[~visible])


@pytest.mark.parametrize("name", ["AdamW", "Adan"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"max_grad_norm": 1.0}),
        (torch.bfloat16, {"master_weights": True}),
        (torch.bfloat16, {"rounding": "stochastic", "state_dtype": torch.int8}),
    ],
)
def test_it_finds_a_minimum(device, name, dtype, options):
    target = torch.rand(5000, device=device) + 1
    weight = torch.zeros_like(target, dtype=dtype)
    optimizer = getattr(optim, name)([weight], lr=0.05, weight_decay=0, **options)
    for _ in range(300):
        weight.grad = (weight - target).to(dtype)
        optimizer.step()
    assert (weight - target).abs().mean() < 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grad_norm_matches_torch(device, dtype):
    grads = [torch.randn(size, device=device).to(dtype) for size in (3, 70_001)]
    torch.testing.assert_close(optim.grad_norm(grads), torch.cat(grads).double().norm().float())
