"""Stepping in backward, against the same optimizer stepped afterwards."""

import contextlib
import copy
import gc
import pickle

import pytest
import torch
from support import (
    BF16,
    PRECISIONS,
    REFUSED,
    assert_same_bits,
    exact_weights,
    optim,
    params_of,
    private_module,
    relative_error,
    snapshot,
)
from table import BY_LABEL, SEPARABLE, each, each_format
from torch import nn
from torch.utils.checkpoint import checkpoint

backward = private_module("_backward.handle")
ADAMW = BY_LABEL["AdamW"]
NOISY = PRECISIONS["int8"]
# With offload, a full bucket is held until the next is full too.
held_or_not = pytest.mark.parametrize("offload", [False, True], ids=["at once", "held"])


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(backward, "BUCKET_ELEMENTS", 500)


class Model(nn.Module):
    """Its head is tied to its table, one layer is never used, and one only on request."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        self.table, self.head = nn.Embedding(40, 16), nn.Linear(16, 40)
        self.head.weight = self.table.weight
        self.unused, self.rare = nn.Linear(3, 3), nn.Linear(16, 16)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
            for _ in range(3)
        )

    def forward(self, seed, with_rare=False):
        # Distinct ids, because a GPU adds up the gradients of equal ones in any order.
        ids = torch.randperm(40, generator=torch.Generator().manual_seed(seed))[:12]
        x = self.table(ids.to(self.table.weight.device))
        x = self.rare(x) if with_rare else x
        for block in self.blocks:
            is_plain = self.reentrant is None
            x = x + (block(x) if is_plain else checkpoint(block, x, use_reentrant=self.reentrant))
        return self.head(x).float().logsumexp(-1).mean()


def pair(row, device, dtype=BF16, model=None, limit=None, **options):
    """Two models with their optimizers, of which the first steps in backward; and its handle."""
    model = (model or Model()).to(device, dtype)
    runs = [
        (m, row(m.named_parameters(), lr=0.01, **options)) for m in (model, copy.deepcopy(model))
    ]
    return runs, runs[0][1].step_in_backward(model, max_param_grad_norm=limit)


def take_step(model, optimizer, *inputs):
    model(*inputs).backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_alike(runs, row=ADAMW):
    (_, early), (_, late) = runs
    if row.is_elementwise:
        return assert_same_bits(snapshot(early), snapshot(late))
    assert [own.keys() for own in snapshot(early)[1]] == [own.keys() for own in snapshot(late)[1]]
    assert relative_error(exact_weights(early), exact_weights(late)) < 2e-3


def assert_go_on_alike(runs, row=ADAMW):
    for seed in range(3):
        for run in runs:
            take_step(*run, seed, seed == 1)
        assert_alike(runs, row)


@each_format(SEPARABLE, lambda dtype, options: dtype != torch.float16 or not options)
def test_the_results_have_the_same_bits(device, row, dtype, options):
    runs, _ = pair(row, device, dtype, ema_decay=0.5, **options)
    assert_go_on_alike(runs, row)


@each([ADAMW, BY_LABEL["Muon"]])
def test_with_offload(device, row):
    runs, _ = pair(row, device, **PRECISIONS["master_int8"])
    runs[0][1].param_groups[0]["offload"] = True
    assert_go_on_alike(runs, row)


class Slowly(torch.autograd.Function):
    """Keeps the GPU behind the host in backward, where it may also fail."""

    @staticmethod
    def forward(ctx, x, fails):
        ctx.fails = fails
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        if ctx.fails:
            raise RuntimeError("a failure in backward")
        torch.cuda._sleep(1_000_000)
        return grad, None


class Wide(nn.Module):
    """A layer's offloaded step takes longer than its backward."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4096, 4096, False, "cuda") for _ in range(8))

    def forward(self, seed, _with_rare=False, fails=False):
        x = torch.randn(8, 4096, generator=torch.Generator().manual_seed(seed)).to("cuda", BF16)
        for index, layer in enumerate(self.layers):
            x = x + Slowly.apply(layer(x), fails and index == 0)
        return x.float().square().mean()


