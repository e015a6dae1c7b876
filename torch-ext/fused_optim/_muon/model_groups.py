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
_TABLE_WORDS = ("embed", "_token", "_table", "pos_emb")


def _named_by(model: nn.Module, wanted: Any) -> list[nn.Parameter]:
    if isinstance(wanted, Tensor):
        found = [param for param in model.parameters() if param is wanted]
    elif isinstance(wanted, nn.Module):
        found = list(wanted.parameters()) if wanted in model.modules() else []
    else:
        named = model.named_parameters(remove_duplicate=False)
        found = [param for name, param in named if f".{wanted}." in f".{name}."]
    if not found:
        got = repr(wanted) if isinstance(wanted, str) else f"another {type(wanted).__name__}"
        raise ValueError(f"adamw: expected parameters of the model or their names, got {got}")
    return found


def _tables_and_heads(model: nn.Module) -> list[Tensor]:
    found = list[Tensor]()
    for module in model.modules():
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
            found += module.parameters()
        # Every module is asked, because DDP and torch.compile wrap the one that knows.
        head = module.get_output_embeddings() if hasattr(module, "get_output_embeddings") else None  # type: ignore[operator]
        found += head.parameters() if isinstance(head, nn.Module) else ()
    return found


def _group_name(name: str, param: Tensor, is_filter: bool, is_for_adamw: bool) -> str:
    # A class token of shape [1, 1, n], or a gain of shape [n, 1, 1], is a vector too.
    is_padded_vector = not is_filter and param.dim() > 2 and param.numel() in param.shape
    if param.dim() < 2 or is_padded_vector:
        return "vectors"
    own_name = name.rpartition(".")[2]
    if is_for_adamw or param.is_complex() or any(word in own_name for word in _TABLE_WORDS):
        return "embeddings"
    if param.dim() == 2:
        return "vectors" if own_name.endswith("bias") else "matrices"
    return "filters" if is_filter or param.dim() > 3 else "experts"


def groups_of(model: nn.Module, adamw: Iterable[Any]) -> list[Group]:
    if any(map(is_managed_by_fsdp1, model.parameters())):
        raise ValueError("model: FSDP1 flattens its matrices, so Muon would get none; use FSDP2")
    wanted = [adamw] if isinstance(adamw, (str, Tensor, nn.Module)) else adamw
    for_adamw = {*_tables_and_heads(model), *(p for one in wanted for p in _named_by(model, one))}
    filters = {p for m in model.modules() if isinstance(m, _FILTERS) for p in m.parameters()}
    members: dict[str, list[tuple[str, Tensor]]] = {name: [] for name in _GROUPS}
    for name, param in model.named_parameters():
        if param.requires_grad:
            members[_group_name(name, param, param in filters, param in for_adamw)].append(
                (name, param)
            )
    return [{"name": name, "params": own, **_GROUPS[name]} for name, own in members.items() if own]
