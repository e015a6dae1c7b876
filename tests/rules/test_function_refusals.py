"""Bad input anywhere in a function's arguments raises before anything changes."""

import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    REFUSED,
    assert_same_bits,
    optim,
)

NAN = float("nan")


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


BAD_TENSORS = {
    "shape": (lambda t: t.new_ones(3, 4), r"expected shape \[4, 3\], got \[3, 4\]"),
    "rank": (lambda t: t.new_ones(12), r"expected shape \[4, 3\], got \[12\]"),
    "float64": (lambda t: t.double(), "expected dtype float32, got float64"),
    "bfloat16": (lambda t: t.bfloat16(), "expected dtype float32, got bfloat16"),
    "integer": (lambda t: t.int(), "expected dtype float32, got int32"),
    "complex": (lambda t: t.cfloat(), "expected dtype float32, got complex64"),
    "meta": (lambda t: t.to("meta"), "got device meta"),
    "csr": (lambda t: t.to_sparse_csr(), "expected a dense tensor"),
    "freed": (freed, "expected a storage of 48 bytes, got 0"),
    "none": (lambda t: None, "expected a tensor, got None"),
}


def lists_for(function, device):
    names = ["params", "grads", "exp_avgs", "exp_avg_sqs"]
    names += {"adamw": ["max_exp_avg_sqs"], "adan": ["exp_avg_diffs", "neg_pre_grads"]}.get(
        function, []
    )
    lists = {name: [torch.rand(4, 3, device=device) for _ in range(3)] for name in names}
    if function != "selective":
        lists["state_steps"] = [torch.ones((), device=device) for _ in range(3)]
    return lists


def call(function, lists, mask=None, **changes):
    numbers = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0.1, **changes}
    if function == "adamw":
        optim.fused_adamw(**lists, amsgrad=True, maximize=False, **numbers)
    elif function == "adan":
        optim.adan(**lists, **{"beta3": 0.9, **numbers})
    else:
        optim.selective_adam(*lists.values(), mask, **{"step": 1, **numbers})


@contextlib.contextmanager
def refused(lists, match):
    tensors = [t for items in lists.values() for t in items]
    before = [t.clone() for t in tensors]
    with pytest.raises(REFUSED, match=match):
        yield
    assert_same_bits(tensors, before)


@pytest.fixture(params=["adamw", "adan", "selective"])
def function(request):
    return request.param


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("fault", BAD_TENSORS)
@pytest.mark.parametrize("argument", ["grads", "exp_avgs", "exp_avg_sqs"])
def test_a_bad_last_tensor(device, function, argument, fault):
    lists, (spoil, message) = lists_for(function, device), BAD_TENSORS[fault]
    with refused(lists, rf"{argument}\[2\]: .*{message}"):
        lists[argument][2] = spoil(lists[argument][2])
        call(function, lists)


@pytest.mark.parametrize(
    "fault", ["integer", "meta", "freed", "none", "sparse", "inference", "expanded"]
)
def test_a_bad_last_parameter(device, function, fault):
    more = {
        "sparse": torch.Tensor.to_sparse,
        "inference": torch.inference_mode()(torch.clone),
        "expanded": lambda t: t[0].expand(4, 3),
    }
    lists = lists_for(function, device)
    with refused(lists, r"params\[2\]: expected"):
        lists["params"][2] = (more.get(fault) or BAD_TENSORS[fault][0])(lists["params"][2])
        call(function, lists)


@pytest.mark.cuda
@pytest.mark.parametrize("argument", ["grads", "exp_avg_sqs"])
def test_another_device(function, argument):
    lists = lists_for(function, "cuda")
    with refused(lists, rf"{argument}\[2\]: expected device cuda:0, got cpu"):
        lists[argument][2] = lists[argument][2].cpu()
        call(function, lists)


def test_unequal_lengths(device, function):
    for argument in list(lists_for(function, device))[1:]:
        lists = lists_for(function, device)
        with refused(lists, f"{argument}: expected length 3 like params, got 2"):
            lists[argument].pop()
            call(function, lists)


@pytest.mark.parametrize(
    "step", [torch.zeros(2), torch.tensor(1), torch.tensor(-1.0), torch.tensor(NAN), 3], ids=str
)
def test_a_bad_step_counter(device, step):
    lists = lists_for("adamw", device)
    with refused(lists, r"state_steps\[2\]: expected"):
        lists["state_steps"][2] = step
        call("adamw", lists)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("params", "params"),
        ("exp_avgs", "exp_avg_sqs"),
        ("params", "grads"),
        ("state_steps", "state_steps"),
    ],
)
def test_one_tensor_twice(device, first, second):
    lists = lists_for("adamw", device)
    with refused(lists, "overlap"):
        lists[second][2] = lists[first][0]
        call("adamw", lists)


