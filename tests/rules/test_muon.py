"""Muon against its formula in float64, and against torch's."""

import copy
import math
import os
import signal
from functools import partial

import pytest
import references
import torch
from pages import script_of
from support import (
    BF16,
    FORMATS,
    PRECISIONS,
    assert_close,
    assert_same_bits,
    exact_weights,
    make_params,
    optim,
    params_of,
    private_module,
    randn,
    relative_error,
    set_grads,
    snapshot,
    through_a_file,
    train,
    twins,
)
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from benchmarks.peers import timm_module

MATRICES = [(24, 24), (16, 80), (80, 16), (16, 80), (16, 50), (33, 5), (1, 9), (9, 1), (40, 50)]
# A direction passes through bfloat16 twice.
ROUNDING = 0.01
POLAR_EXPRESS = [
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
]


def with_safety(factor):
    return [(a / factor, b / factor**3, c / factor**5) for a, b, c in POLAR_EXPRESS]


def direction(grad, cls=optim.Muon, group=None, **options):
    """What one step subtracts from a weight of zero, without momentum."""
    param = torch.zeros_like(grad)
    param.grad = grad.clone()
    groups = [{"params": [param], **(group or {})}]
    cls(groups, lr=1.0, weight_decay=0.0, momentum=0.0, **options).step()
    return -param


def exact_direction(grad, **iteration):
    zero = torch.zeros(grad.shape, dtype=torch.float64)
    options = {"lr": 1, "weight_decay": 0, "momentum": 0, "nesterov": True, **iteration}
    return -references.muon(zero, references.wide(grad), zero, **options)[0]


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("rule", [None, "original", "match_rms_adamw", "spectral_unclamped"])
def test_steps_follow_the_formula(device, nesterov, rule):
    options = {"lr": 0.1, "weight_decay": 0.3, "momentum": 0.8, "nesterov": nesterov}
    params = make_params(device, shapes=MATRICES)
    optimizer = optim.Muon(params, **options, adjust_lr_fn=rule)
    buffers = [torch.zeros(shape, dtype=torch.float64) for shape in MATRICES]
    for _ in range(3):
        before = list(map(references.wide, params))
        train(optimizer, steps=1)
        for index, (param, old) in enumerate(zip(params, before)):
            grad = references.wide(param.grad)
            new, buffers[index] = references.muon(
                old, grad, buffers[index], **options, adjust_lr_fn=rule
            )
            decayed = old * 0.97
            assert relative_error([references.wide(param) - decayed], [new - decayed]) < 0.02
            assert_close(optimizer.state[param]["momentum_buffer"], buffers[index], 1e-6)


@pytest.fixture(params=["as it is", "float16"])
def precision(request, device, monkeypatch):
    """The CPU also runs the iteration in the precision of a GPU."""
    if request.param == "float16":
        schedule = private_module("_muon.schedule")
        monkeypatch.setattr(schedule, "working_dtype", lambda _: torch.float16)
    clear = private_module("_muon.waves")._plan.cache_clear
    clear()
    yield
    clear()


def with_spectrum(shape, span):
    left, _, right = torch.linalg.svd(randn(shape, dtype=torch.float64), full_matrices=False)
    values = torch.logspace(0, -span, min(shape), dtype=torch.float64)
    return (left * values @ right).float()


def rank_one(shape):
    return randn((shape[0], 1)) * randn((1, shape[1]))


INPUTS = {
    **{f"span 1e{n}": lambda shape, n=n: with_spectrum(shape, n) for n in (1, 2, 3, 4)},
    "rank one": rank_one,
    "one row": lambda shape: randn((1, shape[1])),
    "tiny": lambda shape: randn(shape) * 1e-20,
    "near eps": lambda shape: randn(shape) * 1e-10,
    "huge": lambda shape: randn(shape) * 1e15,
}


