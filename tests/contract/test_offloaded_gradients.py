"""Gradients in pinned host memory."""

import copy
import gc

import pytest
import torch
from pinning import driver_fixture  # noqa: F401
from support import (
    BF16,
    PRECISIONS,
    assert_same_bits,
    make_params,
    optim,
    params_of,
    private_module,
    randn,
    snapshot,
    through_a_file,
)
from table import BY_LABEL, DENSE, each
from torch import nn
from torch.utils.checkpoint import checkpoint

traffic = private_module("_gradients.traffic")
ADAMW, WIDTH = BY_LABEL["AdamW"], 24


@pytest.fixture(autouse=True)
def _small_window(monkeypatch):
    monkeypatch.setattr(traffic, "WINDOW_BYTES", 3 * WIDTH**2 * 4)


class Network(nn.Module):
    """With a tied weight, a layer that is used twice, and one that is used now and then."""

    def __init__(self, reentrant=None, width=WIDTH):
        super().__init__()
        self.reentrant, self.table = reentrant, nn.Embedding(200, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(6))
        self.seldom = nn.Linear(width, width)

    def forward(self, tokens):
        x = self.table(tokens)
        for layer in (*self.layers, self.layers[4], *[self.seldom] * (len(tokens) % 3 == 0)):
            is_kept = self.reentrant is None
            x = (layer(x) if is_kept else checkpoint(layer, x, use_reentrant=self.reentrant)).tanh()
        return (x @ self.table.weight.T).float().square().mean()


def pair(device, row=ADAMW, dtype=torch.float32, model=None, **options):
    model = (model or Network()).to(device, dtype)
    models = model, copy.deepcopy(model)
    return [
        (own, row(own.parameters(), lr=0.01, offload_gradients=own is model, **options))
        for own in models
    ]


def backward(model, size=4):
    model(torch.arange(size, device=model.table.weight.device) * 7).backward()


def grads_of(model):
    return [None if param.grad is None else param.grad.clone() for param in model.parameters()]


def assert_at_home(model, driver):
    grads = [(p.grad, p.device) for p in model.parameters() if p.grad is not None]
    assert grads and all(g.data_ptr() in driver.regions and g.device == own for g, own in grads)


def assert_alike(runs):
    assert_same_bits(*(grads_of(model) for model, _ in runs))
    assert_same_bits(*(snapshot(optimizer) for _, optimizer in runs))


def train(runs, driver, batches=(4, 3, 5), before_step=lambda model: None, set_to_none=True):
    for step in range(3):
        for model, optimizer in runs:
            optimizer.zero_grad(set_to_none)
            for size in batches:
                backward(model, size + step)
            before_step(model)
            optimizer.step()
        assert_at_home(runs[0][0], driver)
        assert_alike(runs)


@each(DENSE)
@pytest.mark.parametrize("offload", [False, True])
def test_accumulated_and_clipped_steps_have_the_same_bits(device, driver, row, offload):
    options = {"max_grad_norm": 0.1, "offload": offload, **PRECISIONS["master_int8"]}
    train(pair(device, row, BF16, **options), driver)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("batches", [(4,), (4, 3, 5)], ids=str)
def test_checkpointing_and_either_zero_grad(device, driver, reentrant, set_to_none, batches):
    runs = pair(device, model=Network(reentrant))
    train(runs, driver, batches, set_to_none=set_to_none)
    assert sum(driver.regions.values()) == sum(p.nbytes for p in runs[0][0].parameters())


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
        lambda model: model.table.weight.grad.data.mul_(100),  # no version counter tells of it
    ],
    ids=["clip_grad_norm_", "data"],
)
def test_the_callers_edits_count(device, driver, edit):
    train(pair(device, max_grad_norm=0.1), driver, before_step=edit)


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_unscales_and_skips(device, driver, fused):
    runs = pair(device, model=Network(width=800), fused=fused, max_grad_norm=0.1)
    scalers = [torch.amp.GradScaler(device) for _ in runs]
    for step in range(3):
        for (model, optimizer), scaler in zip(runs, scalers):
            optimizer.zero_grad()
            for size in (3, 4):
                scaler.scale(model(torch.arange(size, device=device))).backward()
            model.table.weight.grad[0, 0] = torch.inf if step == 1 else 1
            scaler.step(optimizer)
            scaler.update()
        assert_at_home(runs[0][0], driver)
        assert_same_bits(*(snapshot(optimizer) for _, optimizer in runs))
    assert_alike(runs)
    assert scalers[0].get_scale() == 2**15


