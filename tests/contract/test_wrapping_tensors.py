"""Tensor subclasses without memory of their own, as weights, states and a wrapper's entries."""

import copy

import pytest
import torch
from support import (
    BF16,
    PRECISIONS,
    ROWS,
    assert_close,
    assert_same_bits,
    make_params,
    optim,
    params_of,
    snapshot,
    through_a_file,
    train,
    twins,
)
from table import ALL, DENSE, each
from torch.utils._pytree import tree_map_only


class Wrapping(torch.Tensor):
    """Holds a plain tensor, and is also the type of whatever is made from it."""

    def __new__(cls, inner):
        form = {"dtype": inner.dtype, "device": inner.device, "strides": inner.stride()}
        self = cls._make_wrapper_subclass(cls, inner.shape, **form)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = plain((args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, op(*args, **kwargs))


def plain(value):
    return tree_map_only(Wrapping, lambda tensor: tensor.inner, value)


@each(ALL)
@pytest.mark.parametrize("offload", [False, True])
def test_wrapping_weights_resume_and_leave_the_checkpoint_alone(device, row, offload):
    dense = {"ema_decay": 0.9, "offload": offload}
    options = {**PRECISIONS["master"], **({} if row.by_rows else dense)}
    expected = row(make_params(device, BF16, ROWS), **options)
    params = [Wrapping(twin) for twin in twins(params_of(expected))]
    original = row(params, **options)
    train(expected, original)
    saved = original.state_dict()
    before = copy.deepcopy(plain(saved))

    resumed = row(params, **options)
    resumed.load_state_dict(saved)
    train(expected, resumed)
    assert_same_bits(plain(params), params_of(expected))
    assert_same_bits(plain(resumed.state_dict()), expected.state_dict())
    assert_same_bits(plain(saved), before)


@each(DENSE)
def test_wrapping_states_convert_to_8_bits(device, row):
    expected = row(make_params(device, shapes=ROWS))
    wrapping = row([Wrapping(twin) for twin in twins(params_of(expected))])
    train(expected, wrapping)
    for optimizer in (expected, wrapping):
        optimizer.param_groups[0]["state_dtype"] = "int8"
    train(expected, wrapping)
    assert_same_bits(plain(params_of(wrapping)), params_of(expected))


@each(ALL)
def test_a_wrappers_entry_may_be_a_wrapping_tensor(device, row):
    original = row(make_params(device, shapes=ROWS))
    train(original)
    slow = Wrapping(torch.ones(3, device=device))
    original.state[params_of(original)[0]]["slow"] = slow
    other = row(twins(params_of(original)))
    other.load_state_dict(original.state_dict())
    assert other.state[params_of(other)[0]].pop("slow") is slow
    del original.state[params_of(original)[0]]["slow"]
    train(original, other)
    assert_same_bits(snapshot(other), snapshot(original))


@pytest.mark.callers
@pytest.mark.parametrize("name", ["Adam8bit", "AdamW8bit", "AdamW4bit", "AdamWFp8"])
@pytest.mark.parametrize(("state_dtype", "limit"), [(None, 1e-6), ("int8", 1e-3)])
def test_torchaos_quantised_checkpoints_go_on_as_in_torchao(device, name, state_dtype, limit):
    import torchao.optim

    # The second is too small for torchao to quantise.
    params = [torch.zeros(shape, device=device) for shape in ((64, 128), (64,))]
    theirs = getattr(torchao.optim, name)(params, lr=0.01, weight_decay=0.1)
    with torch.compiler.set_stance("force_eager"):
        train(theirs)
        assert type(theirs.state[params[0]]["exp_avg"]) is not torch.Tensor
        cls = optim.AdamW if name.startswith("AdamW") else optim.Adam
        ours = cls(twins(params), state_dtype=state_dtype)
        ours.load_state_dict(through_a_file(theirs.state_dict()))
        train(theirs, ours, steps=1)
    assert_close(params_of(ours), params, limit)