@pytest.mark.usefixtures("precision")
@pytest.mark.parametrize("shape", [(96, 96), (64, 256), (256, 64)], ids=str)
@pytest.mark.parametrize("name", INPUTS)
def test_the_error_is_no_larger_than_torchs(device, name, shape):
    grads = [INPUTS[name](shape).to(device) for _ in range(4)]
    exact = list(map(exact_direction, grads))
    ours, theirs = ([direction(g, cls) for g in grads] for cls in (optim.Muon, torch.optim.Muon))
    assert relative_error(ours, exact) <= relative_error(theirs, exact)


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(520, 520), (512, 1032), (1560, 520)], ids=str)
@pytest.mark.parametrize("name", INPUTS)
def test_the_error_of_the_symmetric_kernels_sizes_is_no_larger_than_torchs(name, shape):
    grad = INPUTS[name](shape).cuda()
    exact = exact_direction(grad)
    ours, theirs = (direction(grad, cls) for cls in (optim.Muon, torch.optim.Muon))
    assert relative_error([ours], [exact]) <= relative_error([theirs], [exact])


@pytest.mark.usefixtures("precision")
def test_the_error_on_a_trained_transformers_gradients_is_no_larger_than_torchs(device):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
    model = torch.nn.Sequential(torch.nn.Embedding(256, 64), layer, torch.nn.Linear(64, 256))
    with open(references.__file__, "rb") as file:
        text = torch.tensor(list(file.read(32 * 65))).view(32, 65)
    trainer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(10):
        trainer.zero_grad()
        torch.nn.functional.cross_entropy(model(text[:, :-1]).mT, text[:, 1:]).backward()
        trainer.step()
    for grad in (p.grad.to(device) for p in layer.parameters() if p.dim() == 2):
        errors = [
            relative_error([direction(grad, cls)], [exact_direction(grad)])
            for cls in (optim.Muon, torch.optim.Muon)
        ]
        assert errors[0] <= errors[1]


def largest_singular_value(matrix):
    """Much quicker than by an SVD."""
    return torch.linalg.eigvalsh((matrix.T @ matrix).cpu())[-1].sqrt()


@pytest.mark.usefixtures("precision")
@pytest.mark.parametrize("shape", [(8, 8), (3, 40), (128, 32)], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"ns_steps": 30}, {"eps": 0.0}, {"ns_coefficients": with_safety(1.01)}],
    ids=["usual", "30 steps", "no eps", "polar express"],
)
def test_a_finite_gradient_gives_a_bounded_step(device, shape, options):
    if device == "cuda" and shape == (128, 32):
        shape = (2048, 512)  # for the symmetric kernel
    largest, lone = torch.finfo(torch.float32).max, torch.zeros(shape)
    lone[0, 0] = 1
    patterns = [torch.ones(shape), lone, randn(shape).sign()]
    patterns += [(own := rank_one(shape)) / own.abs().max() for _ in range(4)]
    for pattern in patterns:
        for scale in (1e-44, 1e-20, 1e-8, 1.0, 1e15, largest):
            step = direction((pattern * scale).to(device), **options)
            assert largest_singular_value(step) < 1.3 * max(1, shape[0] / shape[1]) ** 0.5
    assert direction(torch.zeros(shape, device=device), **options).eq(0).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_nonfinite_gradient_spoils_its_own_matrix_alone(device, bad):
    grad = randn((3, 8, 20), device)
    expected = direction(grad, group={"matrices": "batched"})
    grad[1, 2, 3] = bad
    found = direction(grad, group={"matrices": "batched"})
    assert found[1].isnan().all()
    assert_same_bits(found[::2], expected[::2])


@pytest.mark.usefixtures("precision")
@pytest.mark.parametrize("shape", [(48, 48), (32, 128)], ids=str)
@pytest.mark.parametrize("steps", [0, 1, 3, 8, "polar express"])
def test_other_iterations(device, shape, steps):
    grad = randn(shape, device)
    if steps == "polar express":
        coefficients, options = with_safety(1.05), {"ns_coefficients": with_safety(1.05)}
    else:
        coefficients, options = [(3.0, -3.2, 1.2)] * steps, {"ns_steps": steps}
        options["ns_coefficients"] = [3, -3.2, 1.2]
    exact = exact_direction(grad, coefficients=coefficients)
    assert relative_error([direction(grad, **options)], [exact]) < 2 * ROUNDING


