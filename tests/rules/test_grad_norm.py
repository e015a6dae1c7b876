import pytest
import references
import torch
from support import FLOATS, SHAPES, assert_same_bits, optim, randn


def exact_norm(grads):
    return sum(references.wide(grad).square().sum() for grad in grads).sqrt().item()


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64, torch.complex128], ids=str)
def test_norm(device, dtype):
    grads = [randn(shape, device, dtype) for shape in [*SHAPES, (1_000_003,)]]
    norm = optim.grad_norm(grads)
    is_double = torch.finfo(dtype).bits == 64
    assert (norm.shape, norm.device.type) == ((), device)
    assert norm.dtype == (torch.float64 if is_double else torch.float32)
    assert norm.item() == pytest.approx(exact_norm(grads), rel=1e-13 if is_double else 3e-7)
    for _ in range(5):
        assert_same_bits(optim.grad_norm([grad.clone() for grad in grads]), norm)


@pytest.mark.parametrize("size", [1, 63, 4096, 4097, 32769, 2**25 + 1])
def test_first_and_last_elements_count_and_none_beyond(device, size):
    buffer = torch.zeros(size + 2, device=device)
    buffer[1], buffer[-2], buffer[0], buffer[-1] = 3, 4, 100, 100
    assert optim.grad_norm([buffer[1:-1]]).item() == (5 if size > 1 else 4)


def test_layouts_dtypes_and_devices_mix(device):
    base = randn((50, 70), device)
    grads = [
        base.t(),
        base[:, 3],
        base[0].expand(4, 70),
        base.flatten()[1:],
        base.half(),
        base.cpu(),
    ]
    for ordered in (grads, grads[::-1]):
        norm = optim.grad_norm(ordered)
        assert norm.device == ordered[0].device
        assert norm.item() == pytest.approx(exact_norm(grads), rel=1e-6)


def test_more_tensors_than_a_launch_holds(device):
    grads = list(randn((3000, 9), device))
    assert optim.grad_norm(grads).item() == pytest.approx(exact_norm(grads), rel=1e-6)


def test_nothing_has_norm_zero(device):
    assert optim.grad_norm([]) == 0
    assert optim.grad_norm([torch.empty(0, device=device)]) == 0


def test_nonfinite(device):
    assert optim.grad_norm([torch.tensor([1, torch.inf], device=device)]).isinf()
    assert optim.grad_norm([torch.tensor([torch.nan, 1], device=device)]).isnan()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sparse_gradients_count_with_their_duplicates_summed(device, dtype):
    rows = torch.tensor([[3] * 4096 + [0]], device=device)
    values = torch.full((4097, 2), 2.0**-10, dtype=dtype, device=device)
    sparse = torch.sparse_coo_tensor(rows, values, (9, 2), check_invariants=True)
    norm = optim.grad_norm([sparse, torch.ones(4, device=device)])
    assert norm.item() == pytest.approx(6.0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [1e20, 1e36])
def test_the_norm_is_finite_if_float32_can_hold_it(device, dtype, size):
    grads = [randn((5000,), device, dtype) * size, randn((7,), device, dtype)]
    assert optim.grad_norm(grads).item() == pytest.approx(exact_norm(grads), rel=1e-6)