def test_gradients_may_be_shared_unless_they_are_unscaled(device):
    lists = lists_for("adamw", device)
    lists["grads"][2] = lists["grads"][0]
    call("adamw", lists)
    with refused(lists, "overlap"):
        call("adamw", lists, grad_scale=2.0)


views = st.tuples(
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9)), max_size=3), st.integers(0, 30)
)


@given(first=views, second=views)
def test_overlaps_are_refused_exactly(first, second):
    def view(base, dims, offset):
        return base.as_strided([size for size, _ in dims], [stride for _, stride in dims], offset)

    touched = torch.cat([view(torch.arange(200), *v).flatten() for v in (first, second)])
    base = torch.zeros(200)
    params = [view(base, *v) for v in (first, second)]
    lists = {name: [torch.ones(p.shape) for p in params] for name in lists_for("adamw", "cpu")}
    lists.update(params=params, state_steps=[torch.zeros(()), torch.zeros(())])
    if len(touched.unique()) < len(touched):
        with refused({"base": [base]}, "overlap"):
            call("adamw", lists)
    else:
        call("adamw", lists)
        assert base.nonzero().flatten().tolist() == sorted(touched.tolist())


def test_an_overlap_is_found_among_thousands_of_tensors(device):
    rows = torch.zeros(5, 2000, 8, device=device)[:, torch.randperm(2000)]
    lists = dict(zip(lists_for("adamw", device), map(list, rows)))
    lists["state_steps"] = list(torch.zeros(2000, device=device))
    call("adamw", lists)
    lists["exp_avgs"][77] = rows[2].flatten()[77 * 8 + 1 : 78 * 8 + 1]
    with refused({"rows": [rows]}, r"exp_avgs\[78\].*overlap with exp_avgs\[77\]"):
        call("adamw", lists)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (name, value)
        for name in ("lr", "eps", "weight_decay", "beta1", "beta2")
        for value in (-0.1, NAN, float("inf"), "1", None)
    ]
    + [
        ("beta1", 1.0),
        ("beta2", 1.5),
        ("lr", torch.tensor(-1.0)),
        ("lr", torch.ones(2)),
        ("lr", torch.tensor(1j)),
    ],
    ids=str,
)
def test_a_bad_hyperparameter(device, function, name, value):
    lists = lists_for(function, device)
    with refused(lists, rf"{name}(\[\d\])?: expected"):
        call(function, lists, **{name: value})


@pytest.mark.parametrize("shape", [(3,), (5,), (1, 4), (2, 2), (4, 3), ()], ids=str)
def test_a_mask_of_the_wrong_shape(device, shape):
    lists = lists_for("selective", device)
    with refused(lists, r"mask: expected shape \[4\]"):
        call("selective", lists, torch.ones(shape, device=device))


def test_other_bad_arguments_of_selective_adam(device):
    lists = lists_for("selective", device)
    for changes, message in [
        ({"step": 0}, "step"),
        ({"lr": [0.1, 0.1]}, "lr: expected length 3"),
        ({"mask": [1, 1, 0, 0]}, "mask: expected a tensor"),
        ({"bias_correction": "none"}, "bias_correction"),
    ]:
        with refused(lists, message):
            call("selective", lists, **changes)
    with refused(lists, r"params\[0\]: expected at least one dimension"):
        call("selective", {name: [items[0][0, 0]] for name, items in lists.items()})


def test_a_sparse_index_beyond_the_table_writes_nothing(device):
    lists = {name: [items[0][:2]] for name, items in lists_for("selective", device).items()}
    before = lists["params"][0]._base.clone()
    lists["grads"] = [
        torch.sparse_coo_tensor(
            [[2]],
            torch.ones(1, 3),
            (2, 3),
            device=device,
            is_coalesced=True,
            check_invariants=False,
        )
    ]
    # Only the CPU can look at indices without waiting.
    with (
        pytest.raises(RuntimeError, match="below 2")
        if device == "cpu"
        else contextlib.nullcontext()
    ):
        call("selective", lists)
    assert_same_bits(lists["params"][0]._base, before)


def test_bad_arguments_of_grad_norm(device):
    good = torch.ones(3, device=device)
    for bad in (good.int(), good.to("meta"), None, freed(good)):
        with pytest.raises(REFUSED, match=r"grads\[1\]: expected"):
            optim.grad_norm([good, bad])
    with pytest.raises(TypeError, match="expected a list"):
        optim.grad_norm(good)