def test_filters_experts_and_splits_are_the_matrices_that_they_name(device):
    def each(parts):
        return torch.cat([direction(part.contiguous()).flatten() for part in parts])

    filters, experts = randn((12, 3, 2, 5), device), randn((2, 3, 14, 6), device)
    for grad, group, parts in [
        (filters, {"matrices": "flatten"}, [filters.flatten(1)]),
        (
            filters.to(memory_format=torch.channels_last),
            {"matrices": "flatten"},
            [filters.flatten(1)],
        ),
        (experts, {"matrices": "batched"}, experts.flatten(0, 1)),
        (experts[0, 0], {"split": [8, 3, 3]}, experts[0, 0].split([8, 3, 3])),
        (
            experts,
            {"matrices": "batched", "split": (7, 7)},
            experts.reshape(12, 7, 6),
        ),
    ]:
        assert relative_error([direction(grad, group=group)], [each(parts)]) < ROUNDING


@pytest.mark.parametrize("options", [{}, PRECISIONS["master_int8"], PRECISIONS["stochastic"]])
def test_waves_and_batches_change_only_the_rounding(device, options, monkeypatch):
    schedule = private_module("_muon.schedule")
    params = make_params(device, BF16 if options else torch.float32, MATRICES * 3)
    whole, parted = (optim.Muon(own, lr=0.1, **options) for own in (params, twins(params)))
    set_grads(params, params_of(parted))
    whole.step()
    monkeypatch.setattr(schedule, "DIRECTION_BYTES", 8000)
    monkeypatch.setattr(schedule, "SCRATCH_BYTES", 20000)
    stages = private_module("_muon.waves")
    uncached, waves = stages._plan.__wrapped__, []
    monkeypatch.setattr(stages, "_plan", lambda *own: waves.extend((p := uncached(*own))[0]) or p)
    parted.step()
    assert len(waves) > 3 and any(len(wave.batches) > 1 for wave in waves)
    assert relative_error(exact_weights(parted), exact_weights(whole)) < 1e-3
    assert_same_bits(*(references.moments(own, "momentum_buffer") for own in (parted, whole)))


@pytest.mark.parametrize(("dtype", "options"), FORMATS, ids=str)
@pytest.mark.parametrize("shape", [(9, 16, 24), (2, 150, 3, 5)], ids=str)
@pytest.mark.parametrize("is_strided", [False, True])
def test_experts_that_fill_more_than_a_wave(device, dtype, options, shape, is_strided, monkeypatch):
    schedule, stages = private_module("_muon.schedule"), private_module("_muon.waves")
    params = make_params(device, dtype, [shape])
    if is_strided:
        params[0].data = params[0].data.mT.contiguous().mT
    whole, parted = (
        optim.Muon([{"params": own, "matrices": "batched"}], 0.5, ema_decay=0.5, **options)
        for own in (params, twins(params))
    )
    uncached, counts = stages._plan.__wrapped__, []
    for _ in range(3):
        set_grads(params, params_of(parted))
        whole.step()
        with monkeypatch.context() as patch:
            patch.setattr(schedule, "DIRECTION_BYTES", 2000)
            patch.setattr(
                stages, "_plan", lambda *own: counts.append(len((p := uncached(*own))[0])) or p
            )
            parted.step()
    assert all((count == 1) == is_strided for count in counts)
    (ours,), (theirs,) = parted.state.values(), whole.state.values()
    assert ours["step"] == 3
    assert_same_bits(*(references.moments(own, "momentum_buffer") for own in (parted, whole)))
    noise = 0.01 if "stochastic" in options.values() or "state_dtype" in options else 2e-3
    assert relative_error(exact_weights(parted), exact_weights(whole)) < noise
    assert relative_error([ours["ema"]], [theirs["ema"]]) < noise


LLAMA_1B = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048), *[(8192, 2048)] * 2, (2048, 8192)]


