"""Runs that reach every class and function of release 1 in every format, and a hash of each.

`python tests/recorded_bits.py DEVICE` prints the hashes of the build that `kernels` loads. Those in
tests/data come from release 1. The devices have a file each, because they sum a norm in different
orders, and their logarithms differ in the last bit.
"""

import hashlib
import json
import math
import sys
from functools import partial

import numpy
import torch
from support import BF16, FLOATS, NEAREST, bits, optim

SHAPES = [(), (0,), (7,), (33, 5), (4, 256), (3, 11000)]
ROWS = [(70,), (70, 3), (70, 15, 3), (70, 600)]
STEPS = 3
FLOAT_STATES = ["step", "row_step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_avg_diff"]

_STATES = [{"state_dtype": dtype} for dtype in (torch.float32, BF16, torch.int8)]
_STOCHASTIC, _MASTER = {"rounding": "stochastic"}, {"master_weights": True}
# As release 1 named them, where stores rounded to nearest by default.
FORMATS = [
    *((dtype, {}) for dtype in FLOATS),
    (torch.float16, _STATES[0]),
    *((torch.float32, states) for states in _STATES[1:]),
    *((BF16, options) for options in (_STOCHASTIC, _MASTER, *_STATES)),
    *((BF16, {**_STOCHASTIC, **states}) for states in _STATES[::2]),
    *((BF16, {**_MASTER, **states}) for states in _STATES[1:]),
]


def rounding_for(*dtypes):
    """Wider results are those of the default."""
    return NEAREST if any(dtype.itemsize == 2 for dtype in dtypes) else {}


class Values:
    """Numbers from integers, which no processor or version of torch draws differently."""

    def __init__(self, device):
        self.device, self.generator = device, numpy.random.RandomState(0)

    def __call__(self, shape, dtype):
        if dtype.is_complex:
            return torch.view_as_complex(self((*shape, 2), dtype.to_real()))
        drawn = torch.from_numpy(self.generator.randint(-(2**20), 2**20, math.prod(shape)))
        # Away from zero, where release 1 let a float16 second moment underflow.
        return (drawn.double() / 2**20 + drawn.sign() / 4).to(self.device, dtype).view(shape)

    def mask(self, rows):
        return self((rows,), torch.float32) > 0.5


def run_class(name, options, dtype, values, clipped=False, layout=torch.clone):
    shapes = [(6, 5, 4, 3)] if layout is not torch.clone else SHAPES
    params = [layout(values(shape, dtype)) for shape in shapes]
    groups = [{"params": params[::2]}, {"params": params[1::2], "lr": 0.02, "seed": 5}]
    clipping = {"max_grad_norm": 60.0} if clipped else {}
    options = {**rounding_for(dtype), **options}
    optimizer = getattr(optim, name)(groups, lr=0.01, weight_decay=0.1, **options, **clipping)
    for step in range(STEPS):
        for param in params:
            param.grad = values(param.shape, dtype)
        if options.get("skip_zero_grads"):
            params[-1].grad[:, ::3] = 0
        params[0].grad = None if step == 1 else params[0].grad
        optimizer.step()
    masters = [optimizer.master_weight(p) for p in params if options.get("master_weights")]
    return [*params, *masters, *float_states(optimizer, params), *[optimizer.grad_norm] * clipped]


def float_states(optimizer, params):
    """8-bit states show in the weights alone, because their format may change."""
    states = [optimizer.state[p].get(key) for p in params for key in FLOAT_STATES]
    return [state for state in states if state is not None and state.dtype != torch.int8]


def run_selective(correction, rows_from, options, dtype, values):
    params = [values(shape, dtype) for shape in ROWS]
    options = {**rounding_for(dtype), **options}
    # With these betas, every C library rounds the rows' corrections alike.
    optimizer = optim.SelectiveAdam(
        params, 0.01, (0.9, 0.99), weight_decay=0.1, bias_correction=correction, **options
    )
    for _ in range(STEPS):
        mask = values.mask(70)
        for param in params:
            grad = values(param.shape, dtype)
            if rows_from != "mask":
                grad[~mask] = 0
            param.grad = grad.to_sparse(1) if rows_from == "sparse" else grad
        optimizer.step(mask if rows_from == "mask" else None)
    return [*params, *float_states(optimizer, params)]


def run_function(function, states, dtype, state_dtype, values, shapes=SHAPES):
    params = [values(shape, dtype) for shape in shapes]
    moments = [[torch.zeros_like(p, dtype=state_dtype) for p in params] for _ in range(states)]
    counters = [torch.zeros((), device=values.device) for _ in params]
    for step in range(1, STEPS + 1):
        grads = [values(shape, state_dtype) for shape in shapes]
        function(params, grads, moments, counters, step, values, **rounding_for(dtype, state_dtype))
    return [*params, *grads, *(state for own in moments for state in own), *counters]


def fused_adamw(params, grads, states, counters, step, values, **options):
    optim.fused_adamw(
        params, grads, *[*states, []][:3], counters, len(states) == 3, 0.9, 0.99, 0.01, 0.1, 1e-8,
        step == 2, grad_scale=0.75 if step == 3 else None, **options,
    )  # fmt: skip


