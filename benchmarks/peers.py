"""The optimizers that ours is compared with. Each gives a step for a case that it serves."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import types
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import cpp_extension

from .cases import AVERAGED, CAUTION, LR_SCALE, ONE_EACH, RULES, Case
from .timing import Step

LR = 1e-3


class Contender(NamedTuple):
    name: str
    make: Callable[[list[Tensor]], Step]
    capturable: bool = False


def timm_module(name: str) -> Any:
    """A module of timm.optim, without timm's __init__, which needs torchvision."""
    if "timm_optim" not in sys.modules:
        found = importlib.util.find_spec("timm")
        if not (found and found.origin):
            raise ModuleNotFoundError("No module named 'timm'")
        package = sys.modules["timm_optim"] = types.ModuleType("timm_optim")
        package.__path__ = [str(Path(found.origin).parent / "optim")]
    return importlib.import_module(f"timm_optim.{name}")


def timm_adan() -> Any:
    return timm_module("adan").Adan


def installed(module: str, name: str) -> Callable[..., Any]:
    return lambda *args, **options: getattr(importlib.import_module(module), name)(*args, **options)


def _schedule_free(params: list[Tensor], **options: Any) -> Any:
    optimizer = installed("schedulefree", "AdamWScheduleFree")(params, **options)
    optimizer.train()
    return optimizer


def _from_timm(module: str, name: str, **fixed: Any) -> Callable[..., Any]:
    return lambda *args, **options: getattr(timm_module(module), name)(*args, **fixed, **options)


# By a case's variation or rule: the package that is both its reference and its peer.
_ONLY_PEERS: dict[str, tuple[str, Callable[..., Any]]] = {
    "Adan": ("timm", _from_timm("adan", "Adan")),
    "AdamWScheduleFree": ("schedulefree", _schedule_free),
    "Lamb": ("timm", _from_timm("lamb", "Lamb", max_grad_norm=None)),
    "Lion": ("lion-pytorch", installed("lion_pytorch", "Lion")),
    "Adafactor": (
        "transformers",
        partial(installed("transformers.optimization", "Adafactor"), **RULES["Adafactor"][1]),
    ),
    "CAME": ("came-pytorch", installed("came_pytorch", "CAME")),
    "Prodigy": ("prodigyopt", installed("prodigyopt", "Prodigy")),
    "AdEMAMix": (
        "pytorch-optimizer",
        partial(
            installed("pytorch_optimizer", "AdEMAMix"), weight_decay=0.01, weight_decouple=True
        ),
    ),
    **{name: ("torch", getattr(torch.optim, name)) for name in ("RMSprop", "Adagrad", "RAdam")},
    CAUTION: ("timm", _from_timm("adamw", "AdamWLegacy", caution=True)),
}


def _only_peer(case: Case) -> tuple[str, Callable[..., Any]] | None:
    return _ONLY_PEERS.get(case.variation) or _ONLY_PEERS.get(case.rule)


def reference_for(case: Case, params: list[Tensor]) -> Any:
    """An independent optimizer that our result is checked against."""
    if case.rule == "SGD":
        return torch.optim.SGD(params, lr=LR, **case.options)
    if peer := _only_peer(case):
        return peer[1](params, lr=LR)
    return (torch.optim.AdamW if case.rule == "AdamW" else torch.optim.SparseAdam)(params, lr=LR)


def groups_for(case: Case, params: list[Tensor]) -> list[Any]:
    if case.variation == LR_SCALE:
        # Twice the rate and half the scale, so that the usual reference checks it.
        scale = params[-1].new_full(params[-1].shape[1:], 0.5)
        return [{"params": params[:-1]}, {"params": params[-1:], "lr": 2 * LR, "lr_scale": scale}]
    if case.variation != "a group each":
        return params
    return [{"params": [p], "lr": LR * (1 - 1e-6 * index)} for index, p in enumerate(params)]