@pytest.mark.parametrize(
    "shapes",
    [LLAMA_1B * 16, [(768, 2048)] * 768, [(768, 768, 2048)]],
    ids=["llama", "moe", "moe in one"],
)
def test_the_plan_for_a_large_model_needs_less_than_a_gibibyte(shapes):
    schedule = private_module("_muon.schedule")
    recipe = private_module("_muon.recipe").recipe_of(optim.Muon([torch.ones(1, 1)]).defaults, 0)
    recipe = recipe._replace(matrices="batched")
    team = schedule.Team(torch.device("cuda", 0))
    waves = schedule.schedule(
        tuple(schedule.Member(*own, recipe, team) for own in enumerate(shapes))
    )
    assert sum(place.size for w in waves for place in w.places) == sum(map(math.prod, shapes))
    assert max(2 * w.elements for w in waves) + max(w.scratch_bytes for w in waves) < 2**30


def test_the_adamw_half_shares_one_clip_with_the_matrices(device):
    params = make_params(device, shapes=[(7,), (16, 40), (30, 4), ()])
    theirs = twins(params)
    rest = [{"params": own, "use_muon": False, "lr": 0.02} for own in (params[:1], params[2:])]
    groups = [rest[0], {"params": params[1:2]}, rest[1]]
    ours = optim.Muon(groups, lr=0.1, adamw_betas=(0.8, 0.9), adamw_eps=0.01, max_grad_norm=0.5)
    muon = torch.optim.Muon(theirs[1:2], lr=0.1)
    adamw = torch.optim.AdamW([theirs[0], *theirs[2:]], 0.02, (0.8, 0.9), 0.01, 0.1)
    for _ in range(4):
        set_grads(params, theirs)
        norm = torch.nn.utils.clip_grad_norm_(theirs, 0.5)
        for optimizer in (ours, muon, adamw):
            optimizer.step()
        assert_close(ours.grad_norm, norm)
    assert_close([params[0], *params[2:]], [theirs[0], *theirs[2:]])
    assert_close(*(o.state[p[1]]["momentum_buffer"] for o, p in ((ours, params), (muon, theirs))))
    assert_close(params[1], theirs[1], 5e-3)


