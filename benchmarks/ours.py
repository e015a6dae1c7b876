"""Our step for a case, checked against torch or timm before it is timed."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from kernels import get_kernel
from torch import Tensor

from .cases import NORMUON, Case
from .peers import LR, reference_for, step_of
from .timing import Step

optim = get_kernel("org/fused-optim", version=1)


def _ends(tensor: Tensor) -> Tensor:
    """The first and last elements, in float64."""
    tensor = getattr(tensor, "_local_tensor", tensor).detach().flatten()
    return torch.cat([tensor[:2048], tensor[-2048:]]).double().cpu()


def _step_twice(step: Step, reference: Any, expected: list[Any]) -> None:
    grads = [weights.grad for weights in expected]
    for _ in range(2):
        for weights, grad in zip(expected, grads):
            weights.grad = grad.clone()  # some references overwrite it
        step()
        reference.step()


def _check_touched_rows(step: Step, table: Tensor, ids: Tensor) -> None:
    """Takes two steps. The reference has only the rows that the sparse gradient touches."""
    assert table.grad is not None
    rows, places = ids.unique(return_inverse=True)
    expected, values = table.detach()[rows].double(), table.grad._values().double()
    sums = torch.zeros_like(expected).index_add_(0, places, values)
    expected.grad = sums.to_sparse(1)
    reference = torch.optim.SparseAdam([expected], lr=LR)
    for _ in range(2):
        step()
        reference.step()
    # Where duplicates cancel, the rounding of their sum decides the direction.
    is_clear = sums.abs() > 1e-4
    found = table.detach()[rows].double()
    torch.testing.assert_close(found[is_clear], expected[is_clear], rtol=0, atol=0.002 * LR)


def _check_matrices(step: Step, params: list[Tensor], is_evened: bool) -> None:
    """Takes a step. Three matrices are compared with torch's."""
    sampled = [params[index] for index in sorted({0, len(params) // 2, len(params) - 1})]
    before, twins = ([param.detach().clone() for param in sampled] for _ in range(2))
    for twin, param in zip(twins, sampled):
        twin.grad = param.grad
    step()
    torch.optim.Muon(twins, lr=LR).step()
    for param, twin, old in zip(sampled, twins, before):
        if is_evened:  # NorMuon's first step gives all neurons the same norm
            move = twin - old * (1 - 0.1 * LR)
            norms = move.norm(dim=int(len(move) >= move.shape[1]), keepdim=True)
            twin += move * (norms.square().mean().sqrt() / norms - 1)
        assert (param - twin).norm() < 0.05 * (twin - old).norm()


def _check_whole_tensors(step: Step, params: list[Tensor], case: Case) -> None:
    """Takes two steps. A rule with sums cannot be checked on a tensor's ends."""
    sampled = [params[1], params[len(params) // 2], params[-1]]
    expected = [param.detach().double() for param in sampled]
    for weights, param in zip(expected, sampled):
        assert param.grad is not None
        weights.grad = param.grad.double()
    starts = [weights.clone() for weights in expected]
    _step_twice(step, reference_for(case, expected), expected)
    rounding = 2 * torch.finfo(case.dtype).eps
    for weights, param, start in zip(expected, sampled, starts):
        found, move = param.detach().double(), max(float((weights - start).abs().max()), 10 * LR)
        torch.testing.assert_close(found, weights, rtol=rounding, atol=move * (1e-5 + rounding))


def plain_step(case: Case, params: list[Tensor]) -> Step:
    """The step without the case's variation."""
    for param in params:
        param.data = param.data.contiguous()
    return checked_step(optim, replace(case, variation=""), params)


def checked_step(build: ModuleType, case: Case, params: list[Tensor]) -> Step:
    """Takes two steps, and compares the ends of three tensors with the reference's."""
    # An earlier release, as a baseline, has another default.
    options = {"rounding": "stochastic", **case.options}
    options |= {"max_grad_norm": 1.0} if case.clip else {}
    optimizers = []

    def make(own: list[Any]) -> Step:
        optimizers.append(getattr(build, case.rule)(own, lr=LR, **options))
        return partial(optimizers[-1].step, *([] if case.mask is None else [case.mask]))

    step = step_of(case, params, make)
    if case.ids is not None:
        _check_touched_rows(step, params[0], case.ids)
        return step

    if case.rule == "Muon":
        _check_matrices(step, params, case.variation == NORMUON)
        return step

    if case.extra_reads:
        _check_whole_tensors(step, params, case)
        return step

    grads = [param.grad for param in params if param.grad is not None]
    norm = (
        float(torch.stack([torch.linalg.vector_norm(g, dtype=torch.float64) for g in grads]).norm())
        if case.clip
        else 1
    )
    sampled = sorted({0, len(params) // 2, len(params) - 1})
    expected = [_ends(params[index]) for index in sampled]
    for weights, index in zip(expected, sampled):
        weights.grad = _ends(grads[index]) * min(1, 1 / norm)
        if case.mask is not None:
            visible = _ends(case.mask[:, None].expand_as(params[index]))
            weights.grad = (weights.grad * visible).to_sparse()
    reference = reference_for(case, expected)

    _step_twice(step, reference, expected)
    rounding = 2 * torch.finfo(case.dtype).eps
    for weights, index in zip(expected, sampled):
        torch.testing.assert_close(
            _ends(params[index]), weights, rtol=rounding, atol=LR * (0.002 + 10 * rounding)
        )
    if case.clip:
        torch.testing.assert_close(optimizers[0].grad_norm.item(), norm, rtol=1e-4, atol=0)
    return step
