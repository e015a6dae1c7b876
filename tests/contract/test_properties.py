"""A step's bits depend on its values alone: not on addresses, calls, threads or processors."""

import hashlib

import pytest
import torch
from guarded import Guarded, shapes
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FORMATS,
    assert_close,
    assert_same_bits,
    bits,
    make_params,
    params_of,
    run_python,
    set_grads,
    snapshot,
    train,
    twins,
)
from table import ALL, CLASSES, each


@given(
    data=st.data(), row=st.sampled_from(ALL), spacing=st.integers(1, 2), offset=st.integers(0, 17)
)
def test_every_format_ignores_alignment_and_stays_in_its_tensors(
    device, data, row, spacing, offset
):
    dtype, options = data.draw(st.sampled_from(FORMATS))
    shape = data.draw(shapes.filter(lambda shape: shape or not row.by_rows))
    if not row.by_rows:
        options = {**options, "ema_decay": data.draw(st.sampled_from([None, 0.9]))}
    plain = row(make_params(device, dtype, [shape]), **options)
    train(plain, steps=1)
    (param,) = params_of(plain)
    tensors = {"param": param.detach(), "grad": param.grad, **plain.state[param]}
    buffers = {key: Guarded(t, (0, spacing, offset), t.device) for key, t in tensors.items()}
    shifted = row([buffers["param"].tensor], **options)
    buffers["param"].tensor.grad = buffers["grad"].tensor
    shifted.param_groups[0].update(
        {key: float(plain.param_groups[0][key]) for key in row.rule.shared_keys}
    )
    shifted.state[buffers["param"].tensor] = {k: buffers[k].tensor for k in plain.state[param]}
    for optimizer in (plain, shifted) * 2:
        optimizer.step()
    if row.adds_floats and device == "cuda":  # a thread of a misaligned tensor has other elements
        assert_close(params_of(shifted), params_of(plain), 0.02)
    else:
        assert_same_bits(snapshot(shifted), snapshot(plain))
    for buffer in buffers.values():
        buffer.assert_intact()


@each([row for row in CLASSES if not row.rule.shared_keys])
def test_results_do_not_depend_on_how_tensors_are_split_into_calls(device, row):
    params = make_params(device, torch.bfloat16, [(1 + i * 37 % 3000,) for i in range(1300)])
    pair = [row(own, rounding="stochastic") for own in (params, twins(params))]
    set_grads(*map(params_of, pair))
    pair[0].step()
    grads = [p.grad for p in params_of(pair[1])]
    for part in range(3):
        for index, (param, grad) in enumerate(zip(params_of(pair[1]), grads)):
            param.grad = grad if index % 3 == part else None
        pair[1].step()
    assert_same_bits(*map(snapshot, pair))


def fingerprint():
    """A hash of what every CPU kernel computes."""
    torch.manual_seed(0)
    digest = hashlib.sha256()
    for row in ALL:
        extra = {} if row.by_rows else {"max_grad_norm": 1.0, "ema_decay": 0.9}
        if not row.is_elementwise:
            extra["ns_steps"] = 0  # the products are torch's, and their bits follow its threads
        for dtype, options in FORMATS:
            params = make_params("cpu", dtype, [(3,), (700, 101)])
            optimizer = row(params, weight_decay=0.1, **options, **extra)
            train(optimizer, steps=2)
            states = [value for entry in optimizer.state.values() for value in entry.values()]
            for value in [*params, *states, *[optimizer.grad_norm] * bool(extra)]:
                digest.update(bits(value).numpy().tobytes())
    return digest.hexdigest()


@pytest.fixture(scope="module")
def own_fingerprint():
    return fingerprint()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "threads"), [("baseline", 1), ("avx2", 3), ("avx512", 7)])
def test_instruction_sets_and_thread_counts_give_the_same_bits(own_fingerprint, name, threads):
    available = {"AVX512": ["avx2", "avx512"], "AVX2": ["avx2"]}.get(
        torch.backends.cpu.get_cpu_capability(), []
    )
    if name not in ["baseline", *available]:
        pytest.skip(f"this processor has no {name}")
    script = (
        "import torch, support; from contract.test_properties import fingerprint;"
        f"torch.set_num_threads({threads});"
        "print(support.private_module('_native').cpu_instruction_set(), fingerprint())"
    )
    result = run_python("-c", script, FUSED_OPTIM_CPU=name)
    assert result.stdout.split() == [name, own_fingerprint]


@pytest.mark.slow
def test_an_unknown_instruction_set_is_refused():
    script = "from support import *; optim.grad_norm([torch.ones(1)])"
    result = run_python("-c", script, check=False, FUSED_OPTIM_CPU="sse9")
    assert "FUSED_OPTIM_CPU: expected baseline" in result.stderr