@pytest.mark.parametrize("spoilt", [0, 1])
def test_a_fault_in_one_half_stops_both(device, spoilt):
    params = make_params(device, shapes=[(5, 6), (6,)])
    optimizer = optim.Muon([{"params": params[:1]}, {"params": params[1:], "use_muon": False}])
    train(optimizer, steps=1)
    before = snapshot(optimizer)
    key = ["ns_steps", "adamw_eps"][spoilt]
    optimizer.param_groups[spoilt][key] = -1
    with pytest.raises((ValueError, RuntimeError), match=f"{key} of group {spoilt}"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


def test_a_group_that_changes_its_rule_in_mid_run_is_refused(device):
    optimizer = optim.Muon(make_params(device, shapes=[(5, 6)]))
    train(optimizer, steps=1)
    optimizer.param_groups[0]["use_muon"] = False
    with pytest.raises(ValueError, match="exp_avg"):
        optimizer.step()


@pytest.mark.parametrize(
    ("shape", "group", "message"),
    [
        ((4,), {"use_muon": True}, "use_muon=False"),
        ((4,), {"matrices": "flatten"}, "use_muon=False"),
        ((4, 3, 2), {"use_muon": True}, "matrices='flatten'"),
        ((4, 3), {"matrices": "stacked"}, "matrices of group"),
        ((4, 3), {"split": (2, 1)}, "expected 3 rows for its split, got 4"),
        ((4, 3), {"split": (5, -1)}, "split of group"),
        ((4, 3), {"split": 2}, "split of group"),
        ((4, 3), {"ns_steps": 100}, "ns_steps"),
        ((4, 3), {"ns_coefficients": [(1, 2, 3), (1, 2)]}, "ns_coefficients"),
        ((4, 3), {"adjust_lr_fn": "rms"}, "adjust_lr_fn"),
        ((4, 3), {"use_muon": "false"}, "use_muon"),
    ],
    ids=str,
)
def test_a_bad_group_is_refused_when_it_is_added_and_at_a_step(shape, group, message):
    optimizer = optim.Muon(make_params("cpu", shapes=[(2, 2)]))
    params = make_params("cpu", shapes=[shape])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": params, **group})
    assert len(optimizer.param_groups) == 1
    optimizer.param_groups.append({**optimizer.defaults, "params": params, **group})
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        train(optimizer, steps=1)
    assert_same_bits(snapshot(optimizer), before)


def test_a_complex_matrix_is_refused(device):
    with pytest.raises(ValueError, match="expected a real matrix"):
        train(optim.Muon(make_params(device, torch.complex64, [(3, 3)])))


@pytest.mark.parametrize("to_torch", [False, True])
def test_checkpoints_move_to_and_from_torch(device, to_torch):
    classes = [torch.optim.Muon, optim.Muon][:: -1 if to_torch else 1]
    source = classes[0](make_params(device, shapes=MATRICES), lr=0.05, momentum=0.9, ns_steps=4)
    train(source)
    target = classes[1](twins(params_of(source)))
    target.load_state_dict(through_a_file(source.state_dict()))
    train(source, target, steps=2)
    assert_close(*(references.moments(own, "momentum_buffer") for own in (target, source)))
    assert_close(params_of(target), params_of(source), 5e-3)


def test_torch_fails_on_8_bit_momentum_before_a_weight_changes(device):
    source = optim.Muon(make_params(device, shapes=MATRICES), state_dtype="int8")
    train(source)
    target = torch.optim.Muon(twins(params_of(source)))
    target.load_state_dict(through_a_file(source.state_dict()))
    with pytest.raises(RuntimeError, match="size"):
        train(target)
    assert_same_bits(params_of(target), params_of(source))


@pytest.fixture(scope="module")
def page():
    names = {}
    exec(script_of("docs/muon.md"), names)
    return names


def test_timms_run_goes_on_by_the_manual(device, page):
    params = make_params(device, shapes=[(48, 32), (32, 96), (7,)])
    theirs = timm_module("muon").Muon(params)
    train(theirs)
    own, start = twins(params), [param.detach().clone() for param in params]
    groups = [{"params": own[:2]}, {"params": own[2:], "use_muon": False}]
    options = {"adjust_lr_fn": "match_rms_adamw", "ns_coefficients": page["TIMM"]}
    ours = optim.Muon(groups, lr=0.02, weight_decay=0, nesterov=False, **options)
    page["take_over"](ours, dict(zip(own, copy.deepcopy([theirs.state[p] for p in params]))))
    train(ours, theirs, steps=2)
    for new, expected, old in zip(own, params, start):
        assert relative_error([new - old], [expected - old]) < 0.05


def test_a_buffer_that_sums_its_gradients_is_taken_over(device, page):
    params = make_params(device, shapes=[(16, 40)])
    whole, summed = optim.Muon(params, momentum=0.9), 0
    for _ in range(4):
        train(whole, steps=1)
        summed = 0.9 * summed + params[0].grad
    (twin,) = twins(params)
    resumed = optim.Muon([twin], momentum=0.9)
    page["take_over"](resumed, {twin: {"momentum_buffer": summed}}, summed=True)
    train(whole, resumed, steps=1)
    assert_close(resumed.state[twin]["momentum_buffer"], whole.state[params[0]]["momentum_buffer"])


@pytest.mark.parametrize("options", [{"betas": (0.8, 0.9)}, {"eps": 1e-10}], ids=str)
def test_adamws_options_under_their_usual_keys_are_refused(options):
    with pytest.raises(ValueError, match=f"adamw_{next(iter(options))}"):
        optim.Muon([{"params": [torch.ones(3)], "use_muon": False, **options}])


def test_betas_that_are_set_later_are_refused():
    optimizer = optim.Muon([{"params": [torch.ones(3)], "use_muon": False}])
    optimizer.param_groups[0]["betas"] = (0.8, 0.9)
    with pytest.raises(ValueError, match="betas"):
        train(optimizer)


def test_autocast_changes_no_bit(device):
    grad = randn((16, 40), device)
    with torch.autocast(device, BF16):
        inside = direction(grad)
    assert_same_bits(inside, direction(grad))


def test_a_signal_between_the_passes_is_handled_after_the_step(monkeypatch):
    (param,) = make_params("cpu", shapes=[(4, 4)])
    stages, seen = private_module("_muon.waves"), []
    orthogonalise = stages._orthogonalise

    def interrupted(*arguments):
        os.kill(os.getpid(), signal.SIGTERM)
        orthogonalise(*arguments)

    def save(*_):
        seen.append(param.detach().clone())

    monkeypatch.setattr(stages, "_orthogonalise", interrupted)
    previous = signal.signal(signal.SIGTERM, save)
    try:
        train(optim.Muon([param], lr=0.1), steps=1)
    finally:
        assert signal.signal(signal.SIGTERM, previous) is save
    assert_same_bits(seen, [param.detach()])


CYCLES = {
    "one cycle": partial(OneCycleLR, max_lr=0.05, total_steps=8, base_momentum=0.3),
    "cyclic": partial(CyclicLR, base_lr=0.01, max_lr=0.05, step_size_up=2, base_momentum=0.3),
    "the rate alone": partial(OneCycleLR, max_lr=0.05, total_steps=8, cycle_momentum=False),
}


def beside_torchs_pair(device):
    model = torch.nn.Linear(12, 8, device=device)
    weight, bias = twins(model.parameters())
    ours = optim.Muon(model.parameters(), lr=0.02)
    adamw = torch.optim.AdamW([bias], 0.02, (0.9, 0.95), weight_decay=0)
    return model, ours, [torch.optim.Muon([weight], 0.02), adamw]


def assert_follows(ours, pair):
    (weight,), (bias,) = map(params_of, pair)
    own_weight, own_bias = params_of(ours)
    assert_close(own_bias, bias)
    assert_close(
        ours.state[own_weight]["momentum_buffer"], pair[0].state[weight]["momentum_buffer"]
    )
    assert_close(own_weight, weight, 5e-3)


@pytest.mark.parametrize(
    ("cycle", "way"),
    [
        *((cycle, way) for cycle in CYCLES for way in ("eager", "in backward")),
        pytest.param("one cycle", "compiled", marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_both_halves_follow_a_cycled_momentum(device, cycle, way):
    model, ours, pair = beside_torchs_pair(device)
    schedulers = [CYCLES[cycle](optimizer) for optimizer in (ours, *pair)]
    step = ours.step
    if way == "compiled":
        torch.compiler.reset()
        # torch.compile breaks its graph at the wrapper that a scheduler puts on `ours.step`.
        step = torch.compile(lambda: optim.Muon.step(ours), backend="aot_eager", fullgraph=True)
    elif way == "in backward":
        ours.step_in_backward(model, max_param_grad_norm=None)
    for _ in range(5):
        theirs = [param for optimizer in pair for param in params_of(optimizer)]
        set_grads(theirs)
        ours.zero_grad()
        sum((own * other.grad).sum() for own, other in zip(model.parameters(), theirs)).backward()
        step()
        for other in (*pair, *schedulers):
            other.step()
    assert_follows(ours, pair)
    assert ours.state_dict()["param_groups"][1]["adamw_betas"] == (0.9, 0.95)


def step_beside(ours, pair):
    set_grads(params_of(ours), [param for optimizer in pair for param in params_of(optimizer)])
    for optimizer in (ours, *pair):
        optimizer.step()


def test_a_warm_up_of_the_momentum_leaves_the_adamw_half_alone(device):
    _, ours, pair = beside_torchs_pair(device)
    for momentum in (0.3, 0.5, 0.7):
        for group in (*ours.param_groups, *pair[0].param_groups):
            group["momentum"] = momentum
        step_beside(ours, pair)
    assert_follows(ours, pair)


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_cycle_goes_on_after_loading_a_checkpoint_that_had_none(device):
    _, ours, pair = beside_torchs_pair(device)
    optimizers = [ours, *pair]
    checkpoints = [through_a_file(optimizer.state_dict()) for optimizer in optimizers]
    schedulers = list(map(CYCLES["cyclic"], optimizers))
    for optimizer, checkpoint in zip(optimizers, checkpoints):
        optimizer.load_state_dict(checkpoint)
    for _ in range(3):
        for scheduler in schedulers:
            scheduler.step()
        step_beside(ours, pair)
    assert_follows(ours, pair)
