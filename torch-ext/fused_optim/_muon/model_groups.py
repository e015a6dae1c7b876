"""Sorts a model's parameters into the groups of Muon and of AdamW, by their layers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from .._torch_internals import is_managed_by_fsdp1
from .._types import Group
from . import names

GROUPS: dict[str, Group] = {
    "matrices": {"use_muon": True},
    "filters": {"use_muon": True, "matrices": "flatten"},
    "experts": {"use_muon": True, "matrices": "batched"},
    "embeddings": {"use_muon": False},
    "vectors": {"use_muon": False, "weight_decay": 0.0},
}
_FILTERS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def refuse_fsdp1(subject: str, params: Iterable[Tensor]) -> None:
    if any(map(is_managed_by_fsdp1, params)):
        raise ValueError(
            f"{subject}: FSDP1 flattens its matrices, so Muon would get none; use FSDP2"
        )


def is_padded_vector(param: Tensor) -> bool:
    """Such as a class token of shape [1, 1, n], or a gain of shape [n, 1]."""
    return param.numel() in param.shape


def _named_by(model: nn.Module, wanted: Any) -> list[nn.Parameter]:
    if isinstance(wanted, Tensor):
        found = [param for param in model.parameters() if param is wanted]
    elif isinstance(wanted, nn.Module):
        found = list(wanted.parameters()) if wanted in model.modules() else []
    else:
        named = [(f".{name}.", p) for name, p in model.named_parameters(remove_duplicate=False)]
        found = [param for name, param in named if name.startswith(f".{wanted}.")]
        found = found or [param for name, param in named if f".{wanted}." in name]
    if not found:
        got = repr(wanted) if isinstance(wanted, str) else f"another {type(wanted).__name__}"
        raise ValueError(f"adamw: expected parameters of the model or their names, got {got}")
    return found


def _declared_tables_and_heads(model: nn.Module) -> list[Tensor]:
    modules: list[Any] = []
    # Every module is asked, because DDP and torch.compile wrap the one that knows.
    for module in model.modules():
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
            modules.append(module)
        for name in ("get_output_embeddings", "get_classifier"):
            found: Any = getter() if (getter := getattr(module, name, None)) else None
            modules += found if isinstance(found, tuple) else [found]  # a distilled model has two
    return [p for module in modules if isinstance(module, nn.Module) for p in module.parameters()]


def _layer_and_role(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """It reads no parametrized tensor, because that would advance a spectral norm's iteration."""
    path, _, role = name.rpartition(".")
    owner = model.get_submodule(path)
    if isinstance(owner, (nn.ParameterDict, nn.ParameterList)):
        return owner, path.rpartition(".")[2]
    if isinstance(owner, nn.utils.parametrize.ParametrizationList):
        *layer, _, tensor = path.split(".")
        owner = model.get_submodule(".".join(layer))
        if role not in ("original", "original1"):
            return owner, f"{tensor}_part"
    return owner, names.plain_name(name).rpartition(".")[2]


def _kind(model: nn.Module, name: str, param: Tensor) -> str:
    layer, role = _layer_and_role(model, name)
    # The weight of a layer with one output is still a matrix.
    is_weight = role == "weight" and isinstance(layer, (nn.Linear, *_FILTERS))
    is_vector = param.dim() < 2 or (is_padded_vector(param) and not is_weight)
    if is_vector or "bias" in role or type(layer).__name__.endswith("Norm"):
        return "vectors"
    if param.is_complex() or names.is_bare_table(role):
        return "embeddings"
    if param.dim() == 2:
        return "matrices"
    return "filters" if isinstance(layer, _FILTERS) or param.dim() > 3 else "experts"


def groups_of(model: nn.Module, adamw: Iterable[Any]) -> list[Group]:
    refuse_fsdp1("model", model.parameters())
    wanted = [adamw] if isinstance(adamw, (str, Tensor, nn.Module)) else adamw
    for_adamw = set(_declared_tables_and_heads(model))
    for_adamw.update(param for one in wanted for param in _named_by(model, one))

    # A tied head counts under each of its names.
    named = dict(model.named_parameters(remove_duplicate=False))
    kinds = {name: _kind(model, name, param) for name, param in named.items()}
    layers = {name: names.layer_of(name) for name in named if kinds[name] != "vectors"}
    ends = names.end_layers(layers.values())
    for_adamw.update(named[name] for name, layer in layers.items() if layer in ends)

    members: dict[str, list[tuple[str, Tensor]]] = {kind: [] for kind in GROUPS}
    for name, param in model.named_parameters():
        if param.requires_grad:
            kind = "embeddings" if name in layers and param in for_adamw else kinds[name]
            members[kind].append((name, param))
    return [{"name": name, "params": own, **GROUPS[name]} for name, own in members.items() if own]
