"""What cannot be stepped in backward, because the result would differ from a later step's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._options import plain
from .._rules import Rule, is_on
from .._torch_internals import is_managed_by_fsdp1, spec_of
from .._types import Group


def refusal(what: str, why: str) -> RuntimeError:
    return RuntimeError(f"step_in_backward is not built for {what}: {why}")


def scaler_refusal() -> RuntimeError:
    return refusal(
        "GradScaler",
        "backward has stepped by scaled gradients; use bfloat16 without a scaler, and start again",
    )


def refuse_float16_autocast() -> None:
    """A scaler shows itself to an optimizer only after backward, when the weights are spoilt."""
    for device in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16:
            why = "it needs a GradScaler, whose overflows are not known in time; use bfloat16"
            raise refusal("float16 autocast", why)


def check_limit(limit: float | None) -> None:
    if limit is not None and (isinstance(limit, (bool, str)) or not 0 < limit <= math.inf):
        raise ValueError(f"max_param_grad_norm: expected a number > 0 or None, got {limit!r}")


def refuse_sums_over_all(rule: Rule, groups: Sequence[Group]) -> None:
    if rule.shared_keys:
        raise refusal(rule.name, "each update depends on a sum over all gradients")
    for key in ("max_grad_norm", "skip_nonfinite"):
        if any(is_on(group.get(key)) for group in groups):
            why = "the global norm is not known in time; max_param_grad_norm clips each tensor"
            raise refusal(key, why)


def _ddp_refusal() -> RuntimeError:
    what = "DDP (DistributedDataParallel), or other parameters that ranks keep alike by themselves"
    return refusal(what, "their replicas would drift apart; use FSDP2 over all ranks")


def refuse_replicas(params: Sequence[Tensor]) -> None:
    """Whatever averages gradients across ranks would do so after they had been stepped."""
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    specs = [spec_of(param) for param in params if param.requires_grad] if ranks > 1 else []
    if specs and (not all(specs) or not any(spec.mesh.size() == ranks for spec in specs)):
        raise _ddp_refusal()


def check_model(model: nn.Module | None, params: list[Tensor]) -> None:
    if any(map(is_managed_by_fsdp1, params)):
        raise refusal("FSDP1", "use FSDP2")
    refuse_replicas(params)
    if model is None:
        return
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise _ddp_refusal()
    members = set(params)
    if members.isdisjoint(model.parameters()):
        raise ValueError(
            "model: expected one with trainable parameters of this optimizer, got none"
        )
    for name, module in model.named_modules():
        is_table = isinstance(module, (nn.Embedding, nn.EmbeddingBag))
        if is_table and module.sparse and module.weight in members:
            raise refusal(f"the sparse gradients of {name!r}", "step those after backward")


def options_of(groups: Sequence[Group], keys: Sequence[str]) -> list[dict[str, Any]]:
    """A tensor's value is not read, because that might wait for a GPU."""

    def comparable(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [comparable(item) for item in value]
        return Tensor if isinstance(value, Tensor) else value

    return [{key: comparable(plain(group.get(key))) for key in keys} for group in groups]


def refuse_late_options(used: list[dict[str, Any]], found: list[dict[str, Any]]) -> None:
    for number, (before, after) in enumerate(zip(used, found)):
        for key in (key for key in before if before[key] != after[key]):
            raise RuntimeError(
                f"step_in_backward: {key} of group {number} changed between backward and step(), "
                f"and backward has stepped with {before[key]}; set it before backward"
            )