@pytest.mark.cuda
@pytest.mark.parametrize("fails", [False, True])
def test_offloaded_steps_beside_backward_end_with_it(fails):
    runs, _ = pair(ADAMW, "cuda", model=Wide(), master_weights=True)
    (model, early), (other, late) = runs
    early.param_groups[0]["offload"] = True
    for run in runs:
        take_step(*run, 0)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with pytest.raises(RuntimeError, match="a failure") if fails else contextlib.nullcontext():
        model(1, fails=fails).backward()
    peak = torch.cuda.max_memory_allocated() - before
    weights = [layer.weight.detach().clone() for layer in model.layers]
    waiting = 3 * fails  # the layer that fails, the bucket that was filling, and the one held
    unstepped = [layer.weight.detach().clone() for layer in other.layers[:waiting]]
    take_step(other, late, 1)
    expected = unstepped + [layer.weight for layer in other.layers[waiting:]]
    assert all(map(torch.equal, weights, expected))
    assert peak < (64 << 20) + 4 * weights[0].nbytes


@held_or_not
def test_step_goes_on_after_a_backward_that_failed(device, offload):
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(4)))
    runs, _ = pair(ADAMW, device, model=model, offload=offload)
    x = torch.ones(32, dtype=BF16, device=device)
    (model, early), (other, late) = runs
    with pytest.raises(RuntimeError, match="a failure"):
        model[1:](Slowly.apply(model[0](x), True)).sum().backward()
    early.step()
    other[1:](other[0](x).detach()).sum().backward()
    late.step()
    assert_alike(runs)


@held_or_not
def test_gradients_are_freed_as_backward_goes(device, offload):
    ((model, optimizer), _), _ = pair(ADAMW, device, offload=offload)
    held, before = [], snapshot(optimizer)[0]
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: held.append(sum(p.numel() for p in model.parameters() if p.grad is not None))
        )
    model(0, True).backward()
    assert 0 < max(held) < backward.BUCKET_ELEMENTS + model.table.weight.numel()
    assert all(param.grad is None for param in model.parameters())
    assert sum(torch.equal(*own) for own in zip(before, params_of(optimizer))) <= 2 + 3


@held_or_not
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant, offload):
    assert_go_on_alike(pair(ADAMW, device, model=Model(reentrant), offload=offload, **NOISY)[0])


def test_a_compiled_model_and_step():
    runs, _ = pair(ADAMW, "cpu", torch.float32)
    for seed in range(3):
        for model, optimizer in runs:
            x = torch.full((2, 16), seed + 1.0).cumsum(1)
            torch.compile(model.blocks[0], backend="aot_eager", fullgraph=True)(x).sum().backward()
            torch.compile(optimizer.step, backend="eager")()
            optimizer.zero_grad()
    assert_alike(runs)


@pytest.mark.parametrize("last_inside", [False, True])
def test_accumulation_with_a_scheduler(device, last_inside):
    runs, handle = pair(ADAMW, device, **NOISY)
    for model, optimizer in runs:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)
        for seed in range(3):
            with handle.accumulate():
                model(seed + 10, True).backward()
                model(seed + 20).backward()
            if not last_inside:
                model(seed).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    assert_alike(runs)


@pytest.mark.filterwarnings("ignore")
def test_compiled_autograd_is_refused():
    ((model, optimizer), _), _ = pair(ADAMW, "cpu", torch.float32)
    loss, before = model.rare(torch.ones(16)).sum(), snapshot(optimizer)
    with torch._dynamo.config.patch(compiled_autograd=True):
        backward_of = torch.compile(lambda own: own.backward(), backend="eager")
        with pytest.raises(RuntimeError, match="compiled autograd"):
            backward_of(loss)
    assert_same_bits(snapshot(optimizer), before)


def test_a_closure_and_a_parameter_that_joins_later(device):
    model = Model()
    model.rare.requires_grad_(False)
    runs, _ = pair(ADAMW, device, model=model, **NOISY)
    for model, optimizer in runs:
        optimizer.step(lambda own=model: own(0, True).backward())
        optimizer.zero_grad()
        model.rare.requires_grad_(True)
    assert_go_on_alike(runs)


