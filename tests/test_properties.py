"""Random shapes, strides, offsets, dtypes, masks and options against float64, with guard bytes."""

import hashlib
import math

import pytest
import references
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FLOATS,
    FORMATS,
    PRECISIONS,
    ROW_FORMATS,
    assert_same_bits,
    bits,
    make_params,
    optim,
    params_of,
    run_python,
    set_grads,
    snapshot,
    train,
    twins,
)

GUARD = 64
FILL = 0xA5

sizes = st.one_of(st.integers(0, 9), st.sampled_from([31, 33, 127, 128, 129, 255, 257, 1025]))
shapes = st.lists(sizes, max_size=3).filter(lambda shape: math.prod(shape) < 70_000)
# The order of dimensions in memory, the distance between elements, and the offset.
layouts = st.one_of(
    st.just((0, 1, 0)),
    st.tuples(st.just(0), st.just(1), st.integers(0, 9)),
    st.tuples(st.integers(0, 2), st.integers(1, 3), st.integers(0, 9)),
)
hyperparameters = st.fixed_dictionaries(
    {
        "lr": st.sampled_from([0.0, 1e-3, 0.1]),
        "eps": st.sampled_from([1e-8, 1e-2]),
        "weight_decay": st.sampled_from([0.0, 0.3]),
        "betas": st.tuples(*[st.sampled_from([0.0, 0.5, 0.9, 0.999])] * 3),
    }
)


class Guarded:
    """A tensor in the middle of a buffer whose other bytes must not change."""

    def __init__(self, values, layout, device):
        rotation, spacing, offset = layout
        strides, stride = [0] * values.dim(), spacing
        for d in reversed(range(values.dim())):
            d = (d + rotation) % values.dim()
            strides[d], stride = stride, stride * max(values.shape[d], 1)
        length = (2 * GUARD + offset + stride) * values.element_size()
        self.buffer = torch.full((length,), FILL, dtype=torch.uint8, device=device)
        self.tensor = self.buffer.view(values.dtype).as_strided(
            values.shape, strides, GUARD + offset
        )
        self.blank = self.tensor.clone()
        self.tensor.copy_(values)

    def assert_intact(self):
        self.tensor.copy_(self.blank)
        assert self.buffer.eq(FILL).all()


@given(data=st.data())
def test_a_step_matches_float64_and_stays_in_its_tensors(device, data):
    draw = data.draw
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    name = draw(st.sampled_from(["AdamW", "Adam", "Adan", "SelectiveAdam"]))
    selective = name == "SelectiveAdam"
    numbers = draw(hyperparameters)
    numbers["betas"] = numbers["betas"][: 3 if name == "Adan" else 2]
    switches = {
        "AdamW": ["maximize", "amsgrad"],
        "Adam": ["maximize", "amsgrad", "skip_zero_grads"],
        "Adan": ["maximize", "no_prox"],
    }
    options = {key: draw(st.booleans()) for key in switches.get(name, [])}
    stochastic = draw(st.booleans())
    keys = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * options.get("amsgrad", False)
    keys += ["exp_avg_diff", "neg_pre_grad"] * (name == "Adan")
    rows = [draw(sizes)] if selective else []
    mask = torch.rand(rows, generator=generator) < draw(st.sampled_from([0.05, 0.5, 1]))

    def guarded(shape, dtype, layout, positive=False):
        values = torch.randn(shape, generator=generator)
        return Guarded((values.abs() + 0.1 if positive else values).to(dtype), layout, device)

    cases = []
    for _ in range(draw(st.integers(1, 4))):
        shape = rows + draw(shapes.filter(lambda shape: math.prod(rows + shape) < 70_000))
        dtype = draw(
            st.sampled_from([d for d in FLOATS if not (stochastic and d == torch.float16)])
        )
        others = st.sampled_from([dtype, torch.float32] if dtype.itemsize == 2 else [dtype])
        layout = st.just(draw(layouts)) if draw(st.booleans()) else layouts
        state_dtype = draw(others)
        buffers = [guarded(shape, dtype, draw(layout)), guarded(shape, draw(others), draw(layout))]
        buffers += [guarded(shape, state_dtype, draw(layout), key.endswith("_sq")) for key in keys]
        buffers[1].tensor.masked_fill_(buffers[1].tensor.abs() < 0.1, 0)
        buffers[0].tensor.grad_dtype = None
        buffers[0].tensor.grad = buffers[1].tensor
        cases.append((buffers, draw(st.sampled_from([0, 1, 7, 10_000]))))

    rounding = "stochastic" if stochastic else "nearest"
    optimizer = getattr(optim, name)(
        [b[0].tensor for b, _ in cases], rounding=rounding, **numbers, **options
    )
    expected = []
    for buffers, count in cases:
        state = {key: buffer.tensor for key, buffer in zip(keys, buffers[2:])}
        optimizer.state[buffers[0].tensor] = {
            "step": torch.tensor(float(count), device=device),
            **state,
        }
        p, g, *states = (references.wide(buffer.tensor) for buffer in buffers)
        signed = -g if options.get("maximize") else g
        terms = torch.full_like(p, 20)
        if selective:
            after = references.selective(p, g, states, count + 1, mask, **numbers)
        elif name == "Adan":
            after = references.adan(
                p, signed, states, count + 1, no_prox=options["no_prox"], **numbers
            )
            # Bias correction can make both of Adan's momentum terms large, with opposite signs.
            first_size = numbers["lr"] / (1 - numbers["betas"][0] ** (count + 1))
            root = (after[2] / (1 - numbers["betas"][2] ** (count + 1))).sqrt()
            terms += first_size * after[1].abs() / (root + numbers["eps"])
        else:
            skip_zero = options.get("skip_zero_grads", False)
            after = references.adam(
                p,
                signed,
                states,
                count + 1,
                decoupled=name == "AdamW",
                skip_zero=skip_zero,
                **numbers,
            )
        # Where the denominator cancels to nearly nothing, float32 cannot be held to float64.
        expected.append(([after[0], g, *after[1:]], after[2] > 1e-2, terms))

    optimizer.step(*([mask.to(device)] if selective else []))

    for (buffers, _), (exact, well_conditioned, terms) in zip(cases, expected):
        weight, exact_weight, terms = (
            tensor.cpu()[well_conditioned] for tensor in (buffers[0].tensor, exact[0], terms)
        )
        references.assert_rounded_once(weight, exact_weight, stochastic, terms)
        for buffer, values in zip(buffers[1:], exact[1:]):
            references.assert_rounded_once(buffer.tensor, values, stochastic)
        for buffer in buffers:
            buffer.assert_intact()


