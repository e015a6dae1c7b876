"""The entry points of sail-sg/Adan, EasyVolcap, Motif's Muon and Inria's 3DGS, on these kernels."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ._rules import RULES
from ._state.schema import Schema, new_counter, placed
from ._step.functional import expect_tensors, step_lists
from ._types import Number, Params, Rounding
from .optimizers.adam import step_adam_lists
from .optimizers.adan import COLUMNS as _ADAN_COLUMNS
from .optimizers.selective_adam import SelectiveAdam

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
    *,
    rounding: Rounding = "stochastic",
    seed: int = 0,
) -> None:
    """Adan with given corrections on lists of tensors, as sail-sg's kernel takes them.

    Args:
        chunk_size, noop_flag: ignored.
        tensor_lists: the lists of p, g, exp_avg, exp_avg_sq, exp_avg_diff and pre_g.
        beta1, beta2, beta3, lr, no_prox: as in `adan`.
        bias_correction1, bias_correction2, bias_correction3_sqrt: 1 - beta^step, the last's root.
        decay, epsilon: `adan`'s weight_decay and eps.
        clip_global_grad_norm: multiplies the gradients, which are written back.
        rounding, seed: of 16-bit stores, as in `AdamW`.
    """
    if len(tensor_lists) != 6:
        raise ValueError(f"tensor_lists: expected 6 lists, got {len(tensor_lists)}")
    group = {
        "params": tensor_lists[0],
        "lr": lr,
        "betas": (beta1, beta2, beta3),
        "eps": epsilon,
        "weight_decay": decay,
        "no_prox": no_prox,
        # The corrections replace it, but the rounding noise needs a number that tells steps apart.
        "step": 1 + bias_correction1 + bias_correction2 + bias_correction3_sqrt,
        "bias_correction1": bias_correction1,
        "bias_correction2": bias_correction2,
        "bias_correction3_sqrt": bias_correction3_sqrt,
    }
    columns = dict(zip(_ADAN_COLUMNS, tensor_lists))
    scale = _divisor(clip_global_grad_norm)
    step_lists("adan", columns, [group], rounding, seed, grad_scale=scale, narrow_states=True)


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
    *,
    rounding: Rounding = "stochastic",
    seed: int = 0,
) -> None:
    """`adan_multi_tensor` on one tensor.

    Args:
        p, g, exp_avg, exp_avg_sq, exp_avg_diff, pre_g: the weights, their gradient and states.
        p_copy: an empty tensor, or one that receives the new `p`.
        beta1, beta2, beta3, lr, decay, eps, no_prox: as there.
        bias_correction1, bias_correction2, bias_correction3_sqrt: as there.
        grad_scale: multiplies the gradient, which is written back.
        rounding, seed: of 16-bit stores, as in `AdamW`.
    """
    tensors = [p, g, exp_avg, exp_avg_sq, exp_avg_diff, pre_g]
    expect_tensors("tensors", [*tensors, p_copy])
    copies = p_copy.numel() > 0 and not (p_copy.dtype == p.dtype and p_copy.is_set_to(p))
    if copies:
        _check_copy(p_copy, p)
    adan_multi_tensor(
        0, None, [[tensor] for tensor in tensors], beta1, beta2, beta3, bias_correction1,
        bias_correction2, bias_correction3_sqrt, lr, decay, eps, no_prox, grad_scale,
        rounding=rounding, seed=seed,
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
    *, rounding: Rounding = "stochastic", seed: int = 0,
) -> None:  # fmt: skip
    """Adam without decay on one tensor.

    Args:
        param, grad, exp_avg, exp_avg_sq: the weights, their gradient and their moments.
        step_t: a 0-d float32 tensor, which is incremented before use.
        beta1, beta2, lr, eps, rounding, seed: as in `fused_adamw`.
    """
    options = {"lr": lr, "betas": (beta1, beta2), "eps": eps, "weight_decay": 0.0}
    step_adam_lists(
        [[param], [grad], [exp_avg], [exp_avg_sq], [], [step_t]],
        options,
        rounding=rounding,
        seed=seed,
    )


def fused_adam(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step_t: Tensor,
    beta1: float, beta2: float, lr: Number, eps: float,
    *, rounding: Rounding = "stochastic", seed: int = 0,
) -> None:  # fmt: skip
    """`adam`, but elements whose gradient is exactly 0 stay as they are.

    Args:
        param, grad, exp_avg, exp_avg_sq: the weights, their gradient and their moments.
        step_t: a 0-d float32 tensor, which is incremented before use.
        beta1, beta2, lr, eps, rounding, seed: as in `fused_adamw`.
    """
    options = {"lr": lr, "betas": (beta1, beta2), "eps": eps, "weight_decay": 0.0}
    lists = [[param], [grad], [exp_avg], [exp_avg_sq], [], [step_t]]
    step_adam_lists(lists, {**options, "skip_zero_grads": True}, rounding=rounding, seed=seed)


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
    rounding: Rounding = "stochastic",
    seed: int = 0,
) -> None:
    """`fused_adam` over lists, in one launch.

    Args:
        params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, state_steps: as in `fused_adamw`.
        grad_scale, found_inf, amsgrad, beta1, beta2, lr, eps, maximize: as in `fused_adamw`.
        weight_decay: added to the gradient as an L2 penalty.
        has_complex, capturable: ignored.
        differentiable: must be False.
        rounding, seed: of 16-bit stores, as in `AdamW`.
    """
    if differentiable:
        raise ValueError("differentiable=True is not supported: the kernels record no graph")
    options = {"lr": lr, "betas": (beta1, beta2), "eps": eps, "weight_decay": weight_decay}
    step_adam_lists(
        [params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, state_steps],
        {**options, "amsgrad": amsgrad, "maximize": maximize, "skip_zero_grads": True},
        grad_scale=grad_scale,
        found_inf=found_inf,
        rounding=rounding,
        seed=seed,
    )


def step_adamw(
    optimizer_state: MutableMapping[Tensor, Any],
    group: Mapping[str, Any],
    *,
    rounding: Rounding = "stochastic",
    seed: int = 0,
) -> None:
    """`step_adamw_params` on `group["params"]`.

    Args:
        optimizer_state, group, rounding, seed: as there.
    """
    step_adamw_params(optimizer_state, group["params"], group, rounding=rounding, seed=seed)


def step_adamw_params(
    optimizer_state: MutableMapping[Tensor, Any],
    params: Iterable[Tensor],
    group: Mapping[str, Any],
    *,
    rounding: Rounding = "stochastic",
    seed: int = 0,
) -> None:
    """One AdamW step on those of `params` that have a gradient.

    Args:
        optimizer_state: gets `step`, `moment1` and `moment2` for each parameter.
        params: the parameters.
        group: has `lr`, `adamw_betas`, `adamw_eps` and `weight_decay`.
        rounding, seed: of 16-bit stores, as in `AdamW`.
    """
    stepped = [param for param in params if param.grad is not None]
    grads: list[Any] = [param.grad for param in stepped]
    entries = [optimizer_state.get(param) or {} for param in stepped]
    additions = [_missing_state(param, entry, rounding) for param, entry in zip(stepped, entries)]
    complete = [{**entry, **added} if added else entry for entry, added in zip(entries, additions)]
    first, second, steps = (
        [entry[key] for entry in complete] for key in ("moment1", "moment2", "step")
    )
    options = {"lr": group["lr"], "betas": group["adamw_betas"], "eps": group["adamw_eps"]}
    step_adam_lists(
        [stepped, grads, first, second, [], steps],
        {**options, "weight_decay": group["weight_decay"], "decoupled_weight_decay": True},
        rounding=rounding,
        seed=seed,
    )
    for param, added in zip(stepped, additions):
        if added:
            optimizer_state.setdefault(param, {}).update(added)


def _missing_state(
    param: Tensor, entry: Mapping[str, Any], rounding: Rounding
) -> dict[str, Tensor]:
    added = {}
    for key in (key for key in ("moment1", "moment2") if key not in entry):
        schema = Schema(RULES["adam"], {"rounding": rounding})
        added[key] = placed(
            schema.moments[0], param, schema.first_value(schema.moments[0], param, {})
        )
    step = entry.get("step", 0)
    if not isinstance(step, Tensor) or step.dtype != torch.float32:
        added["step"] = new_counter(param, float(step))
    return added


class SparseGaussianAdam(SelectiveAdam):
    """`SelectiveAdam` with betas (0.9, 0.999), no bias correction, and its precision options.

    Args:
        params, lr, eps: as in `SelectiveAdam`.
        second_moment, rounding, master_weights, state_dtype, seed: as in `SelectiveAdam`.
    """

    def __init__(
        self,
        params: Params,
        lr: Number,
        eps: float,
        *,
        second_moment: Literal["per_element", "per_row"] = "per_element",
        rounding: Rounding | None = None,
        master_weights: bool = False,
        state_dtype: torch.dtype | str | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(
            params, lr=lr, eps=eps, bias_correction="none", second_moment=second_moment,
            rounding=rounding, master_weights=master_weights, state_dtype=state_dtype, seed=seed,
        )  # fmt: skip

    def step(self, visibility: Tensor, N: int) -> None:  # type: ignore[override]
        """Steps the visible ones of the Gaussians.

        Args:
            visibility: nonzero for the visible ones.
            N: how many there are in all.
        """
        expect_tensors("visibility", [visibility])
        if visibility.numel() != N:
            raise ValueError(f"visibility: expected {N} elements, got {visibility.numel()}")
        self._take_step(visibility, None)
