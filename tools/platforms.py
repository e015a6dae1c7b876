"""Whom a variant serves, from its name as `kernels` reads it."""

from __future__ import annotations

from typing import NamedTuple

from kernels._internals.backends import CUDA, Backend
from kernels._internals.variants import ArchVariant, Python, System, parse_variant


class Platform(NamedTuple):
    """All of a variant's name but torch's version."""

    backend: Backend
    python: Python
    system: System

    @staticmethod
    def of(variant_name: str) -> Platform:
        variant = parse_variant(variant_name)
        if not isinstance(variant, ArchVariant):
            raise ValueError(f"{variant_name} names no machine")
        return Platform(variant.backend, variant.python, variant.system)

    @property
    def cuda(self) -> tuple[int, ...] | None:
        return self.backend.version.release if isinstance(self.backend, CUDA) else None

    def __str__(self) -> str:
        """As the older form of a name ends, which every release of `kernels` reads."""
        compute = "cu{}{}".format(*self.cuda) if self.cuda else self.backend.variant_str
        return f"{compute}-{self.system.variant_str}"

    def serves(self, other: Platform) -> bool:
        if (self.system, self.python.abi) != (other.system, other.python.abi):
            return False
        if self.python.version > other.python.version:
            return False
        # `kernels` also takes a variant for an older CUDA of the same major version.
        if self.cuda and other.cuda:
            return self.cuda[0] == other.cuda[0] and self.cuda <= other.cuda
        return self.backend == other.backend