def adan(params, grads, states, counters, step, values, **options):
    optim.adan(
        params, grads, *states, counters, beta1=0.98, beta2=0.92, beta3=0.99, lr=0.01,
        weight_decay=0.1, eps=1e-8, no_prox=step == 2, **options,
    )  # fmt: skip


def selective_adam(params, grads, states, counters, step, values, **options):
    optim.selective_adam(
        params, grads, *states, values.mask(70), step, [0.01, 0.02, 0.03, 0.04], 0.9, 0.99, 1e-8,
        0.1, bias_correction=step != 2, **options,
    )  # fmt: skip


def adan_numbers(step):
    return 0.98, 0.92, 0.99, 0.02 * step, 0.08 * step, 0.1 * step, 0.01, 0.1, 1e-8, step == 2, 0.75


def adan_multi_tensor(params, grads, states, counters, step, values, **options):
    optim.compat.adan_multi_tensor(
        0, None, [params, grads, *states], *adan_numbers(step), **options
    )


def adan_single_tensor(params, grads, states, counters, step, values, **options):
    for param, *others in zip(params, grads, *states):
        optim.compat.adan_single_tensor(param, param, *others, *adan_numbers(step), **options)


def easyvolcap(params, grads, states, counters, step, values, **options):
    grads[-1][:, ::3] = 0
    for tensors in zip(params, grads, *states, counters):
        optim.compat.adam(*tensors, 0.9, 0.99, 0.01, 1e-8, **options)
        optim.compat.fused_adam(*tensors, 0.9, 0.99, 0.01, 1e-8, **options)
    optim.compat.single_tensor_adam(
        params, grads, *states, [], counters, None, None, amsgrad=False, has_complex=False,
        beta1=0.9, beta2=0.99, lr=0.01, weight_decay=0.1, eps=1e-8, maximize=True,
        capturable=False, differentiable=False, **options,
    )  # fmt: skip


def run_motif_and_inria(dtype, values):
    params, state = [values(shape, dtype) for shape in ROWS], {}
    group = {"params": params, "lr": 0.01, "weight_decay": 0.1}
    inria = optim.compat.SparseGaussianAdam(params, 0.01, 1e-15, **rounding_for(dtype))
    for _ in range(STEPS):
        for param in params:
            param.grad = values(param.shape, dtype)
        optim.compat.step_adamw(
            state, {**group, "adamw_betas": (0.9, 0.95), "adamw_eps": 1e-8}, **rounding_for(dtype)
        )
        inria.step(values.mask(70), 70)
    return [*params, *(state[p]["moment2"] for p in params), *float_states(inria, params)]


def run_norm(dtype, values):
    return [optim.grad_norm([values(shape, dtype) for shape in [*SHAPES, (300_001,)]])]


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def all_runs():
    classes = [
        ("AdamW", {}),
        ("AdamW", {"amsgrad": True, "maximize": True}),
        ("Adam", {}),
        ("Adam", {"skip_zero_grads": True}),
        ("Adan", {}),
        ("Adan", {"no_prox": True}),
    ]
    for dtype, precision in [*FORMATS, (torch.complex64, {})]:
        packed = precision.get("state_dtype") == torch.int8
        for name, extra in classes:
            if not (packed and "skip_zero_grads" in extra):
                options = {**extra, **precision}
                yield (name, dtype, options), partial(run_class, name, options, dtype)
        for name in ("AdamW", "Adan"):
            run = partial(run_class, name, precision, dtype)
            yield (name, dtype, precision, "clipped"), partial(run, clipped=True)
            yield (name, dtype, precision, "channels_last"), partial(run, layout=channels_last)
        if "master_weights" in precision or precision.get("state_dtype") not in (None, FLOATS[0]):
            continue
        for how in [
            *((correction, "mask") for correction in ("global", "none", "per_row")),
            ("global", "gradient"),
            ("per_row", "sparse"),
        ]:
            run = partial(run_selective, *how, precision, dtype)
            yield ("SelectiveAdam", dtype, precision, *how), run

    functions = [(fused_adamw, 2), (fused_adamw, 3), (adan, 4), (adan_multi_tensor, 4)]
    functions += [(easyvolcap, 2), (selective_adam, 2)]
    halves = [torch.float16, torch.bfloat16]
    for dtypes in [*((d, d) for d in FLOATS), *((half, torch.float32) for half in halves)]:
        for function, states in functions:
            shapes = ROWS if function is selective_adam else SHAPES
            run = partial(run_function, function, states, *dtypes, shapes=shapes)
            yield (function.__name__, states, *dtypes), run
    for dtype in [torch.float32, *halves]:
        run = partial(run_function, adan_single_tensor, 4, torch.float32, dtype)
        yield ("adan_single_tensor", dtype), run
    for dtype in FLOATS:
        yield ("step_adamw, SparseGaussianAdam", dtype), partial(run_motif_and_inria, dtype)
        yield ("grad_norm", dtype), partial(run_norm, dtype)


RUNS = {" ".join(map(str, name)).replace("torch.", ""): run for name, run in all_runs()}


def digest(name, device):
    results = RUNS[name](Values(device))
    assert all(result.isfinite().all() for result in results)
    return hashlib.sha256(b"".join(bits(t).numpy().tobytes() for t in results)).hexdigest()[:12]


if __name__ == "__main__":
    print(json.dumps({name: digest(name, sys.argv[1]) for name in RUNS}, indent=0))
