"""AdamW and Adam."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._dense_optimizer import DenseOptimizer
from .._step.functional import refuse_negative, step_lists
from .._types import Group, Number, Params, Rounding


def fused_adamw(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    max_exp_avg_sqs: Sequence[Tensor],
    state_steps: Sequence[Tensor],
    amsgrad: bool,
    beta1: float,
    beta2: float,
    lr: Number,
    weight_decay: float,
    eps: float,
    maximize: bool,
    *,
    grad_scale: Number | None = None,
    found_inf: Number | None = None,
    rounding: Rounding = "stochastic",
    seed: int = 0,
) -> None:
    """One AdamW step on all tensors, in place.

    Args:
        params, grads: the weights and their gradients.
        exp_avgs, exp_avg_sqs: the moments, each like its parameter. They start at zero.
        max_exp_avg_sqs: the same with `amsgrad`, and otherwise empty.
        state_steps: 0-d float32 tensors, which are incremented before use.
        beta1, beta2: the decay of the gradient's average, and of its square's.
        amsgrad, lr, weight_decay, eps, maximize: as in `AdamW`.
        grad_scale: divides the gradients, which are written back.
        found_inf: skips the step if it is not zero.
        rounding, seed: of 16-bit stores, as in `AdamW`.
    """
    refuse_negative("lr", lr)
    options = {"lr": lr, "betas": (beta1, beta2), "eps": eps, "weight_decay": weight_decay}
    step_adam_lists(
        [params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, state_steps],
        {**options, "amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": True},
        grad_scale=grad_scale,
        found_inf=found_inf,
        rounding=rounding,
        seed=seed,
    )


def step_adam_lists(lists: Sequence[Sequence[Tensor]], options: Group, **controls: Any) -> None:
    """`lists` are the first six arguments of `fused_adamw`."""
    columns = dict(zip(("param", "grad", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step"), lists))
    if not options.get("amsgrad") and (unused := len(columns.pop("max_exp_avg_sq"))):
        raise ValueError(f"max_exp_avg_sqs: expected length 0 without amsgrad, got {unused}")
    step_lists("adam", columns, [{"params": lists[0], **options}], **controls)


def _check_like_torch(options: Group) -> None:
    """torch refuses these combinations, so a script that has them could not move back to it."""
    tensors = [isinstance(beta, Tensor) for beta in options["betas"]]
    if not all(tensors) and not all(isinstance(beta, float) for beta in options["betas"]):
        raise ValueError("betas must be either both floats or both Tensors")
    if options["foreach"] and not options["capturable"]:
        for name, value in (("lr", options["lr"]), ("betas[0]", options["betas"][0])):
            if isinstance(value, Tensor):
                raise ValueError(
                    f"{name} as a Tensor is not supported for capturable=False and foreach=True"
                )
    if options["fused"] and options["foreach"]:
        raise RuntimeError("`fused` and `foreach` cannot be `True` together.")


class Adam(DenseOptimizer):
    """`torch.optim.Adam`, with clipping and precision options inside the same pass.

    A group may have `lr_scale`, a tensor that broadcasts to one row and multiplies `lr` there.

    Args:
        params: tensors, (name, tensor) pairs, or groups of them.
        lr: the learning rate, a number or a one-element tensor.
        betas: the decay of the gradient's average, and of its square's.
        eps: added to the denominator.
        weight_decay: added to the gradient as an L2 penalty.
        amsgrad: divide by the largest second moment so far.
        decoupled_weight_decay: decay the weights as AdamW does.
        skip_zero_grads: leave an element and its moments alone where its gradient is exactly 0.
        differentiable: must be False.
        caution: keep an update only where it has the gradient's sign.
        cautious_decay: do not decay a weight that the update moves away from zero.
    """

    _rule_name = "adam"
    _trainer_options = ("lr", "weight_decay", "betas", "eps")

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        skip_zero_grads: bool = False,
        differentiable: bool = False,
        caution: bool = False,
        cautious_decay: bool = False,
        **options: Any,
    ) -> None:
        if options.get("fused") and differentiable:
            raise RuntimeError("`fused` does not support `differentiable`")
        super().__init__(params, locals())
        _check_like_torch(self.defaults)

    def _check_members(self, group: Group, number: int) -> None:
        if group.get("cautious_decay") and not group["decoupled_weight_decay"]:
            raise ValueError("cautious_decay: expected decoupled_weight_decay=True beside it")

    def _required_keys(self) -> list[str]:
        # RAdam has the same states, and all the other keys.
        return [*super()._required_keys(), "amsgrad"]


class AdamW(Adam):
    """`torch.optim.AdamW`, with clipping and precision options inside the same pass.

    A group may have `lr_scale`, a tensor that broadcasts to one row and multiplies `lr` there.

    Args:
        params: tensors, (name, tensor) pairs, or groups of them.
        lr: the learning rate, a number or a one-element tensor.
        betas: the decay of the gradient's average, and of its square's.
        eps: added to the denominator.
        weight_decay: each step multiplies the weights by 1 - lr * weight_decay.
        amsgrad: divide by the largest second moment so far.
        differentiable: must be False.
        caution: keep an update only where it has the gradient's sign.
        cautious_decay: do not decay a weight that the update moves away from zero.
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        differentiable: bool = False,
        caution: bool = False,
        cautious_decay: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad,
            decoupled_weight_decay=True, skip_zero_grads=False, differentiable=differentiable,
            caution=caution, cautious_decay=cautious_decay, **options,
        )  # fmt: skip

    def _adopt_group(self, group: Group) -> None:
        group["decoupled_weight_decay"] = True
