"""Launches every CUDA kernel on tensors with no slack around them. compute-sanitizer runs these."""

import math

import pytest
import torch
from support import (
    BF16,
    FLOATS,
    FORMATS,
    PRECISIONS,
    assert_close,
    assert_same_bits,
    exact_weights,
    make_params,
    optim,
    private_module,
    randn,
    relative_error,
    set_grads,
    twins,
)
from table import DENSE, each_format

pytestmark = pytest.mark.cuda


def on_both_devices(dtype, shapes):
    params = make_params("cpu", dtype, shapes)
    pair = params, twins(params, device="cuda")
    set_grads(*pair)
    return pair


@each_format(DENSE, every=True)
@pytest.mark.parametrize("ema_decay", [None, 0.5])
def test_dense_and_norm_kernels_follow_the_cpu(row, dtype, options, ema_decay):
    pair = on_both_devices(dtype, [(1,), (0,), (129,), (2048,), (133_001,)])
    optimizers = [
        row(params, lr=0.2, max_grad_norm=50.0, ema_decay=ema_decay, **options) for params in pair
    ]
    for optimizer in optimizers:
        optimizer.step()
    assert_close(*pair, 0.02)
    assert_close(*([entry.get("ema", 0) for entry in o.state.values()] for o in optimizers), 0.02)


@each_format([row for row in DENSE if row.rule.factored_moments], every=True)
@pytest.mark.parametrize("others", [False, True])
def test_factored_kernels_follow_the_cpu(row, dtype, options, others):
    """From 64 rows and 256 columns on, the sums go by strips."""
    shapes = [(64, 256), (67, 264), (515, 776), (2, 65, 512), (63, 256), (300, 16), (70, 259)]
    is_adafactor = row.cls is optim.Adafactor
    more = {"beta1": 0.9, "scale_parameter": True} if others and is_adafactor else {}
    pair = on_both_devices(dtype, shapes)
    for param in (*pair[0], *pair[1]) if others and dtype.itemsize == 2 else ():
        param.grad_dtype = None
        param.grad = param.grad.float()
    optimizers = [row(params, lr=0.02, **options, **more) for params in pair]
    for optimizer in optimizers * 2:
        optimizer.step()
    assert_close(*pair, 0.02 if dtype.itemsize == 2 or options else 1e-4)
    for key in (state.key for state in row.states if "matrix" in state.extent):
        states = [[entry[key] for entry in own.state.values()] for own in optimizers]
        assert relative_error(*states) < (1e-5 if "sq" in key else 1e-3)


ROW_SHAPES = [(131,), (131, 3), (131, 45), (131, 200), (131, 4099)]
each_row_format = pytest.mark.parametrize(("dtype", "options"), FORMATS, ids=str)
each_source = pytest.mark.parametrize("rows_from", ["mask", "gradient", "sparse gradient"])
# Each ends where its buffer ends.
VIEWS = {
    "columns": lambda t: t.new_zeros(len(t), t.shape[1] + 3)[:, 3:].copy_(t),
    "spaced": lambda t: t.new_zeros(len(t), 2 * t.shape[1])[:, 1::2].copy_(t),
    "transposed": lambda t: t.t().contiguous().t(),
}


def step_rows(pair, rows_from, scales_lr=False, **options):
    """Steps the same rows on both devices, and compares weights, states and hidden bits."""
    mask = torch.rand(131) < 0.3
    mask[-1] = True
    scales = [torch.rand(param.shape[1:]) for param in pair[0]]
    optimizers = []
    for params in pair:
        own_mask = mask.to(params[0].device)
        for param in params:
            param.grad[~own_mask] = math.nan if rows_from == "mask" else 0
            param.grad = param.grad.to_sparse(1) if rows_from == "sparse gradient" else param.grad
        groups = [
            {"params": [param], **({"lr_scale": scale.to(param.device)} if scales_lr else {})}
            for param, scale in zip(params, scales)
        ]
        hidden = [param.detach()[~own_mask] for param in params]
        optimizers.append(optim.SelectiveAdam(groups, 0.2, eps=1e-3, **options))
        optimizers[-1].step(own_mask if rows_from == "mask" else None)
        assert_same_bits([param.detach()[~own_mask] for param in params], hidden)
    assert_close(*(exact_weights(optimizer) for optimizer in optimizers), 0.02)
    for key in optimizers[0].state[pair[0][0]]:
        states = [[entry[key] for entry in own.state.values()] for own in optimizers]
        assert key == "residual" or relative_error(*states) < 0.01
    return optimizers


