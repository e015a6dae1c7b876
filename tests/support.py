"""The built kernel, and what many tests do with it."""

import copy
import importlib
import io
import os
import subprocess
import sys
from pathlib import Path

import torch
from kernels import get_kernel

ROOT = Path(__file__).parent.parent

optim = get_kernel("org/fused-optim", version=1)


def private_module(name):
    return importlib.import_module(f"{optim.__name__}.{name}")


REFUSED = (ValueError, TypeError, RuntimeError)
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
SHAPES = [(), (0,), (1,), (7,), (33, 5), (1024,), (5123,), (3, 11000)]
# Every class can step these.
ROWS = [(7,), (33, 5), (700, 3)]
BF16 = torch.bfloat16

NEAREST = {"rounding": "nearest"}
PRECISIONS = {
    "stochastic": {},
    "master": {"master_weights": True},
    "float32_states": {"state_dtype": torch.float32},
    "int8": {"state_dtype": torch.int8},
    "master_bfloat16": {"master_weights": True, "state_dtype": torch.bfloat16},
    "master_int8": {"master_weights": True, "state_dtype": torch.int8},
    "nearest": NEAREST,
    "nearest_float32": {**NEAREST, "state_dtype": torch.float32},
    "nearest_bfloat16": {**NEAREST, "state_dtype": torch.bfloat16},
    "nearest_int8": {**NEAREST, "state_dtype": torch.int8},
}
# Every pair of weight and state storage that the classes reach.
FORMATS = [
    *((dtype, {}) for dtype in (torch.float32, torch.float16, torch.float64)),
    *((torch.float16, PRECISIONS[name]) for name in ("nearest", "nearest_float32")),
    *((torch.float32, {"state_dtype": dtype}) for dtype in (torch.bfloat16, torch.int8)),
    *((torch.bfloat16, options) for options in PRECISIONS.values()),
]


def randn(shape, device="cpu", dtype=torch.float32):
    """The same values on every device."""
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return torch.randn(shape, dtype=wide).to(dtype).to(device)


def make_params(device, dtype=torch.float32, shapes=SHAPES):
    return [torch.nn.Parameter(randn(shape, device, dtype)) for shape in shapes]


def twins(params, **to):
    return [torch.nn.Parameter(p.detach().to(copy=True, **to)) for p in params]


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def set_grads(*param_lists, scale=1.0):
    """The same random gradients for every list, in the first one's precision."""
    for params in zip(*param_lists):
        grad = randn(params[0].shape, dtype=params[0].dtype) * scale
        for param in params:
            param.grad = grad.to(param.device, param.dtype, copy=True)


def train(*optimizers, steps=5, scale=1.0):
    for _ in range(steps):
        set_grads(*map(params_of, optimizers), scale=scale)
        for optimizer in optimizers:
            optimizer.step()


def bits(tensor):
    flat = tensor.detach().cpu().reshape(-1)
    return torch.empty(flat.shape, dtype=flat.dtype).copy_(flat).view(torch.uint8)


def assert_same_bits(actual, expected):
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert torch.equal(bits(actual), bits(expected))
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same_bits(actual[key], expected[key])
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same_bits(*pair)
    else:
        assert actual == expected


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False, check_device=False
    )


def relative_error(actual, exact):
    actual, exact = (
        torch.cat([t.detach().cpu().double().flatten() for t in own]) for own in (actual, exact)
    )
    return ((actual - exact).norm() / exact.norm()).item()


def snapshot(optimizer):
    """Copies of all weights and states."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # a kernel may still be stepping a state in host memory
    params = params_of(optimizer)
    states = [copy.deepcopy(optimizer.state.get(p, {})) for p in params]
    return [p.detach().clone() for p in params], states


def exact_weights(optimizer):
    exact = getattr(optimizer, "master_weight", lambda p: p.detach().to(torch.float32, copy=True))
    return [exact(param) for param in params_of(optimizer)]


def through_a_file(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, map_location="cpu", weights_only=True)


def profiled(**options):
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], **options)


def run_python(*arguments, cwd=ROOT, python=sys.executable, check=True, **env):
    """A variable that is None is unset. By default the child can import these tests."""
    search_path = [str(ROOT), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    threads = str(torch.get_num_threads())  # this worker's share of the cores
    env = {"PYTHONPATH": os.pathsep.join(search_path), "OMP_NUM_THREADS": threads, **env}
    result = subprocess.run(
        [python, *map(str, arguments)],
        cwd=cwd,
        env={k: v for k, v in {**os.environ, **env}.items() if v is not None},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert not check or result.returncode == 0, result.stdout[-4000:] + result.stderr[-6000:]
    return result


def torchrun(ranks, module, *arguments, device="cpu", **options):
    # With a GPU in sight, torch would give each rank one of its own.
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return run_python(
        *launcher,
        "--nproc-per-node",
        ranks,
        "-m",
        module,
        *arguments,
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
        **hidden,
        **options,
    )