@held_or_not
def test_each_gradient_is_clipped_alone(device, offload):
    runs, _ = pair(BY_LABEL["SGD"], device, torch.float32, limit=0.4, offload=offload)
    take_step(*runs[0], 0)
    model, optimizer = runs[1]
    model(0).backward()
    norms = [nn.utils.clip_grad_norm_(p, 0.4) for p in model.parameters() if p.grad is not None]
    optimizer.step()
    assert min(norms) < 0.4 < max(norms)
    assert_alike(runs)


def test_after_remove_only_step_steps(device):
    runs, handle = pair(ADAMW, device)
    for model, _ in runs:
        model(0).backward()
    handle.remove()
    for _, optimizer in runs:
        optimizer.step()
        optimizer.zero_grad()
    assert_alike(runs)
    model, optimizer = runs[0]
    before = snapshot(optimizer)
    model(1).backward()
    assert_same_bits(snapshot(optimizer), before)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_hooks_end_with_their_optimizer_and_are_not_copied():
    ((model, optimizer), _), _ = pair(ADAMW, "cpu")
    other, before = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="already has it"):
        ADAMW(model.parameters()).step_in_backward(model, max_param_grad_norm=None)
    assert b"fused_optim" not in pickle.dumps(model)
    del optimizer
    gc.collect()
    for own in (model, other):
        own(0).backward()
        assert_same_bits(own.state_dict(), before)


def test_a_second_backward_is_refused_and_step_recovers(device):
    runs, _ = pair(ADAMW, device)
    for model, _ in runs:
        model(0).backward()
    with pytest.raises(RuntimeError, match=r"parameter '.*got another gradient.*accumulate\(\)"):
        runs[0][0](1).backward()
    runs[0][1].zero_grad()
    for _, optimizer in runs:
        optimizer.step()
        optimizer.zero_grad()
    assert_go_on_alike(runs)


@held_or_not
def test_a_load_undoes_a_backward_that_failed(device, offload):
    runs, _ = pair(ADAMW, device, offload=offload)
    for run in runs:
        take_step(*run, 0)
    model, optimizer = runs[0]
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    fault = model.blocks[0][3].bias.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(1).backward()
    fault.remove()
    assert any(param.grad is not None for param in model.parameters())
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    assert_go_on_alike(runs)


def test_a_backward_that_only_passes_through_the_model(device):
    runs, handle = pair(ADAMW, device)
    for model, optimizer in runs:
        with handle.accumulate():
            model(7).backward()
        optimizer.zero_grad()
    assert_go_on_alike(runs)


def test_a_layer_that_reentrant_segments_share_is_refused(device):
    def shared(reentrant):
        model = Model(reentrant)
        model.blocks[0] = model.blocks[2]
        return pair(ADAMW, device, model=model)[0]

    assert_go_on_alike(shared(False))
    runs = shared(True)
    with pytest.raises(RuntimeError, match=r"was used in backward.*use_reentrant=False"):
        take_step(*runs[0], 0)


@held_or_not
def test_a_weight_that_backward_still_needs_is_refused(device, offload):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))).to(device)
    optimizer = optim.AdamW(model.parameters(), offload=offload)
    optimizer.step_in_backward(model, max_param_grad_norm=None)
    x = model[0](torch.ones(32, device=device)) @ model[2].weight.detach()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model[1:](x).sum().backward()


SPOILERS = {
    "exp_avg": lambda model, own: own.state[model.table.weight].update(exp_avg=torch.zeros(3)),
    "eps": lambda model, own: own.param_groups[0].update(eps=-1.0),
    "max_grad_norm": lambda model, own: own.param_groups[0].update(max_grad_norm=1.0),
    "overlap": lambda model, own: own.state[model.table.weight].update(
        exp_avg=model.table.weight.detach()
    ),
}


@pytest.mark.parametrize("fault", SPOILERS)
def test_a_fault_at_the_last_parameter_is_found_before_the_first_is_written(device, fault):
    ((model, optimizer), _), _ = pair(ADAMW, device)
    take_step(model, optimizer, 0)
    SPOILERS[fault](model, optimizer)
    before = snapshot(optimizer)
    with pytest.raises(REFUSED, match=fault):
        model(1).backward()
    assert_same_bits(snapshot(optimizer), before)