def test_few_gradients_are_away_from_home_at_once(device, driver):
    (model, _optimizer), _ = pair(device)
    counts, weights = [], [layer.weight for layer in model.layers]

    def count(_):
        grads = [weight.grad for weight in weights if weight.grad is not None]
        counts.append(sum(grad.data_ptr() not in driver.regions for grad in grads))

    for weight in weights:
        weight.register_post_accumulate_grad_hook(count)
    for _ in range(3):
        backward(model)
    assert len(counts) == 18 and min(counts) >= 1 and max(counts) <= 4


def test_hooks_see_and_edit_the_whole_sum(device, driver):
    runs, seen = pair(device), ([], [])
    for (model, _), own in zip(runs, seen):
        for param in model.parameters():
            param.register_post_accumulate_grad_hook(
                lambda p, own=own: own.append(p.grad.mul_(0.5).clone())
            )
    train(runs, driver)
    assert_same_bits(*seen)


def test_a_gradient_that_is_kept_stays_as_it_is(device, driver):
    (model, optimizer), _ = pair(device)
    backward(model)
    kept, values = [p.grad.detach() for p in model.layers.parameters()], grads_of(model.layers)
    optimizer.zero_grad()
    backward(model, 5)
    assert_same_bits(kept, values)
    first = model.layers[0].weight.grad
    backward(model)
    assert model.layers[0].weight.grad is first


def test_a_buffer_that_the_program_put_in_grad_stays_there(device, driver):
    runs = pair(device)
    for model, optimizer in runs:
        params = list(model.layers.parameters())
        flat = torch.zeros(sum(map(torch.numel, params)), device=device)
        for param, part in zip(params, flat.split([param.numel() for param in params])):
            param.grad = part.view_as(param)
        for _ in range(3):
            flat.zero_()
            backward(model)
            optimizer.step()
    assert_alike(runs)
    assert_at_home(runs[0][0].table, driver)


def test_a_failed_backward_loses_no_edit(device, driver):
    def fail(_):
        raise MemoryError

    runs = pair(device)
    for model, optimizer in runs:
        backward(model)
        handle = model.layers[1].weight.register_hook(fail)
        with pytest.raises(MemoryError):
            backward(model)
        handle.remove()
        for param in model.layers.parameters():
            param.grad.data.mul_(3)
        backward(model)
        optimizer.step()
    assert_at_home(runs[0][0], driver)
    assert_alike(runs)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_autograd_grad_and_create_graph_work_as_ever(device, driver):
    runs, found = pair(device), []
    for model, _ in runs:
        backward(model)
        tokens = torch.arange(4, device=device)
        found.append(torch.autograd.grad(model(tokens), model.layers[0].weight))
        model(tokens).backward(create_graph=True)
        assert model.layers[0].weight.grad.requires_grad
    assert_same_bits(*found)
    assert_alike(runs)
    for model, _ in runs:
        model.zero_grad()


def test_it_goes_with_stepping_in_backward(device, driver, monkeypatch):
    monkeypatch.setattr(private_module("_backward.handle"), "BUCKET_ELEMENTS", 1000)
    runs = pair(device, offload=True)
    for model, optimizer in runs:
        handle = optimizer.step_in_backward(model, max_param_grad_norm=0.1)
        for _ in range(3):
            with handle.accumulate():
                backward(model, 3)
            backward(model)
            optimizer.step()
    assert_alike(runs)


def test_it_follows_thawing_loading_copying_and_the_option(device, driver):
    model = Network().to(device).requires_grad_(False)
    optimizer = optim.AdamW(model.parameters(), offload_gradients=True)
    assert not any(param.requires_grad for param in model.parameters())
    backward(model.requires_grad_())
    assert_at_home(model, driver)
    optimizer.step()

    plain = optim.AdamW(model.parameters())
    plain.load_state_dict(through_a_file(optimizer.state_dict()))
    optimizer.load_state_dict(plain.state_dict())
    assert "offload_gradients" not in plain.param_groups[0]
    twin, _twins_optimizer = copy.deepcopy((model, optimizer))
    for own in (model, twin):
        own.zero_grad()
        backward(own)
        assert_at_home(own, driver)

    del twin, _twins_optimizer, own
    optimizer.param_groups[0]["offload_gradients"] = False
    optimizer.step()
    model.zero_grad()
    backward(model)
    gc.collect()
    assert not driver.regions
    plain.param_groups[0]["offload_gradients"] = True
    plain.step()
    model.zero_grad()
    backward(model)
    assert_at_home(model, driver)


