"""Streams, graphs, synchronisation and launches."""

import pytest
import torch
from support import (
    PRECISIONS,
    assert_same_bits,
    make_params,
    optim,
    params_of,
    run_python,
    set_grads,
    snapshot,
    through_a_file,
    train,
    twins,
)
from table import ALL, BY_LABEL, ELEMENTWISE

pytestmark = pytest.mark.cuda

# An offloaded state of the last shape is copied to the GPU and back.
ROWS = [(500,), (500, 3), (500, 45), (500, 300)]
DENSE_OPTIONS = {"max_grad_norm": 1.0, "skip_nonfinite": True, "ema_decay": 0.9}
PLAIN_CASES = [(row, {"max_grad_norm": 1.0} if row.by_rows else DENSE_OPTIONS) for row in ALL]
CASES = [
    *PLAIN_CASES,
    (BY_LABEL["AdamW"], {}),
    *((BY_LABEL[name], {"max_grad_norm": 1.0, "offload": True}) for name in ("AdamW", "Muon")),
    *((BY_LABEL["AdamW"], {"max_grad_norm": 1.0, **options}) for options in PRECISIONS.values()),
]


def build(row, options, params=None):
    params = params or make_params("cuda", torch.bfloat16, ROWS)
    return row(params, lr=torch.tensor(0.01, device="cuda"), **options)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize(("row", "options"), CASES, ids=str)
def test_steps_never_wait_for_the_gpu(row, options):
    params = make_params("cuda", torch.float32, ROWS) + [torch.ones(500, 2, device="cuda")[:, 0]]
    optimizer, scaler = build(row, {**options, "fused": True}, params), torch.amp.GradScaler()
    set_grads(params)
    scaler.scale(torch.ones((), device="cuda"))
    masks = [torch.ones(500, device="cuda")] if row.by_rows else []

    def steps():
        torch.cuda.set_sync_debug_mode("error")
        try:
            optimizer.step()
            scaler.step(optimizer, *masks)
            scaler.update()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    steps()
    # The debug mode sees only torch's own calls. A busy GPU shows any wait.
    torch.cuda._sleep(400_000_000)
    busy = torch.cuda.Event()
    busy.record()
    steps()
    assert not busy.query()
    assert optimizer.state[params[0]]["step"] == 4


@pytest.mark.parametrize(("row", "options"), CASES, ids=str)
def test_a_captured_step_replays_like_eager_steps(row, options):
    graphed = build(row, options)
    eager = build(row, options, twins(params_of(graphed)))
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.8) for o in (graphed, eager)]
    masks = [torch.ones(500, dtype=torch.bool, device="cuda")] if row.by_rows else []
    train(graphed, eager, steps=1)
    saved = through_a_file(eager.state_dict())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graphed.step(*masks)

    for step in range(6):
        if step == 3:
            graphed.load_state_dict(saved)
            eager.load_state_dict(saved)
        set_grads(params_of(eager))
        for param, twin in zip(params_of(graphed), params_of(eager)):
            param.grad.copy_(twin.grad)
        for mask in masks:
            mask.copy_(torch.rand(500) < 0.5)
        graph.replay()
        eager.step(*masks)
        for scheduler in schedulers:
            scheduler.step()
        assert_same_bits(snapshot(graphed), snapshot(eager))
        assert_same_bits(graphed.grad_norm, eager.grad_norm)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("fault", ["no state", "lr", "step", "mask"])
def test_a_capture_that_would_replay_wrongly_is_refused(fault):
    optimizer = build(optim.SelectiveAdam, {})
    set_grads(params_of(optimizer))
    if fault != "no state":
        optimizer.step()
    if fault == "lr":
        optimizer.param_groups[0]["lr"] = torch.tensor(0.1)
    if fault == "step":
        optimizer.state[params_of(optimizer)[1]]["step"] = torch.ones(())
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="graph"):
        optimizer.step(torch.ones(500) if fault == "mask" else None)


@pytest.mark.parametrize(("row", "options"), PLAIN_CASES, ids=str)
def test_a_step_follows_its_gradients_on_a_side_stream(row, options):
    side = build(row, options)
    main = build(row, options, twins(params_of(side)))
    train(side, main, steps=1)
    set_grads(params_of(main))
    main.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        for param, twin in zip(params_of(side), params_of(main)):
            param.grad.copy_(twin.grad)
        side.step()
    torch.cuda.synchronize()
    assert_same_bits(snapshot(side), snapshot(main))


def test_parameters_on_a_device_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    params = make_params("cuda:1", shapes=ROWS) + make_params("cuda:0", shapes=ROWS)
    pair = [
        build(optim.AdamW, {"max_grad_norm": 1.0}, own)
        for own in (params, twins(params, device="cuda:0"))
    ]
    train(*pair)
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(*map(params_of, pair), check_device=False)


def launches(optimizer):
    """The names of all kernels and copies of a step."""
    for param in params_of(optimizer):
        param.grad = torch.randn_like(param)
    optimizer.step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        optimizer.step()
        torch.cuda.synchronize()
    on_the_gpu = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return [event.name for event in on_the_gpu if not event.is_user_annotation]


def test_hundreds_of_groups_take_as_few_launches_as_one():
    params = make_params("cuda", shapes=[(10 + i,) for i in range(465)])
    groups = [
        {"params": [p], "lr": 1e-5 * i, "weight_decay": 0.1 * (i % 2)} for i, p in enumerate(params)
    ]
    names = launches(optim.AdamW(groups))
    assert len(names) == len(launches(optim.AdamW(params))) == 2
    assert "plan_step" in names[0]
    assert "dense_step" in names[1]


@pytest.mark.parametrize("row", ELEMENTWISE, ids=str)
def test_more_tensors_take_no_more_launches(row):
    def count(blocks):
        params = make_params("cuda", shapes=[(16, 640), (1280, 16), (640,), (8, 6, 3, 3)] * blocks)
        for param in params[3::4]:
            param.data = param.data.contiguous(memory_format=torch.channels_last)
        return len(launches(row(params)))

    assert 0 < count(1) == count(10)


def test_a_step_needs_under_a_mebibyte():
    params = list(torch.zeros(10_000, 4096, device="cuda"))
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = optim.Adan(params, max_grad_norm=1.0)
    optimizer.step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before <= 2**20


def test_a_gpu_that_the_binary_cannot_serve_is_named():
    """With these variables, the driver accepts neither machine code nor PTX."""
    script = (
        "import torch; from support import optim; optim.grad_norm([torch.empty(4, device='cuda')])"
    )
    result = run_python("-c", script, check=False, CUDA_FORCE_PTX_JIT="1", CUDA_DISABLE_PTX_JIT="1")
    assert "cannot run on a GPU of compute capability" in result.stderr
