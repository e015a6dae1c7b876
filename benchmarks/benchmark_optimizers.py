"""For `kernels benchmark`. It is published with the variants, so it imports nothing of ours.

The runner compares `out` after one call of benchmark_X with the last of many calls of verify_X.
Each reference therefore steps for the timing, but always returns the result of its first step.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from kernels.benchmark import Benchmark

# One transformer block of width 768.
_SHAPES = [(768, 2304), (2304,), (768, 768), (768,), (768, 3072), (3072,), (3072, 768), (768,)]
# Well above the runner's tolerance of 0.01, so a step that does nothing fails.
_LR = 0.1


def _twin_parameters(
    shapes: list[tuple[int, ...]], device: str
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    ours = [torch.randn(shape, device=device) for shape in shapes]
    theirs = [parameter.clone() for parameter in ours]
    for parameter, twin in zip(ours, theirs):
        parameter.grad = torch.randn_like(parameter)
        twin.grad = parameter.grad.clone()
    return ours, theirs


def _reference(step: Callable[[], object], parameter: torch.Tensor) -> Callable[[], torch.Tensor]:
    step()
    first_result = parameter.clone()

    def timed() -> torch.Tensor:
        step()
        return first_result

    return timed


class AdamW(Benchmark):
    """Beside torch's fused AdamW."""

    seed = 0

    def setup(self) -> None:
        ours, theirs = _twin_parameters(_SHAPES, self.device)
        self.optimizer, self.out = self.kernel.AdamW(ours, lr=_LR), ours[0]
        self.reference = _reference(torch.optim.AdamW(theirs, lr=_LR, fused=True).step, theirs[0])

    def benchmark_step(self) -> None:
        self.optimizer.step()

    def verify_step(self) -> torch.Tensor:
        return self.reference()


class SelectiveAdam(Benchmark):
    """On 30% of the rows, beside torch's fused Adam on all of them."""

    seed = 0

    def setup(self) -> None:
        ours, theirs = _twin_parameters([(200_000, 45)], self.device)
        self.visible = torch.rand(len(ours[0]), device=self.device) < 0.3
        # Adam's first step leaves a row with no gradient as it is.
        theirs[0].grad = torch.randn_like(ours[0]) * self.visible[:, None]
        ours[0].grad = theirs[0].grad.clone()
        # The two add eps at different points, so it is negligible here.
        self.optimizer, self.out = self.kernel.SelectiveAdam(ours, lr=_LR, eps=1e-15), ours[0]
        adam = torch.optim.Adam(theirs, lr=_LR, eps=1e-15, fused=True)
        self.reference = _reference(adam.step, theirs[0])

    def benchmark_step(self) -> None:
        self.optimizer.step(self.visible)

    def verify_step(self) -> torch.Tensor:
        return self.reference()
