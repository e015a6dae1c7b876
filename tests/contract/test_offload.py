"""State in pinned host memory."""

import copy
import gc

import pytest
import torch
from pinning import driver_fixture, pinned  # noqa: F401
from routes import ROUTES
from support import (
    BF16,
    PRECISIONS,
    assert_same_bits,
    exact_weights,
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
from table import ALL, BY_LABEL, DENSE, each, each_format
from torch import nn

EVERYTHING = {**PRECISIONS["master_int8"], "ema_decay": 0.5}
ADAMW, MUON = BY_LABEL["AdamW"], BY_LABEL["Muon"]


def pair(row, device, dtype, shapes=((7,), (0,), (33, 5), (3, 11000)), **options):
    params = make_params(device, dtype, shapes)
    return row(params, lr=0.01, offload=True, **options), row(twins(params), lr=0.01, **options)


def large_states(optimizer):
    entries = (entry.items() for entry in optimizer.state.values())
    used = [state for state in optimizer._rule.states if state.is_used_by(optimizer.defaults)]
    small = ["step", "block_layout", *(state.key for state in used if state.extent != "element")]
    return [t for entry in entries for key, t in entry if key not in small and t.numel()]


def assert_offloaded(optimizer, driver):
    states = large_states(optimizer)
    assert states and all(t.is_cpu and t.data_ptr() in driver.regions for t in states)


def assert_go_on_alike(one, other):
    train(one, other, steps=2)
    assert_same_bits(snapshot(one), snapshot(other))


@each_format(DENSE)
def test_the_results_have_the_same_bits(device, driver, row, dtype, options):
    offloaded, plain = pair(row, device, dtype, **options, ema_decay=0.9, max_grad_norm=1.0)
    assert_go_on_alike(offloaded, plain)
    assert_offloaded(offloaded, driver)
    assert len(driver.regions) == len(large_states(offloaded))


def long_pair(row, dtype, shapes, **options):
    """With gradients. Only a GPU makes and compares so many numbers quickly."""
    params = [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]
    others = [param.clone() for param in params]
    for param, other in zip(params, others):
        param.grad = other.grad = torch.randn_like(param)
    return row(params, lr=0.01, offload=True, **options), row(others, lr=0.01, **options)


def assert_equal_on_the_gpu(offloaded, plain):
    torch.cuda.synchronize()
    for ours, theirs in zip(params_of(offloaded), params_of(plain)):
        assert torch.equal(ours, theirs)
        for key, state in plain.state[theirs].items():
            assert torch.equal(offloaded.state[ours][key].cuda(), state.cuda()), key


@pytest.mark.cuda
@each_format(DENSE)
def test_states_that_travel_in_pieces_have_the_same_bits(row, dtype, options):
    shapes = [(257, 513), (7,), (33, 130_001), (1024, 128)]
    optimizers = long_pair(row, dtype, shapes, **options, ema_decay=0.9, max_grad_norm=1.0)
    for optimizer in optimizers * 2:
        optimizer.step()
    assert_equal_on_the_gpu(*optimizers)


@pytest.mark.cuda
@each([ADAMW, MUON])
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_state_of_more_pieces_than_slots_on_a_busy_stream(row, is_captured):
    offloaded, plain = long_pair(row, BF16, [(64, 600_001), (9, 20_000)], **EVERYTHING)
    for optimizer in (offloaded, plain, plain, plain):
        optimizer.step()
    torch.cuda.synchronize()
    step = offloaded.step
    if is_captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            torch.cuda._sleep(50_000_000)
            step()
    assert_equal_on_the_gpu(offloaded, plain)


@pytest.mark.cuda
def test_a_skipped_step_brings_the_state_back_as_it_was():
    optimizers = long_pair(ADAMW, BF16, [(5_000_001,)], **EVERYTHING, skip_nonfinite=True)
    for first in (1.0, torch.nan, 1.0):
        params_of(optimizers[0])[0].grad[0] = first
        for optimizer in optimizers:
            optimizer.step()
    assert_equal_on_the_gpu(*optimizers)


@each([ADAMW, MUON])
def test_weights_and_states_of_other_strides(device, driver, row):
    offloaded, plain = pair(row, device, BF16, [(6, 5, 3, 3), (40, 3300)], **EVERYTHING)
    train(offloaded, plain, steps=1)
    filters, matrix = params_of(offloaded)
    filters.data = filters.data.contiguous(memory_format=torch.channels_last)
    matrix.data = matrix.data.T.contiguous().T
    assert_go_on_alike(offloaded, plain)


def test_pinned_memory_is_the_states_size_and_is_given_back(device, driver):
    optimizer, _ = pair(ADAMW, device, BF16, [(513, 257)] * 3, **PRECISIONS["master_int8"])
    train(optimizer, steps=1)
    assert driver.bytes < 1.1 * sum(state.nbytes for state in large_states(optimizer))
    del optimizer
    gc.collect()
    assert not driver.regions


def test_each_group_has_its_own_choice(device, driver):
    here, there = make_params(device, shapes=[(5,), (9,)])
    optimizer = optim.AdamW([{"params": [here]}, {"params": [there], "offload": True}])
    train(optimizer, steps=1)
    assert optimizer.state[here]["exp_avg"].device == here.device
    assert sorted(driver.regions.values()) == [36, 36]


def test_a_shortage_says_how_much_was_needed_and_leaves_nothing(device, driver, monkeypatch):
    offloaded, plain = pair(ADAMW, device, torch.float32, [(4096,)] * 4)
    before = snapshot(offloaded)
    for owner, name, value in (
        (driver, "limit", 100_000),
        (pinned, "available_bytes", lambda: 100_000),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            with pytest.raises(RuntimeError, match=r"offload=True needs .*\(131072 bytes\)"):
                train(offloaded, steps=1)
        gc.collect()
        assert not driver.regions and not offloaded.state
        assert_same_bits(snapshot(offloaded), before)
    assert_go_on_alike(offloaded, plain)


@each([ADAMW, MUON])
@pytest.mark.parametrize("route", [name for name in ROUTES if name != "broadcast"])
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
@pytest.mark.parametrize(("saves", "loads"), [(True, False), (False, True), (True, True)])
@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.slow
def test_checkpoints_move_freely(device, driver, row, route, options, saves, loads, tmp_path):
    models = [nn.ParameterList(make_params(device, BF16, [(7,), (3, 200)])) for _ in "ab"]
    source = row(list(models[0]), lr=0.01, offload=saves, **options)
    target = row(list(models[1]), offload=loads, **options)
    train(source, steps=2)
    ROUTES[route].save(models[0], source, tmp_path)
    ROUTES[route].load(models[1], target, tmp_path)
    assert target.param_groups[0].get("offload", False) is loads
    if loads:
        assert_offloaded(target, driver)
    else:
        assert not any(map(pinned.is_ours, large_states(target)))
    assert_go_on_alike(target, source)


def test_a_rollback_pins_nothing_more(device, driver):
    offloaded, plain = pair(ADAMW, device, BF16, **EVERYTHING)
    train(offloaded, plain, steps=1)
    saved, regions = through_a_file(offloaded.state_dict()), dict(driver.regions)
    train(offloaded, plain, steps=1)
    driver.limit = driver.bytes
    for optimizer in (offloaded, plain):
        optimizer.load_state_dict(copy.deepcopy(saved))
    assert driver.regions == regions
    assert_go_on_alike(offloaded, plain)


def test_a_load_that_runs_short_stops_the_steps_until_one_succeeds(device, driver):
    offloaded, plain = pair(ADAMW, device, BF16)
    train(offloaded, plain, steps=1)
    plain.param_groups[0]["state_dtype"] = torch.float32
    saved, driver.limit = through_a_file(plain.state_dict()), driver.bytes
    with pytest.raises(RuntimeError, match="offload=True needs"):
        offloaded.load_state_dict(saved)
    with pytest.raises(RuntimeError, match="failed to load"):
        offloaded.step()
    driver.limit *= 10
    offloaded.load_state_dict(saved)
    assert_go_on_alike(offloaded, plain)


def test_a_copy_pins_a_state_of_its_own(device, driver):
    offloaded, _ = pair(ADAMW, device, BF16, **EVERYTHING)
    train(offloaded, steps=2)
    other = copy.deepcopy(offloaded)
    assert_go_on_alike(other, offloaded)
    other.state_dict()
    assert_offloaded(other, driver)


def test_options_change_in_mid_run(device, driver):
    offloaded, plain = pair(ADAMW, device, BF16, master_weights=True)
    offloaded.param_groups[0]["offload"] = False
    train(offloaded, plain, steps=1)
    offloaded.param_groups[0]["offload"] = True
    for change in ({"state_dtype": torch.int8}, {"ema_decay": 0.5}):
        for optimizer in (offloaded, plain):
            optimizer.param_groups[0].update(change)
        assert_go_on_alike(offloaded, plain)
        assert_offloaded(offloaded, driver)
    offloaded.param_groups[0]["offload"] = False
    assert_go_on_alike(offloaded, plain)
    assert all(state.device.type == device for state in large_states(offloaded))


def test_master_weights_averages_and_new_rows(device, driver):
    results = []
    for optimizer in pair(ADAMW, device, BF16, [(9, 40)], **EVERYTHING):
        torch.manual_seed(1)
        (old,) = model = nn.ParameterList(params_of(optimizer))
        optimizer.set_master_weight(old, torch.randn(9, 40).to(device))
        train(optimizer, steps=2)
        with optimizer.ema_weights():
            inside = old.detach().clone()
        found = [optimizer.master_state_dict(model), optimizer.ema_state_dict(model), inside]
        optimizer.replace_parameter(old, nn.Parameter(old.detach()[[3, 1, 0]]), [3, 1, -1])
        train(optimizer, steps=1)
        results.append([*found, exact_weights(optimizer), snapshot(optimizer)])
        if optimizer.defaults.get("offload"):
            assert_offloaded(optimizer, driver)
            assert found[0]["0"].is_cpu and found[1]["0"].is_cpu
    assert_same_bits(*results)


READERS = {
    "state_dict": lambda optimizer, model: copy.deepcopy(optimizer.state_dict()["state"]),
    "deepcopy": lambda optimizer, model: list(copy.deepcopy(optimizer).state.values()),
    "master": lambda optimizer, model: optimizer.master_state_dict(model),
    "average": lambda optimizer, model: optimizer.ema_state_dict(model),
}


@pytest.mark.parametrize("reader", READERS)
def test_the_host_waits_for_a_step_that_is_running(device, driver, reader):
    offloaded, plain = pair(ADAMW, device, BF16, **EVERYTHING)
    train(offloaded, plain, steps=1)
    set_grads(params_of(offloaded), params_of(plain))
    if device == "cuda":
        torch.cuda._sleep(200_000_000)
    plain.step()
    offloaded.step()
    assert driver.waits == 0
    found = [READERS[reader](o, nn.ParameterList(params_of(o))) for o in (offloaded, plain)]
    assert device == "cuda" or driver.waits > 0
    assert_same_bits(*found)


@pytest.mark.cuda
def test_an_optimizer_may_be_freed_while_its_step_runs():
    offloaded, plain = pair(ADAMW, "cuda", torch.float32)
    params = params_of(offloaded)
    train(offloaded, plain, steps=1)
    set_grads(params, params_of(plain))
    torch.cuda._sleep(200_000_000)
    offloaded.step()
    del offloaded
    gc.collect()
    plain.step()
    assert_same_bits(params, params_of(plain))


@pytest.mark.cuda
@pytest.mark.parametrize(("shape", "most_bytes"), [((256, 256), 2**17), ((8192, 4096), 65 << 20)])
def test_no_whole_state_is_ever_on_the_gpu(shape, most_bytes):
    optimizer, _plain = long_pair(ADAMW, BF16, [shape], master_weights=True, ema_decay=0.5)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    optimizer.step()
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < most_bytes


OUTLIVES_THE_PACKAGE = """
import sys, torch
from support import make_params, optim, private_module, train
pinned, device = private_module("_state.pinned"), sys.argv[1]
if device == "cpu":
    pinned.gpu_of = lambda param: None if param.is_meta else 0
    private_module("_native").pin = torch.cuda.synchronize = lambda *_: None
optimizer = optim.AdamW(make_params(device), offload=True)
train(optimizer)
assert pinned._mappings
# Python empties the modules that are still held, the latest first and sys last.
sys.held, torch.held = dict(sys.modules), optimizer
"""


@pytest.mark.slow
def test_a_state_that_lives_until_the_exit_goes_silently(device):
    assert "Traceback" not in run_python("-c", OUTLIVES_THE_PACKAGE, device).stderr


def test_it_changes_nothing_for_cpu_parameters():
    offloaded, plain = pair(ADAMW, "cpu", BF16, **EVERYTHING)
    assert_go_on_alike(offloaded, plain)
    assert not any(map(pinned.is_ours, large_states(offloaded)))


@each([row for row in ALL if row.by_rows])
@pytest.mark.parametrize("precision", ["stochastic", "master", "master_int8"])
@pytest.mark.parametrize("rows_from", ["mask", "gradient", "sparse gradient"])
def test_selective_steps_have_the_same_bits(device, driver, row, precision, rows_from):
    shapes = [(3001,), (3001, 3), (3001, 15, 3), (3001, 200)]
    optimizers = pair(row, device, BF16, shapes, max_grad_norm=1.0, **PRECISIONS[precision])
    for _ in range(3):
        mask = (torch.rand(3001) < 0.3).to(device)
        set_grads(*map(params_of, optimizers))
        for optimizer in optimizers:
            for param in params_of(optimizer):
                param.grad[~mask] = torch.nan if rows_from == "mask" else 0
                param.grad = param.grad.to_sparse(1) if "sparse" in rows_from else param.grad
            optimizer.step(mask if rows_from == "mask" else None)
    assert_same_bits(*map(snapshot, optimizers))
    assert_offloaded(optimizers[0], driver)
    assert len(driver.regions) == len(large_states(optimizers[0]))


@pytest.mark.parametrize("precision", ["stochastic", "master_int8"])
def test_selective_adam_densifies_on_the_host(device, driver, precision):
    row, rows = BY_LABEL["PerRowAdam"], [5, 0, -1, 5, 32]
    optimizers = pair(row, device, BF16, [(33, 45)], **PRECISIONS[precision])
    train(*optimizers, steps=2)
    for optimizer in optimizers:
        (old,) = params_of(optimizer)
        optimizer.replace_parameter(old, old.detach()[rows].requires_grad_(), rows)
    assert_go_on_alike(*optimizers)
    assert_offloaded(optimizers[0], driver)


@pytest.mark.cuda
def test_a_table_whose_state_would_not_fit_steps_and_grows():
    table = torch.zeros(400_000, 64, device="cuda")
    grown = torch.zeros(400_001, 64, device="cuda")
    optimizer = optim.SelectiveAdam([table], 0.5, offload=True)
    table.grad = torch.ones(3, 64, device="cuda").to_sparse(1).sparse_resize_(table.shape, 1, 1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    optimizer.step()
    optimizer.replace_parameter(table, grown, [*range(400_000), -1])
    assert torch.cuda.max_memory_allocated() - before < table.nbytes / 4
    assert optimizer.state[grown]["exp_avg"].count_nonzero() == 3 * 64