@given(
    shape=shapes,
    option=st.sampled_from(sorted(PRECISIONS)),
    name=st.sampled_from(["AdamW", "Adan"]),
    offset=st.integers(0, 17),
)
def test_packed_formats_ignore_alignment_and_stay_in_their_tensors(
    device, shape, option, name, offset
):
    plain = getattr(optim, name)(make_params(device, torch.bfloat16, [shape]), **PRECISIONS[option])
    train(plain, steps=1)
    (param,) = params_of(plain)
    tensors = {"param": param.detach(), "grad": param.grad, **plain.state[param]}
    buffers = {
        key: Guarded(t, (0, 1, offset), device) for key, t in tensors.items() if torch.is_tensor(t)
    }
    shifted = getattr(optim, name)([buffers["param"].tensor], **PRECISIONS[option])
    buffers["param"].tensor.grad = buffers["grad"].tensor
    shifted.state[buffers["param"].tensor] = {
        k: buffers[k].tensor if k in buffers else v for k, v in plain.state[param].items()
    }
    plain.step()
    shifted.step()
    assert_same_bits(snapshot(shifted), snapshot(plain))
    for buffer in buffers.values():
        buffer.assert_intact()


@pytest.mark.parametrize("name", ["AdamW", "Adan", "SelectiveAdam"])
def test_results_do_not_depend_on_how_tensors_are_split_into_calls(device, name):
    params = make_params(device, torch.bfloat16, [(1 + i * 37 % 3000,) for i in range(1300)])
    pair = [getattr(optim, name)(own, rounding="stochastic") for own in (params, twins(params))]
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
    for dtype, options in FORMATS:
        rules = [
            (optim.Adam, {"weight_decay": 0.1}),
            (optim.AdamW, {"amsgrad": True}),
            (optim.Adan, {"max_grad_norm": 1.0}),
        ]
        if (dtype, options) in ROW_FORMATS:
            rules.append((optim.SelectiveAdam, {"bias_correction": "per_row"}))
        for cls, extra in rules:
            optimizer = cls(make_params("cpu", dtype, [(3,), (700, 101)]), **options, **extra)
            train(optimizer, steps=2)
            weights, states = snapshot(optimizer)
            for value in [
                *weights,
                *(v for state in states for v in state.values()),
                optimizer.grad_norm,
            ]:
                digest.update(bits(value).numpy().tobytes() if torch.is_tensor(value) else b"")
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
        "import torch, support, test_properties;"
        f"torch.set_num_threads({threads});"
        "print(support.ops.cpu_instruction_set(), test_properties.fingerprint())"
    )
    result = run_python("-c", script, FUSED_OPTIM_CPU=name)
    assert result.stdout.split() == [name, own_fingerprint]


@pytest.mark.slow
def test_an_unknown_instruction_set_is_refused():
    script = "from support import *; optim.grad_norm([torch.ones(1)])"
    result = run_python("-c", script, check=False, FUSED_OPTIM_CPU="sse9")
    assert "FUSED_OPTIM_CPU: expected baseline" in result.stderr
