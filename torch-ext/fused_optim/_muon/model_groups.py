"""Sorts a model's parameters into the groups of Muon and of AdamW."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from .._torch_internals import is_managed_by_fsdp1
from .._types import Group

_GROUPS: dict[str, Group] = {
    "matrices": {},
    "filters": {"matrices": "flatten"},
    "experts": {"matrices": "batched"},
    "embeddings": {"use_muon": False},
    "vectors": {"use_muon": False, "weight_decay": 0.0},
}
_FILTERS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
# Parts of the names of tables that are bare parameters, such as a vision transformer's pos_embed.
_TABLE_WORDS = ("embed", "_token", "_table", "pos_emb", "rel_pos", "A_log")
# What transformers calls the heads of models that have no output embeddings.
_HEAD_NAMES = ("classifier", "score", "lm_head", "qa_outputs")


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


def _tables_and_heads(model: nn.Module) -> list[Tensor]:
    modules: list[Any] = []
    # Every module is asked, because DDP and torch.compile wrap the one that knows.
    for name, module in model.named_modules():
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
            modules.append(module)
        # A head may have hidden layers, or be PEFT's wrapper around a frozen and a trained copy.
        if name.rpartition(".")[2] in _HEAD_NAMES:
            layers = (own for own in module.modules() if isinstance(own, nn.Linear))
            modules += [own for own in layers if own.weight.requires_grad][-1:]
        getters = (
            getattr(module, own, None) for own in ("get_output_embeddings", "get_classifier")
        )
        modules += [getter() for getter in getters if getter]
    return [p for module in modules if isinstance(module, nn.Module) for p in module.parameters()]


def _group_name(model: nn.Module, name: str, param: Tensor, is_for_adamw: bool) -> str:
    path, _, own_name = name.rpartition(".")
    owner = model.get_submodule(path)
    if isinstance(owner, (nn.ParameterDict, nn.ParameterList)):
        own_name = path.rpartition(".")[2]
    # A class token of shape [1, 1, n], or a gain of shape [n, 1], is a vector too.
    is_padded = param.numel() in param.shape and not isinstance(owner, (nn.Linear, *_FILTERS))
    if param.dim() < 2 or is_padded or "bias" in own_name or type(owner).__name__.endswith("Norm"):
        return "vectors"
    if is_for_adamw or param.is_complex() or any(word in own_name for word in _TABLE_WORDS):
        return "embeddings"
    if param.dim() == 2:
        return "matrices"
    return "filters" if isinstance(owner, _FILTERS) or param.dim() > 3 else "experts"


def groups_of(model: nn.Module, adamw: Iterable[Any]) -> list[Group]:
    if any(map(is_managed_by_fsdp1, model.parameters())):
        raise ValueError("model: FSDP1 flattens its matrices, so Muon would get none; use FSDP2")
    wanted = [adamw] if isinstance(adamw, (str, Tensor, nn.Module)) else adamw
    for_adamw = {*_tables_and_heads(model), *(p for one in wanted for p in _named_by(model, one))}
    members: dict[str, list[tuple[str, Tensor]]] = {name: [] for name in _GROUPS}
    for name, param in model.named_parameters():
        if param.requires_grad:
            members[_group_name(model, name, param, param in for_adamw)].append((name, param))
    return [{"name": name, "params": own, **_GROUPS[name]} for name, own in members.items() if own]
