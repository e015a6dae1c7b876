"""Launches every CUDA kernel on tensors with no slack around them. compute-sanitizer runs these."""

import pytest
import torch
from support import ROW_FORMATS, assert_close, make_params, optim, set_grads, twins
from table import DENSE, each_format

pytestmark = pytest.mark.cuda


def on_both_devices(dtype, shapes):
    params = make_params("cpu", dtype, shapes)
    pair = params, twins(params, device="cuda")
    set_grads(*pair)
    return pair


@each_format(DENSE)
@pytest.mark.parametrize("ema_decay", [None, 0.5])
def test_dense_and_norm_kernels_follow_the_cpu(row, dtype, options, ema_decay):
    pair = on_both_devices(dtype, [(1,), (0,), (129,), (2048,), (133_001,)])
    optimizers = [
        row(params, lr=0.2, max_grad_norm=50.0, ema_decay=ema_decay, **options) for params in pair
    ]
    for optimizer in optimizers:
        optimizer.step()
    assert_close(*pair, 0.02)
    assert_close(*([entry.get("ema", 0) for entry in o.state.values()] for o in optimizers), 0.02)


@pytest.mark.parametrize(("dtype", "options"), ROW_FORMATS, ids=str)
@pytest.mark.parametrize("rows_from", ["mask", "gradient", "sparse gradient"])
@pytest.mark.parametrize("bias_correction", ["global", "per_row"])
def test_row_kernels_follow_the_cpu(bias_correction, rows_from, dtype, options):
    pair = on_both_devices(dtype, [(131,), (131, 3), (131, 45), (131, 4099)])
    mask = torch.rand(131) < 0.3
    mask[-1] = True
    for cpu, cuda in zip(*pair) if rows_from != "mask" else ():
        cpu.grad[~mask] = 0
        cpu.grad = cpu.grad.to_sparse(1) if rows_from == "sparse gradient" else cpu.grad
        cuda.grad = cpu.grad.cuda()
    for params in pair:
        optimizer = optim.SelectiveAdam(
            params, 0.2, eps=1e-3, bias_correction=bias_correction, **options
        )
        optimizer.step(mask.to(params[0].device) if rows_from == "mask" else None)
    assert_close(*pair, 0.02)


def test_more_tensors_than_a_launch_holds_follow_the_cpu():
    pair = on_both_devices(torch.float32, [(3,)] * 1100)
    for params in pair:
        optim.AdamW(params, lr=0.2, max_grad_norm=1.0).step()
    assert_close(*(torch.cat(params) for params in pair))