def step_of(case: Case, params: list[Tensor], make: Callable[[list[Any]], Step]) -> Step:
    """`make` gives the step of one optimizer."""
    if case.variation != ONE_EACH:
        return make(groups_for(case, params))
    steps = [make([param]) for param in params]
    return lambda: [step() for step in steps]


def _dense(case: Case, name: str, make: Callable[..., Any], **options: Any) -> Contender:
    def make_step(params: list[Tensor]) -> Step:
        step = step_of(case, params, lambda own: make(own, lr=LR, **options).step)
        if case.variation == AVERAGED:
            averages = [param.detach().clone() for param in params]
            update = torch.optim.swa_utils.get_ema_multi_avg_fn(0.999)
            return lambda: (step(), update(averages, params, None))
        return (
            (lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), step())) if case.clip else step
        )

    return Contender(name, make_step, options.get("capturable", False))


def _sparse_adam(params: list[Tensor], mask: Tensor) -> Step:
    rows = mask.nonzero().T
    for param in params:
        assert param.grad is not None
        param.grad = torch.sparse_coo_tensor(
            rows, param.grad[mask], param.shape, is_coalesced=True, check_invariants=False
        )
    return torch.optim.SparseAdam(params, lr=LR).step


def _gsplat(params: list[Tensor], mask: Tensor) -> Step:
    # Its first step would otherwise compile all of gsplat, which takes many minutes.
    built = Path(cpp_extension._get_build_directory("gsplat_cuda", verbose=False), "gsplat_cuda.so")
    if not importlib.util.find_spec("gsplat.csrc") and not built.exists():
        raise ImportError("gsplat's CUDA kernels are not built; import gsplat.cuda._backend once")
    groups = [{"params": [param]} for param in params]
    optimizer = installed("gsplat.optimizers", "SelectiveAdam")(groups, 1e-8, (0.9, 0.999))
    return lambda: optimizer.step(mask)


def peers_for(case: Case, device: str) -> Iterator[Contender]:
    on_gpu, mask = device == "cuda", case.mask
    if case.is_beside_our_plain_step:
        return
    if case.ids is not None:
        yield _dense(case, "torch SparseAdam", torch.optim.SparseAdam)
    elif mask is not None:
        yield _dense(case, "torch fused, all rows", torch.optim.Adam, fused=True)
        if case.variation == ONE_EACH:
            return
        yield Contender("torch SparseAdam", lambda params: _sparse_adam(params, mask))
        if on_gpu:
            yield Contender("gsplat", lambda params: _gsplat(params, mask))
    elif peer := _only_peer(case):
        options = {"foreach": on_gpu} if case.rule == "Adan" else {}
        yield _dense(case, peer[0], peer[1], **options)
    elif case.rule == "Muon":
        yield _dense(case, "torch", torch.optim.Muon)
        yield _dense(case, "timm", _from_timm("muon", "Muon"), nesterov=True)
        if on_gpu and case.workload.endswith("matrices"):
            # Its own kernels are compiled at run time, with packages that pin their versions.
            make = installed("gram_newton_schulz", "Muon")
            yield _dense(case, "gram-newton-schulz", make, ns_use_kernels=False)
    elif case.rule == "SGD":
        yield _dense(case, "torch fused", torch.optim.SGD, fused=True, **case.options)
    elif case.section == "Precision":
        if on_gpu and case.variation == "master, int8":
            yield _dense(case, "flashoptim", installed("flashoptim", "FlashAdamW"))
        if on_gpu and case.variation == "stochastic, int8":
            yield _dense(case, "bitsandbytes", installed("bitsandbytes.optim", "AdamW8bit"))
        if case.variation == "master":
            yield _dense(case, "optimi, Kahan", installed("optimi", "AdamW"), kahan_sum=True)
    else:
        yield _dense(
            case,
            "torch fused",
            torch.optim.AdamW,
            fused=True,
            capturable=on_gpu and case.section == "AdamW",
        )
        if case.section in ("AdamW", "Clipping"):
            yield _dense(case, "torch foreach", torch.optim.AdamW, foreach=True)