@each_row_format
@each_source
@pytest.mark.parametrize("per_row", [None, "bias_correction", "second_moment"])
def test_row_kernels_follow_the_cpu(per_row, rows_from, dtype, options):
    options = {**options, per_row: "per_row"} if per_row else options
    step_rows(on_both_devices(dtype, ROW_SHAPES), rows_from, **options)


@each_row_format
@pytest.mark.parametrize("second_moment", ["per_element", "per_row"])
def test_offloaded_rows_without_a_first_moment_follow_the_cpu(second_moment, dtype, options):
    more = {"second_moment": second_moment, "betas": (0.0, 0.9), "offload": True}
    step_rows(on_both_devices(dtype, ROW_SHAPES), "mask", **more, **options)


@each_row_format
@pytest.mark.parametrize("kind", ["SGD", "per_element", "per_row"])
def test_the_sparse_steps_of_dense_rules_follow_the_cpu(kind, dtype, options):
    pair, hidden = on_both_devices(dtype, ROW_SHAPES), torch.arange(131) % 3 != 1
    for params in pair:
        for param in params:
            param.grad[hidden] = 0
            is_packed = kind == "per_element" and options.get("state_dtype") == torch.int8
            param.grad = param.grad if is_packed else param.grad.to_sparse(1)
        cls, own = (optim.SGD, {}) if kind == "SGD" else (optim.Adagrad, {"second_moment": kind})
        cls(params, 0.2, **own, **options).step()
    assert_close(*pair, 0.02)


@each_row_format
@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("beta1", [0.0, 0.9])
def test_dense_lr_scale_follows_the_cpu(beta1, amsgrad, dtype, options):
    pair = on_both_devices(dtype, ROW_SHAPES)
    scales = [torch.rand(param.shape[1:]) for param in pair[0]]
    for params in pair:
        groups = [{"params": [p], "lr_scale": s.to(p.device)} for p, s in zip(params, scales)]
        optim.AdamW(groups, 0.2, (beta1, 0.99), amsgrad=amsgrad, **options).step()
    assert_close(*pair, 0.02 if options.get("state_dtype") == torch.int8 else 1e-12)


@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.float32, {}), (BF16, PRECISIONS["master"])], ids=str
)
@each_source
@pytest.mark.parametrize("view", VIEWS)
def test_views_with_every_row_option_and_their_norm_follow_the_cpu(view, rows_from, dtype, options):
    pair = on_both_devices(dtype, ROW_SHAPES[1:])
    for param in (*pair[0], *pair[1]):
        param.data, param.grad = VIEWS[view](param.data), VIEWS[view](param.grad)
    optimizers = step_rows(
        pair, rows_from, scales_lr=True, bias_correction="per_row", second_moment="per_row",
        weight_decay=0.1, max_grad_norm=50.0, **options,
    )  # fmt: skip
    assert_close(*(optimizer.grad_norm for optimizer in optimizers))


@each_row_format
@pytest.mark.parametrize("which", ["counters", "gaps", "lr_scale", "counters gaps lr_scale"])
def test_the_kernel_for_the_usual_row_options_follows_the_cpu(which, dtype, options):
    """A row as wide as a tile would send the whole launch to the general kernel."""
    pair = on_both_devices(dtype, [(131, 1), (131, 3), (131, 45), (131, 4095)])
    for param in (*pair[0][1:], *pair[1][1:]) if "gaps" in which else ():
        param.data = VIEWS["columns"](param.data)
    options = {**options, "bias_correction": "per_row"} if "counters" in which else options
    step_rows(pair, "mask", scales_lr="lr_scale" in which, **options)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_lr_scale_and_the_masked_norm_follow_the_cpu(dtype):
    pair = on_both_devices(dtype, ROW_SHAPES)
    optimizers = step_rows(pair, "mask", scales_lr=True, max_grad_norm=50.0)
    assert_close(*(optimizer.grad_norm for optimizer in optimizers))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("count", [1, 32, 33, 1500, 8193])
