"""Each scenario is a process of its own, and opens what those before it have saved."""

import copy
import pickle
import sys
import types
from pathlib import Path

import cloudpickle
import torch


def from_the_hub():
    from kernels import get_kernel

    return get_kernel("org/fused-optim", version=1)


def from_the_wheel():
    import fused_optim

    return fused_optim


def step(optimizer):
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = torch.arange(12.0).view(4, 3).sin()
    rows = [torch.ones(4, dtype=torch.bool), 4]
    optimizer.step(*rows * (type(optimizer).__name__ == "SparseGaussianAdam"))
    return weight


def optimizers_of(build):
    """Of every class, after one step."""
    members = [getattr(own, name) for own in (build, build.compat) for name in own.__all__]
    classes = [cls for cls in members if isinstance(cls, type)]
    optimizers = [
        cls(
            [torch.ones(4, 3)],
            lr=0.1,
            **cls._trainer_defaults | ({"eps": 1e-8} if "Adam" in cls.__name__ else {}),
        )
        for cls in classes
    ]
    for optimizer in optimizers:
        step(optimizer)
    return optimizers


def assert_go_on_with(build, optimizers):
    for optimizer, expected in zip(optimizers, optimizers_of(build), strict=True):
        assert type(optimizer) is type(expected)
        assert torch.equal(step(optimizer), step(expected))


def assert_copies_keep_their(build):
    for module in (pickle, cloudpickle):
        assert_go_on_with(build, pickle.loads(module.dumps(optimizers_of(build))))
        assert pickle.loads(module.dumps(build.AdamW)) is build.AdamW
    for copied in (copy.copy, copy.deepcopy):
        assert_go_on_with(build, list(map(copied, optimizers_of(build))))


def open_the_first_file(build):
    optimizers, named, (_, keywords) = pickle.loads(Path("first.pickle").read_bytes())
    assert_go_on_with(build, optimizers)
    assert named == [build.AdamW, build.grad_norm, build.compat.fused_adam, build.Muon.groups]
    assert keywords["lr"] == 0.5


def in_a_child(_, cls, optimizers):
    build = from_the_wheel()
    assert cls is build.Lion
    assert_go_on_with(build, optimizers)


def hub_before_the_wheel():
    sys.modules["gsplat"] = types.ModuleType("gsplat")  # the state then has a class of ours
    hub = from_the_hub()
    assert from_the_wheel() is hub
    assert_copies_keep_their(hub)
    args = types.SimpleNamespace(
        learning_rate=0.5, weight_decay=0, adam_beta1=0.9, adam_beta2=0.99, adam_epsilon=1e-8
    )
    named = [hub.AdamW, hub.grad_norm, hub.compat.fused_adam, hub.Muon.groups]
    saved = cloudpickle.dumps([optimizers_of(hub), named, hub.for_trainer(args, hub.Muon)])
    assert hub.__name__.encode() not in saved
    # A later release may have other private modules.
    assert b"fused_optim." not in pickle.dumps(optimizers_of(hub)).replace(
        b"fused_optim.compat", b""
    )
    Path("first.pickle").write_bytes(saved)
    torch.multiprocessing.spawn(in_a_child, (hub.Lion, optimizers_of(hub)))


def wheel_before_the_hub():
    wheel, hub = from_the_wheel(), from_the_hub()
    assert from_the_wheel() is wheel and wheel.AdamW is not hub.AdamW
    open_the_first_file(wheel)
    for build in (wheel, hub):
        assert_copies_keep_their(build)
    saved = pickle.dumps(optimizers_of(hub))
    assert b"_new_optimizer" in saved  # files hold this name, so it must stay
    Path("second.pickle").write_bytes(saved)


def wheel_alone():
    optimizers = pickle.loads(Path("second.pickle").read_bytes())
    assert "kernels" not in sys.modules
    assert_go_on_with(from_the_wheel(), optimizers)


if __name__ == "__main__":
    sys.path.append(sys.argv[2])
    globals()[sys.argv[1]]()
