"""Loads the library that suits this torch. It is the prebuilt wheel's `_ops.py`."""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import Any

import torch

_FOLDER = Path(__file__).parent


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]


def _suitable(libraries: list[dict[str, Any]]) -> dict[str, Any]:
    for name, version in [
        ("ROCm", torch.version.hip),
        ("XPU", getattr(torch.version, "xpu", None)),
    ]:
        if version:
            raise ImportError(
                f"fused-optim runs on NVIDIA GPUs and the CPU, but torch {torch.__version__} is "
                f"built for {name}. Install a CUDA or CPU build of torch."
            )
    oldest = min((library["torch"] for library in libraries), key=_release)
    if _release(torch.__version__) < _release(oldest):
        raise ImportError(
            f"fused-optim needs torch {oldest} or newer, but this is torch {torch.__version__}."
        )

    by_cuda = {library["cuda"]: library for library in libraries}
    if torch.version.cuda:
        # A library calls the CUDA runtime that torch has loaded, which may be newer than its own
        # within one major version.
        ours = _release(torch.version.cuda)
        usable = [cuda for cuda in by_cuda if cuda and [ours[0], 0] <= _release(cuda) <= ours]
        if usable:
            return by_cuda[max(usable, key=_release)]

    held = ", ".join(f"CUDA {cuda}" if cuda else "the CPU" for cuda in by_cuda)
    wanted = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU"
    mismatch = (
        f"torch {torch.__version__} is built for {wanted}, but this wheel of fused-optim has "
        f"libraries only for {held}. Install a torch for one of those, or build fused-optim from "
        "its source"
    )
    if None not in by_cuda:
        raise ImportError(f"{mismatch}.")
    if torch.version.cuda and torch.cuda.device_count():
        warnings.warn(f"{mismatch}. Until then it steps CPU tensors alone.", stacklevel=1)
    return by_cuda[None]


_NAME = _suitable(json.loads((_FOLDER / "metadata.json").read_text())["libraries"])["id"]

ops = getattr(torch.ops, _NAME)
# The same library may have come from the Hub already, and must not register its ops again.
if not hasattr(ops, "grad_norm"):
    torch.ops.load_library(str(_FOLDER / f"{_NAME}.abi3.so"))


def add_op_namespace_prefix(op_name: str) -> str:
    return f"{_NAME}::{op_name}"
