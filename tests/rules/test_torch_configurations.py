"""PyTorch's own configurations and error inputs."""

import copy

import pytest
import torch
from support import assert_close, make_params, optim, set_grads, snapshot, twins

pytestmark = pytest.mark.callers


@pytest.fixture(params=["AdamW", "Adam", "RMSprop", "Adagrad", "RAdam"])
def info(request):
    # Importing torch's test helpers would otherwise freeze its backend flags for other tests.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_optimizers import optim_db

    return next(info for info in optim_db if info.name == request.param)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize("flags", [{}, {"fused": True}, {"foreach": False}], ids=str)
def test_configurations(device, info, dtype, flags):
    inputs = info.optim_inputs_func(device=device, dtype=dtype)
    assert len(inputs) >= 5
    for given in inputs:
        params = make_params(device, dtype)
        expected = twins(params)
        ours = getattr(optim, info.name)(params, **copy.deepcopy(given.kwargs), **flags)
        theirs = info.optim_cls(expected, **given.kwargs, foreach=False)
        for _ in range(7):
            set_grads(params, expected)
            ours.step()
            theirs.step()
        assert_close(snapshot(ours), snapshot(theirs))


def test_error_inputs(device, info):
    # torch lists them for the CPU alone.
    cases = info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
    assert cases
    for case in cases:
        given = case.optimizer_error_input
        expect = pytest.warns if issubclass(case.error_type, Warning) else pytest.raises
        with expect(case.error_type, match=case.error_regex):
            getattr(optim, info.name)(
                make_params(device) if given.params is None else given.params, **given.kwargs
            )