@pytest.mark.parametrize("masked", [False, True])
def test_duplicates_have_the_sums_of_the_cpu(dtype, count, masked):
    # The last row is the most frequent, so its run crosses many chunks and ends with the entries.
    rows, mask = 130 - (torch.rand(1, count) ** 4 * 131).long(), torch.arange(131) % 3 != 0
    pair, sums = on_both_devices(dtype, ROW_SHAPES[:-1]), []
    values = [randn((count, *param.shape[1:]), dtype=dtype) for param in pair[0]]
    for params in pair:
        device = params[0].device
        for param, own in zip(params, values):
            param.grad = torch.sparse_coo_tensor(
                rows.to(device), own.to(device), param.shape, check_invariants=False
            )
        # The first moment is half the sum. A limit of infinity only measures.
        optimizer = optim.SelectiveAdam(params, betas=(0.5, 0.9), max_grad_norm=math.inf)
        optimizer.step(mask.to(device) if masked else None)
        sums.append([entry["exp_avg"] for entry in optimizer.state.values()])
    assert_same_bits(*sums)


def test_more_tensors_than_a_launch_holds_follow_the_cpu():
    pair = on_both_devices(torch.float32, [(3,)] * 1100)
    for params in pair:
        optim.AdamW(params, lr=0.2, max_grad_norm=1.0).step()
    assert_close(*(torch.cat(params) for params in pair))


def test_an_offloaded_state_follows_the_cpu():
    pair = on_both_devices(BF16, [(129,), (133_001,), (4_200_001,)])
    for params in pair:
        optim.AdamW(params, lr=0.2, offload=True, **PRECISIONS["master_int8"]).step()
    assert_close(*pair, 0.02)


@pytest.mark.parametrize(
    ("count", "side", "depth", "kind"),
    [
        (1, 512, 512, "square"),
        (13, 776, 776, "square"),  # more tiles than the GPU takes at once
        (3, 520, 1032, "wide"),
        (3, 520, 1032, "tall"),
        (25, 512, 576, "tall"),
    ],
)
def test_symmetric_products_are_the_mirrored_lower_half(count, side, depth, kind):
    products = private_module("_muon.products")
    left, right = (torch.randn(count, side, depth, device="cuda").half() for _ in "ab")
    if products.multiply_for(left.device, side, depth) is not products.by_kernel:
        pytest.skip("the kernel is for capability 9.0")
    left = left.mT.contiguous().mT if kind == "tall" else left
    right, own = (right, -1.5) if kind == "square" else (left, 0)
    out = torch.full((count, side, side), math.nan, device="cuda").half()
    products.by_kernel(left, right.mT, out, 0.01, own, 3.0)
    out, left, right = (tensor.cpu().float() for tensor in (out, left, right))
    exact = 0.01 * left @ right.mT + own * left[..., :side] + 3 * torch.eye(side)
    assert_close(out.tril(), exact.tril(), 1e-3)
    assert torch.equal(out, out.mT)


@pytest.mark.parametrize(
    ("precision", "size"),
    [
        ("stochastic", 2**19 + 1029),
        ("stochastic", 2**20 + 2**18 + 1029),
        ("int8", 2**20 + 1029),
        ("int8", 2**23 + 2**20 + 1029),
    ],
)
@pytest.mark.parametrize("offset", [0, 1])
def test_blocks_that_take_several_turns_have_the_bits_of_the_cpu(precision, size, offset):
    weights, grad = torch.randn(2, size + 7).to(BF16)[:, : size + offset]
    found = []
    for device in ("cpu", "cuda"):
        param = weights.to(device, copy=True)[offset:]
        param.grad = grad[offset:].to(device)
        optimizer = (optim.Lion if precision == "int8" else optim.AdamW)(
            [param], 0.2, ema_decay=0.5, **PRECISIONS[precision]
        )
        optimizer.step()
        found.append([param, optimizer.state[param]])
    assert_same_bits(*found)


def test_the_counters_of_more_rows_than_one_pass_takes_advance_once():
    param, mask = torch.zeros(600_001, device="cuda"), torch.rand(600_001, device="cuda") < 0.5
    param.grad = torch.ones_like(param)
    optimizer = optim.SelectiveAdam([param], 0.5, bias_correction="per_row")
    for own in (mask, mask, ~mask):
        optimizer.step(own)
    assert torch.equal(optimizer.state[param]["row_step"], 1.0 + mask)
    assert_close(param, -0.5 * (1.0 + mask), 1e-4)