def test_two_optimizers_share_the_memory_and_the_last_frees_it(device, driver):
    model = Network().to(device)
    optimizers = [optim.AdamW(model.parameters(), offload_gradients=True) for _ in range(2)]
    for left in (1, 0):
        backward(model, 3)
        assert sum(driver.regions.values()) == sum(p.nbytes for p in model.parameters())
        model.zero_grad()
        del optimizers[left]
        gc.collect()
    backward(model)
    assert not driver.regions


def test_other_strides_empty_complex_and_sparse_gradients(device, driver):
    def run(offloads):
        torch.manual_seed(0)
        params = [randn((4, 3, 2, 2), device).contiguous(memory_format=torch.channels_last)]
        params += [randn((0, 3), device), randn((), device), randn((5,), device, torch.complex64)]
        params += [randn((6, 8), device)[:, ::2].detach(), table := randn((9, 2), device)]
        optimizer = optim.SGD([p.requires_grad_() for p in params], 0.1, offload_gradients=offloads)
        for _ in range(3):
            rows = nn.functional.embedding(torch.tensor([1, 4], device=device), table, sparse=True)
            sum(own.abs().square().sum() for own in (*params[:-1], rows)).backward()
            optimizer.step()
        return params

    assert_same_bits(run(True), run(False))


def test_a_shortage_says_how_much_is_needed(device, driver):
    runs = pair(device)
    driver.limit, needed = 9000, sum(param.nbytes for param in runs[0][0].parameters())
    with pytest.raises(RuntimeError, match=rf"offload_gradients=True needs .*\({needed} bytes\)"):
        backward(runs[0][0])
    driver.limit = 2**62
    train(runs, driver)


def test_it_changes_nothing_for_cpu_parameters():
    runs = pair("cpu")
    for model, optimizer in runs:
        backward(model)
        optimizer.step()
    assert_alike(runs)
    assert not private_module("_state.pinned").is_ours(runs[0][0].table.weight.grad)


def test_selective_adam_refuses_it_by_name():
    with pytest.raises(ValueError, match="offload_gradients"):
        optim.SelectiveAdam(make_params("cpu", shapes=[(3, 2)]), offload_gradients=True)


def wide_stack():
    return nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(24))).cuda()


@pytest.mark.cuda
@each([BY_LABEL[label] for label in ("AdamW", "SGD", "Muon", "Adafactor")])
@pytest.mark.parametrize("offload", [False, True])
def test_large_gradients_take_little_of_the_gpu(row, offload, monkeypatch):
    monkeypatch.setattr(traffic, "WINDOW_BYTES", 2 * 2048**2 * 4)
    model, batch = wide_stack(), torch.randn(8, 2048, device="cuda")
    peaks, ends = [], []
    for offloads in (False, True):
        own = copy.deepcopy(model)
        optimizer = row(
            own.parameters(), max_grad_norm=0.1, offload=offload, offload_gradients=offloads
        )
        for _ in range(2):
            optimizer.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            for _ in range(3):
                own(batch).sum().backward()
            peak = torch.cuda.max_memory_allocated() - before
            optimizer.step()
        peaks.append(peak / 2048**2 / 4)
        ends.append(params_of(optimizer))
    assert peaks[0] >= 24 and peaks[1] <= 8
    assert all(map(torch.equal, *ends))


@pytest.mark.cuda
def test_a_graph_holds_backward_and_the_step():
    runs, stream = pair("cuda"), torch.cuda.Stream()

    def iteration(model, optimizer):
        optimizer.zero_grad()
        for size in (4, 5):
            backward(model, size)
        optimizer.step()

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        iteration(*runs[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        iteration(*runs[0])
    for _ in range(2):
        graph.replay()
    for _ in range(3):
        iteration(*runs[1])
    assert_alike(runs)
