"""Muon: momentum, orthogonalised matrix by matrix (Jordan et al., 2024)."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from .._checkpoint.saving import mark_packed_buffers
from .._dense_optimizer import DenseOptimizer
from .._muon.cycle import CYCLE_KEY, following_the_cycle
from .._muon.given_groups import is_unsorted, sorted_parts
from .._muon.model_groups import groups_of
from .._muon.recipe import recipe_of, uses_muon
from .._state.fitting import parameter_name
from .._step.live import LiveRequest
from .._torch_internals import add_param_group
from .._types import Group, Masks, Number, Params

# Every group has these keys, because a distributed checkpoint carries no others.
_GROUP_DEFAULTS = {"use_muon": True, "matrices": None, "split": None}


class Muon(DenseOptimizer):
    """Muon for a model's hidden matrices and AdamW for the rest: `Muon(Muon.groups(model))`.

    `Muon(model.named_parameters())` sorts by shapes and names instead. `Muon(model.parameters())`
    has only shapes, so Muon also steps the embeddings and the head.

    A group with one of these keys is taken as it is. `use_muon=False` steps it by AdamW. For more
    than two dimensions, `matrices="flatten"` takes `[out, rest]`, as for filters, and `"batched"`
    the last two, as for experts. `split=(q, k, v)` makes matrices of their own of so many rows.

    Args:
        params: tensors, (name, tensor) pairs, or groups of them.
        lr: the learning rate, a number or a one-element tensor.
        weight_decay: each step multiplies the weights by 1 - lr * weight_decay.
        momentum: the decay of the gradient's average. While OneCycleLR or CyclicLR cycles it, it
            is also AdamW's first beta.
        nesterov: look ahead along the momentum.
        ns_coefficients: (a, b, c) of the Newton-Schulz iteration, or a triple for each iteration.
        eps: the least that a matrix is divided by before the iteration, in place of its norm.
        ns_steps: the number of iterations, if there is a single triple.
        adjust_lr_fn: multiplies the update of an h x w matrix by sqrt(max(1, h / w)) with None or
            "original", by 0.2 * sqrt(max(h, w)) with "match_rms_adamw", and by sqrt(h / w) with
            "spectral_unclamped".
        adamw_betas, adamw_eps: for the groups with `use_muon=False`.
        cautious_decay: do not decay a weight that the update moves away from zero.
        normuon_beta: the decay of NorMuon's moments, which even out each update's neurons.
        process_group: DDP's replicas, which then share the work. DTensors follow their mesh.
    """

    _rule_name = "muon"
    _trainer_options = ("lr", "weight_decay", "adamw_betas", "adamw_eps")
    _others_count_steps = False
    _has_sorted = False

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        adamw_betas: tuple[Number, Number] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        cautious_decay: bool = False,
        normuon_beta: float | None = None,
        process_group: torch.distributed.ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        arguments = {**locals(), **_GROUP_DEFAULTS}
        del arguments["process_group"]
        if not isinstance(process_group, (torch.distributed.ProcessGroup, type(None))):
            raise TypeError(f"process_group: expected one with this rank, got {process_group!r}")
        # By its name, which an op can carry and deepcopy can copy.
        self._replicas = None if process_group is None else process_group.group_name
        super().__init__(params, arguments)
        if self._has_sorted and not any(uses_muon(g) and g["params"] for g in self.param_groups):
            raise ValueError(
                "params: expected a hidden matrix, but AdamW would step them all; use AdamW or "
                "groups with use_muon=False, or FSDP2 if a wrapper has flattened the matrices"
            )

    @staticmethod
    def groups(model: torch.nn.Module, *, adamw: Iterable[Any] = ()) -> list[Group]:
        """Named groups of a model's trainable parameters, to pass to `Muon`.

        Muon gets "matrices", "filters" and "experts". AdamW gets "vectors", which do not decay, and
        "embeddings". Those include the heads that `get_output_embeddings()` or `get_classifier()`
        gives, and the last layer of a module with a name such as classifier, lm_head, head, output,
        conv_in or conv_out. Each group's "params" are (name, parameter) pairs.

        Args:
            model: any module. Call this after sharding it.
            adamw: more for AdamW, such as another head: parameters, modules, or their names.
        """
        return groups_of(model, adamw)

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group of parameters. Its options are checked first, and default to the class's.

        Args:
            param_group: a dict with "params", any of the constructor's options, and `use_muon`,
                `matrices` and `split`. Without those three it is sorted, and may become several.
        """
        parts = self._parts_of(param_group) if is_unsorted(param_group) else [param_group]
        # Other classes read AdamW's options from these keys, and this one would ignore them.
        for part in (own for own in parts if isinstance(own, dict) and not uses_muon(own)):
            for key in ("betas", "eps"):
                if key in part and part[key] != self.defaults.get(key):
                    raise ValueError(f"{key}: expected adamw_{key} in a group that AdamW steps")
        if len(parts) == 1 and parts[0] is not param_group:
            # As in torch, the caller's dict is the group.
            param_group.update(parts[0])
            parts = [param_group]
        for part in parts:
            super().add_param_group(part)

    def _parts_of(self, group: Group) -> list[Group]:
        # torch checks the whole group first, so that no part is added where another is refused.
        add_param_group(self, dict(group))
        checked = self.param_groups.pop()
        params, names = checked["params"], checked.get("param_names")
        if isinstance(group["params"], Iterator):
            group["params"] = list(zip(names, params)) if names else params
        parts = sorted_parts(group, params, names)
        self._has_sorted |= not all(map(uses_muon, parts))
        return parts

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_replicas": self._replicas}

    def _required_keys(self) -> list[str]:
        return ["lr", "momentum", "ns_coefficients"]

    def _to_checkpoint(self, packed: dict[str, Any]) -> dict[str, Any]:
        checkpoint = super()._to_checkpoint(packed)
        mark_packed_buffers(checkpoint, *self._rule.moments)
        return checkpoint

    def _adopt_group(self, group: Group) -> None:
        # A scheduler goes on cycling after it is given a checkpoint that was saved without it.
        (live,) = (own for own in self.param_groups if own["params"] is group["params"])
        if CYCLE_KEY in live:
            group.setdefault(CYCLE_KEY, live[CYCLE_KEY])

    def _check_members(self, group: Group, number: int) -> None:
        recipe, named = recipe_of(group, number), [{"name": number, **group}]
        for index, param in enumerate(group["params"] if uses_muon(group) else ()):
            recipe.check_shape(param.shape, partial(parameter_name, named, index))

    def _request(self, mask: Masks, grad_norm: Number | None) -> LiveRequest:
        request = super()._request(mask, grad_norm)
        request.groups = [following_the_cycle(group) for group in request.groups]
        request.replicas = self._replicas
        return request
