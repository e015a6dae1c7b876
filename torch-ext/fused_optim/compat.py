"""The entry points of sail-sg/Adan, EasyVolcap, Motif's Muon and Inria's 3DGS, on these kernels."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _adam, _adan, _dtensor, _hooks, _layout, _native, _selective, _settings
from ._optimizer import Params
from ._settings import Number

__all__ = [
    "SparseGaussianAdam",
    "adam",
    "adan_multi_tensor",
    "adan_single_tensor",
    "fused_adam",
    "single_tensor_adam",
    "step_adamw",
    "step_adamw_params",
]


def adan_multi_tensor(
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: Sequence[Sequence[Tensor]],
    beta1: float,
    beta2: float,
    beta3: float,
    bias_correction1: float,
    bias_correction2: float,
    bias_correction3_sqrt: float,
    lr: Number,
    decay: float,
    epsilon: float,
    no_prox: bool,
    clip_global_grad_norm: Number,
) -> None:
    """Adan with given corrections on `[p, g, exp_avg, exp_avg_sq, exp_avg_diff, pre_g]`.

    Gradients are multiplied by `clip_global_grad_norm` and written back. The first two arguments
    are ignored.
    """
    if len(tensor_lists) != 6:
        raise ValueError(f"tensor_lists: expected 6 lists, got {len(tensor_lists)}")
    params, grads, *states = tensor_lists
    operands = _native.operands_from_lists(params, grads, _adan.named_states(states), None)
    flags = (
        _settings.GIVEN_STEP
        | _settings.GIVEN_CORRECTIONS
        | _settings.flag(_settings.DECOUPLED_DECAY, no_prox)
    )
    settings = _settings.Settings(
        flags, 0, beta1, beta2, beta3, epsilon, decay,
        bias_correction1=bias_correction1,
        bias_correction2=bias_correction2,
        bias_correction3_sqrt=bias_correction3_sqrt,
    )  # fmt: skip
    groups = _settings.one_group(len(params), lr, settings)
    _native.run_step(_adan.adan_step, operands, groups, grad_scale=_divisor(clip_global_grad_norm))


def _divisor(factor: Number) -> Number | None:
    if isinstance(factor, Tensor):
        return factor.double().reciprocal()
    if factor == 1:
        return None
    return 1 / factor if factor else math.inf


def adan_single_tensor(
    p: Tensor,
    p_copy: Tensor,
    g: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    exp_avg_diff: Tensor,
    pre_g: Tensor,
    beta1: float,
    beta2: float,
    beta3: float,
    bias_correction1: float,
    bias_correction2: float,
    bias_correction3_sqrt: float,
    lr: Number,
    decay: float,
    eps: float,
    no_prox: bool,
    grad_scale: Number,
) -> None:
    """`adan_multi_tensor` on one tensor. `p_copy` is empty, or receives the new `p`."""
    tensors = [p, g, exp_avg, exp_avg_sq, exp_avg_diff, pre_g]
    _native.expect_tensors("tensors", [*tensors, p_copy])
    copies = p_copy.numel() > 0 and not (p_copy.dtype == p.dtype and p_copy.is_set_to(p))
    if copies:
        _check_copy(p_copy, p)
    adan_multi_tensor(
        0, None, [[tensor] for tensor in tensors], beta1, beta2, beta3, bias_correction1,
        bias_correction2, bias_correction3_sqrt, lr, decay, eps, no_prox, grad_scale,
    )  # fmt: skip
    if copies:
        p_copy.detach().copy_(p.detach())


def _check_copy(p_copy: Tensor, p: Tensor) -> None:
    if p_copy.shape != p.shape or p_copy.device != p.device or not p_copy.is_floating_point():
        expected, got = (f"shape {list(t.shape)} on {t.device}" for t in (p, p_copy))
        raise ValueError(f"p_copy: expected floats of {expected}, got {p_copy.dtype} of {got}")
    expanded = any(stride == 0 and size > 1 for size, stride in zip(p_copy.shape, p_copy.stride()))
    if expanded or (p_copy.is_inference() and not torch.is_inference_mode_enabled()):
        raise ValueError("p_copy: expected a writable tensor, got an expanded or inference tensor")


def adam(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step_t: Tensor,
    beta1: float, beta2: float, lr: Number, eps: float,
) -> None:  # fmt: skip
    """Adam without decay on one tensor. It increments `step_t`."""
    settings = _settings.Settings(0, beta1=beta1, beta2=beta2, eps=eps)
    _adam.step_lists([param], [grad], [exp_avg], [exp_avg_sq], [], [step_t], lr, settings)


def fused_adam(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step_t: Tensor,
    beta1: float, beta2: float, lr: Number, eps: float,
) -> None:  # fmt: skip
    """`adam`, but elements whose gradient is exactly 0 stay as they are."""
    settings = _settings.Settings(_settings.SKIP_ZERO_GRADS, beta1=beta1, beta2=beta2, eps=eps)
    _adam.step_lists([param], [grad], [exp_avg], [exp_avg_sq], [], [step_t], lr, settings)


def single_tensor_adam(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    max_exp_avg_sqs: Sequence[Tensor],
    state_steps: Sequence[Tensor],
    grad_scale: Number | None,
    found_inf: Number | None,
    *,
    amsgrad: bool,
    has_complex: bool,
    beta1: float,
    beta2: float,
    lr: Number,
    weight_decay: float,
    eps: float,
    maximize: bool,
    capturable: bool,
    differentiable: bool,
) -> None:
    """`fused_adam` over lists, in one launch."""
    if differentiable:
        raise ValueError("differentiable=True is not supported: the kernels record no graph")
    flags = (
        _settings.SKIP_ZERO_GRADS
        | _settings.flag(_settings.AMSGRAD, amsgrad)
        | _settings.flag(_settings.MAXIMIZE, maximize)
    )
    settings = _settings.Settings(
        flags, beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay
    )
    _adam.step_lists(
        params,
        grads,
        exp_avgs,
        exp_avg_sqs,
        max_exp_avg_sqs,
        state_steps,
        lr,
        settings,
        grad_scale,
        found_inf,
    )


def step_adamw(optimizer_state: MutableMapping[Tensor, Any], group: Mapping[str, Any]) -> None:
    """`step_adamw_params` on `group["params"]`."""
    step_adamw_params(optimizer_state, group["params"], group)


def step_adamw_params(
    optimizer_state: MutableMapping[Tensor, Any], params: Iterable[Tensor], group: Mapping[str, Any]
) -> None:
    """AdamW with the group's `lr`, `adamw_betas`, `adamw_eps` and `weight_decay`.

    It keeps `step`, `moment1` and `moment2` in `optimizer_state[param]`.
    """
    stepped = [param for param in params if param.grad is not None]
    grads: list[Any] = [param.grad for param in stepped]
    entries = [optimizer_state.get(param) or {} for param in stepped]
    additions = [_missing_state(param, entry) for param, entry in zip(stepped, entries)]
    complete = [{**entry, **added} if added else entry for entry, added in zip(entries, additions)]
    first, second, steps = (
        [entry[key] for entry in complete] for key in ("moment1", "moment2", "step")
    )
    beta1, beta2 = group["adamw_betas"]
    _adam.fused_adamw(
        stepped,
        grads,
        first,
        second,
        [],
        steps,
        False,
        beta1,
        beta2,
        group["lr"],
        group["weight_decay"],
        group["adamw_eps"],
        False,
    )
    for param, added in zip(stepped, additions):
        if added:
            optimizer_state.setdefault(param, {}).update(added)


def _missing_state(param: Tensor, entry: Mapping[str, Any]) -> dict[str, Tensor]:
    added = {
        key: _layout.zeros_like(param, param.dtype)
        for key in ("moment1", "moment2")
        if key not in entry
    }
    step = entry.get("step", 0)
    if not isinstance(step, Tensor) or step.dtype != torch.float32:
        added["step"] = torch.full(
            (), float(step), dtype=torch.float32, device=_dtensor.local(param).device
        )
    return added


class SparseGaussianAdam(_selective.SelectiveAdam):
    """`SelectiveAdam` with betas (0.9, 0.999) and no bias correction."""

    def __init__(self, params: Params, lr: Number, eps: float) -> None:
        super().__init__(params, lr=lr, eps=eps, bias_correction="none")

    @_hooks.hooked_on_demand
    def step(self, visibility: Tensor, N: int) -> None:  # type: ignore[override]
        """Steps the visible ones of the `N` Gaussians."""
        _native.expect_tensors("visibility", [visibility])
        if visibility.numel() != N:
            raise ValueError(f"visibility: expected {N} elements, got {visibility.numel()}")
        self._step(visibility)
