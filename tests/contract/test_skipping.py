"""`skipped_steps`, and gradients that are not finite."""

import pytest
import torch
from support import BF16, assert_same_bits, make_params, optim, set_grads, snapshot, train
from table import CLASSES, each

NAMES = ["body", "head"]


def skipping(row, device):
    params = make_params(device, shapes=[(4, 3), (4, 5)])
    return params, row(list(zip(NAMES, params)), skip_nonfinite=True)


def spoiled_steps(step, params, count):
    for _ in range(count):
        set_grads(params)
        params[1].grad[2, 1] = torch.nan
        step()
        if params[0].is_cuda:
            torch.cuda.synchronize()  # or the host could be any number of steps ahead


@each(CLASSES)
def test_skipped_steps_are_counted_and_a_good_step_ends_a_streak(device, row):
    params, optimizer = skipping(row, device)
    assert optimizer.skipped_steps == 0
    for _ in range(2):
        spoiled_steps(optimizer.step, params, 60)
        train(optimizer, steps=1)
    assert optimizer.skipped_steps == 120


@each(CLASSES)
def test_a_run_that_skips_every_step_ends_in_an_error_that_names_the_parameter(device, row):
    params, optimizer = skipping(row, device)
    train(optimizer, steps=1)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="100 steps in a row: grad of parameter 'head'"):
        spoiled_steps(optimizer.step, params, 102)
    assert optimizer.skipped_steps >= 100
    assert_same_bits(snapshot(optimizer), before)
    train(optimizer, steps=1)


@pytest.mark.slow
def test_a_compiled_step_counts_too(device):
    torch.compiler.reset()
    params, optimizer = skipping(optim.AdamW, device)
    with pytest.raises(RuntimeError, match=r"in a row: grads\[1\]"):
        spoiled_steps(torch.compile(optimizer.step), params, 102)
    assert optimizer.skipped_steps >= 100


@pytest.mark.cuda
def test_counting_does_not_wait_for_the_gpu_and_is_replayed():
    params, optimizer = skipping(optim.AdamW, "cuda")
    spoiled_steps(optimizer.step, params, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    graph.replay()
    assert optimizer.skipped_steps == 3


@each(CLASSES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("options", [{}, {"master_weights": True}], ids=str)
def test_without_it_a_gradient_that_is_not_finite_shows_in_the_weights(device, row, value, options):
    (param,) = make_params(device, BF16, [(4, 3)])
    optimizer = row([param], **options)
    param.grad = torch.full_like(param, value)
    optimizer.step()
    assert not param.isfinite().any() and optimizer.skipped_steps == 0
