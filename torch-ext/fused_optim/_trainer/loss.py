"""What sentence-transformers' trainers do for their own optimizers, and for no other."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .._types import Group


def check_loss(args: Any, loss: Any) -> None:
    if not hasattr(args, "multi_dataset_batch_sampler"):
        if loss is not None:
            raise ValueError("loss: expected it only beside the arguments of sentence-transformers")
    elif loss is None:
        raise ValueError(
            "sentence-transformers would leave its loss's own parameters untrained, and ignore "
            "learning_rate_mapping; pass for_trainer(args, loss=loss)"
        )
    else:
        for part in loss.values() if isinstance(loss, Mapping) else [loss]:
            if not isinstance(part, nn.Module):
                raise TypeError(f"loss: expected a module or a dict of modules, got {part!r}")


def groups_with_loss(groups: list[Group], args: Any, loss: Any, is_muon: bool) -> list[Group]:
    """The model's groups and the loss's own, divided by `args.learning_rate_mapping`."""
    # These are the names that sentence-transformers matches the patterns against.
    module = nn.ModuleDict(loss) if isinstance(loss, Mapping) else loss
    named = dict(module.named_parameters())
    known = {_tensor(member) for group in groups for member in group["params"]}
    if known and known.isdisjoint(named.values()):
        raise ValueError("loss: expected the one that holds the trainer's model, got another")

    rates: dict[Tensor, float] = {}
    for pattern, rate in (getattr(args, "learning_rate_mapping", None) or {}).items():
        if not (found := [param for name, param in named.items() if re.search(pattern, name)]):
            raise ValueError(f"learning_rate_mapping: no parameter matches {pattern!r}")
        rates.update(dict.fromkeys(found, float(rate)))

    own = [(name, p) for name, p in named.items() if p.requires_grad and p not in known]
    added: list[Group] = []
    for decays in (True, False):
        if members := [(name, p) if is_muon else p for name, p in own if (p.dim() > 1) == decays]:
            added.append({"params": members, "weight_decay": float(args.weight_decay) * decays})
            if is_muon:  # they are a head
                added[-1].update(name="loss" if decays else "loss vectors", use_muon=False)
    return [part for group in [*groups, *added] for part in _by_rate(group, rates)]


def _tensor(member: Any) -> Tensor:
    return member[1] if isinstance(member, tuple) else member


def _by_rate(group: Group, rates: Mapping[Tensor, float]) -> list[Group]:
    parts: dict[float | None, list[Any]] = {}
    for member in group["params"]:
        parts.setdefault(rates.get(_tensor(member)), []).append(member)
    return [
        {**group, "params": members, **({} if rate is None else {"lr": rate})}
        for rate, members in parts.items()
    ] or [group]
