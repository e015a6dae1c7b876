"""Random shapes, strides, offsets, dtypes, masks and options against the formulas in float64."""

import math

import references
import torch
from guarded import Guarded, layouts, shapes, sizes
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, optim
from table import Row

fractions = st.sampled_from([0.0, 0.5, 0.9, 0.999])
SHARED = {"lr": st.sampled_from([0.0, 1e-3, 0.1]), "weight_decay": st.sampled_from([0.0, 0.3])}
ADAM = {**SHARED, "eps": st.sampled_from([1e-8, 1e-2]), "betas": st.tuples(fractions, fractions)}
ON_OFF = st.booleans()
OPTIONS = {
    "AdamW": {**ADAM, "maximize": ON_OFF, "amsgrad": ON_OFF},
    "Adam": {**ADAM, "maximize": ON_OFF, "amsgrad": ON_OFF, "skip_zero_grads": ON_OFF},
    "Adan": {**ADAM, "betas": st.tuples(*[fractions] * 3), "maximize": ON_OFF, "no_prox": ON_OFF},
    "Lion": {**SHARED, "betas": ADAM["betas"], "maximize": ON_OFF},
    "SGD": {**SHARED, "momentum": fractions, "dampening": fractions, "nesterov": ON_OFF},
    "SelectiveAdam": ADAM,
}


def formula(name, p, g, states, t, mask, *, maximize=False, amsgrad=False, **options):
    """The new weight and states; where float32 can be held to them; and the size of their terms."""
    g, terms = -g if maximize else g, torch.full_like(p, 20)
    if name == "SGD":
        return references.sgd(p, g, states, t, **options), terms > 0, terms
    if name == "Lion":
        direction = torch.lerp(g, states[0], options["betas"][0])
        is_clear = (direction.abs() > 1e-5) | (direction == 0)
        return references.lion(p, g, states, t, **options), is_clear, terms
    if name == "SelectiveAdam":
        after = references.selective(p, g, states, t, mask, **options)
    elif name == "Adan":
        after = references.adan(p, g, states, t, **options)
        # Bias correction can make both of Adan's momentum terms large, with opposite signs.
        first_size = options["lr"] / (1 - options["betas"][0] ** t)
        root = (after[2] / (1 - options["betas"][2] ** t)).sqrt()
        terms += first_size * after[1].abs() / (root + options["eps"])
    else:
        skips = options.pop("skip_zero_grads", False)
        after = references.adam(
            p, g, states, t, decoupled=name == "AdamW", skip_zero=skips, **options
        )
    return after, after[2] > 1e-2, terms


@given(data=st.data())
def test_a_step_matches_float64_and_stays_in_its_tensors(device, data):
    draw = data.draw
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    name = draw(st.sampled_from(list(OPTIONS)))
    options, stochastic = draw(st.fixed_dictionaries(OPTIONS[name])), draw(ON_OFF)
    if options.get("nesterov"):
        options.update(momentum=0.9, dampening=0)
    row = Row(name, getattr(optim, name), options)
    # A first moment that exists is stepped, even where its beta is 0.
    keys = [*dict.fromkeys([s.key for s in row.rule.moments if s.or_present] + row.moments)]
    rows = [draw(sizes)] if row.by_rows else []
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
        layout = st.just(draw(layouts)) if draw(ON_OFF) else layouts
        state_dtype = draw(others)
        buffers = [guarded(shape, dtype, draw(layout)), guarded(shape, draw(others), draw(layout))]
        buffers += [guarded(shape, state_dtype, draw(layout), key.endswith("_sq")) for key in keys]
        buffers[1].tensor.masked_fill_(buffers[1].tensor.abs() < 0.1, 0)
        buffers[0].tensor.grad_dtype = None
        buffers[0].tensor.grad = buffers[1].tensor
        cases.append((buffers, draw(st.sampled_from([0, 1, 7, 10_000]))))

    rounding = "stochastic" if stochastic else "nearest"
    optimizer, expected = row([b[0].tensor for b, _ in cases], rounding=rounding), []
    for buffers, count in cases:
        optimizer.state[buffers[0].tensor] = {
            "step": torch.tensor(float(count), device=device),
            **{key: buffer.tensor for key, buffer in zip(keys, buffers[2:])},
        }
        p, g, *states = (references.wide(buffer.tensor) for buffer in buffers)
        after, well_conditioned, terms = formula(name, p, g, states, count + 1, mask, **options)
        expected.append(([after[0], g, *after[1:]], well_conditioned, terms))

    optimizer.step(*([mask.to(device)] if row.by_rows else []))

    for (buffers, _), (exact, well_conditioned, terms) in zip(cases, expected):
        weight, exact_weight, terms = (
            tensor.cpu()[well_conditioned] for tensor in (buffers[0].tensor, exact[0], terms)
        )
        references.assert_rounded_once(weight, exact_weight, stochastic, terms)
        assert len(buffers) == len(exact)
        for buffer, values in zip(buffers[1:], exact[1:]):
            references.assert_rounded_once(buffer.tensor, values, stochastic)
        for buffer in buffers:
            buffer.assert_intact()