def test_a_refused_first_backward_leaves_no_state(device):
    model = Model().to(device)
    model.table.half().register_forward_hook(lambda *own: own[2].float())
    model.head.weight = nn.Parameter(model.table.weight.float())
    optimizer = optim.AdamW(model.parameters(), master_weights=True)
    optimizer.step_in_backward(model, max_param_grad_norm=None)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="master_weights"):
        model(0).backward()
    assert_same_bits(snapshot(optimizer), before)


def test_a_rate_that_is_set_after_backward_is_refused(device):
    ((model, optimizer), _), _ = pair(ADAMW, device)
    model(0).backward()
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(RuntimeError, match="lr of group 0 changed.*set it before backward"):
        optimizer.step()


@pytest.mark.parametrize("options", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}], ids=str)
def test_the_global_norm_is_refused_by_name(options):
    with pytest.raises(RuntimeError, match=next(iter(options))):
        pair(ADAMW, "cpu", **options)


def test_float16_autocast_is_refused_before_a_weight_changes_and_a_scaler_at_its_step(device):
    ((model, optimizer), _), _ = pair(ADAMW, device, torch.float32)
    before, scaler = snapshot(optimizer), torch.amp.GradScaler(device)
    with torch.autocast(device, torch.float16):
        with pytest.raises(RuntimeError, match="float16 autocast.*GradScaler"):
            model(0)
        with torch.no_grad():
            model(0)
    assert_same_bits(snapshot(optimizer), before)
    scaler.scale(model(0)).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(optimizer)


def test_a_scaler_that_is_disabled_or_works_elsewhere_is_none(device):
    elsewhere = torch.amp.GradScaler(device)
    elsewhere.scale(torch.ones((), device=device))
    runs, _ = pair(ADAMW, device)
    scaler = torch.amp.GradScaler(device, enabled=False)
    for model, optimizer in runs:
        scaler.scale(0.5 * model(0)).backward()
        scaler.step(optimizer)
    assert_alike(runs)


@pytest.mark.parametrize("limit", [0, -1.0, torch.nan, "1", True], ids=repr)
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match="max_param_grad_norm"):
        pair(ADAMW, "cpu", limit=limit)


def test_another_model_and_sparse_gradients_are_refused():
    table = nn.Embedding(3, 3, sparse=True)
    with pytest.raises(ValueError, match="model"):
        optim.AdamW(table.parameters()).step_in_backward(Model(), max_param_grad_norm=None)
    with pytest.raises(RuntimeError, match="sparse"):
        optim.AdamW(table.parameters()).step_in_backward(table, max_param_grad_norm=None)


def test_the_limit_must_be_given():
    model = Model()
    with pytest.raises(TypeError, match="max_param_grad_norm.*clip_grad_norm_ would find no"):
        optim.AdamW(model.parameters()).step_in_backward(model)


@held_or_not
@pytest.mark.parametrize("bucket", [1, 500, 2**26])
def test_a_hook_that_is_added_later_acts_at_any_size(device, offload, bucket, monkeypatch):
    monkeypatch.setattr(backward, "BUCKET_ELEMENTS", bucket)
    runs, _ = pair(BY_LABEL["SGD"], device, torch.float32, offload=offload)

    def edit(param):
        param.grad.mul_(-3)

    for model, _ in runs:
        for param in model.parameters():
            param.register_post_accumulate_grad_hook(edit)
    assert_go_on_alike(runs)


def test_steps_in_backward_go_on_after_the_parameters_were_swapped(device):
    runs, _ = pair(ADAMW, device, torch.float32, model=nn.Linear(32, 32))
    for model, optimizer in runs:
        for param in model.parameters():
            torch.utils.swap_tensors(param, nn.Parameter(param.detach().clone()))
        model(torch.ones(32, device=device)).sum().backward()
        assert (model.weight.grad is None) == (optimizer is runs[0][1])
        optimizer.step()
    assert_alike(runs)
