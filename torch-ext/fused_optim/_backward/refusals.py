"""What cannot be stepped in backward, because the result would differ from a later step's."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._options import plain
from .._rules import is_on
from .._torch_internals import backward_roots, has_scaled, is_managed_by_fsdp1, spec_of
from .._types import Group


def refusal(what: str, why: str) -> RuntimeError:
    return RuntimeError(f"step_in_backward is not built for {what}: {why}")


def scaler_refusal() -> RuntimeError:
    return refusal(
        "GradScaler", "an overflow is not known in time; use bfloat16, and delete the scaler"
    )


def refuse_norms(groups: Sequence[Group]) -> None:
    for key in ("max_grad_norm", "skip_nonfinite"):
        if any(is_on(group.get(key)) for group in groups):
            why = "the global norm is not known in time; max_param_grad_norm clips each tensor"
            raise refusal(key, why)


def _ends_in_a_product(loss: Tensor) -> bool:
    """A script may still add or divide losses after it has scaled them."""
    nodes = [loss.grad_fn]
    for _ in range(4):
        if any(node and node.name() == "MulBackward0" for node in nodes):
            return True
        nodes = [earlier for node in nodes if node for earlier, _ in node.next_functions]
    return False


def is_a_scaler_at_work() -> bool:
    """A scaler shows itself to an optimizer only after backward, when the weights would be spoilt.
    The signs before that are a loss that ends in a product, and a scaler that has been used."""
    if not any(map(_ends_in_a_product, backward_roots())):
        return False
    gc.collect()
    scalers = (own for own in gc.get_objects() if issubclass(type(own), torch.amp.GradScaler))
    return any(map(has_scaled, scalers))


def _ddp_refusal() -> RuntimeError:
    what = "DDP (DistributedDataParallel), or other parameters that ranks keep alike by themselves"
    return refusal(what, "their replicas would drift apart; use FSDP2 over all ranks")


def refuse_replicas(params: Sequence[Tensor]) -> None:
    """Whatever averages gradients across ranks would do so after they had been stepped."""
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    specs = [spec_of(param) for param in params if param.requires_grad] if ranks > 1 else []
    if specs and (not all(specs) or not any(spec.mesh.size() == ranks for spec in specs)):
        raise _ddp_refusal()


def check_model(model: nn.Module, params: list[Tensor]) -> None:
    if any(map(is_managed_by_fsdp1, params)):
        raise refusal("FSDP1", "use FSDP2")
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise _ddp_refusal()
    refuse_replicas(params)
    members = set(params)
    if members.isdisjoint(model.parameters()):
        raise ValueError(
            "model: expected one with trainable parameters of this optimizer, got none"
        )
    for name, module in model.named_modules():
        is_table = isinstance(module, (nn.Embedding, nn.EmbeddingBag))
        if is_table and module.sparse and module.weight in members:
            raise refusal(f"the sparse gradients of {name!r}", "SelectiveAdam steps those")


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
