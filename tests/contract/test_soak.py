"""Long runs, and optimizers side by side."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from support import (
    PRECISIONS,
    assert_same_bits,
    make_params,
    optim,
    params_of,
    set_grads,
    snapshot,
    twins,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"max_grad_norm": 1.0, **PRECISIONS["master_int8"]}),
        ("SelectiveAdam", {"bias_correction": "per_row"}),
    ],
    ids=str,
)
def test_memory_does_not_grow_over_100_000_steps(device, name, options):
    optimizer = getattr(optim, name)(
        make_params(device, shapes=[(1,)]), lr=torch.tensor(1e-3), **options
    )

    def run(steps):
        for block in range(steps // 100):
            params = make_params(device, torch.bfloat16, [(10 + block % 50, 3), (200,)])
            optimizer.param_groups[0]["params"] = params
            optimizer.state.clear()
            set_grads(params)
            # A strided gradient takes the path with copies, and a sparse one its own.
            params[0].grad = params[0].grad.t().contiguous().t()
            if name == "SelectiveAdam" and block % 2:
                params[1].grad = params[1].grad.to_sparse()
            for _ in range(100):
                optimizer.step()
            optimizer.state[params[1]]["step"] = params[0].float()
            with pytest.raises(RuntimeError, match="expected"):
                optimizer.step()
        gc.collect()
        return psutil.Process().memory_info().rss, torch.cuda.memory_allocated()

    before, after = run(10_000), run(90_000)
    # One leaked handle for each step would be 2.9 MB.
    assert after[0] - before[0] < 2**21
    assert after[1] <= before[1]


def test_two_threads_on_two_streams_do_not_disturb_each_other(device):
    def pair(cls, count):
        params = make_params(device, torch.bfloat16, [(5000 + i,) for i in range(count)])
        both = [
            cls(own, max_grad_norm=1.0, rounding="stochastic") for own in (params, twins(params))
        ]
        set_grads(*map(params_of, both))
        return both

    def run(optimizer):
        stream = torch.cuda.Stream() if device == "cuda" else None
        if stream:
            stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            for _ in range(200):
                optimizer.step()
        if stream:
            stream.synchronize()

    alone, together = zip(pair(optim.AdamW, 40), pair(optim.Adan, 70))
    for optimizer in alone:
        run(optimizer)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, together))
    assert_same_bits(list(map(snapshot, together)), list(map(snapshot, alone)))
