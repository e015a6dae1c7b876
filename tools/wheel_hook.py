"""hatchling's hook: a wheel holds the variant that `make build` would make, as `fused_optim`."""

from __future__ import annotations

import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# hatchling runs this file by its path.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tools.build import build_variant, cpu_target, cuda_target
from tools.config import Config
from tools.staging import staged
from tools.toolchain import Nvcc, Target, Torch
from tools.variant import variant_files


def _find_torch() -> Torch | None:
    """The torch of the environment that is installed into, which pip hides with these variables."""
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE")
    return Torch.find({k: v for k, v in os.environ.items() if k not in hiding}) or Torch.find()


def _target(config: Config, torch: Torch) -> Target:
    archs = os.environ.get("FUSED_OPTIM_ARCH", "").split()
    # Images are often built where there is no GPU, to run where there is one.
    wants_cuda = archs or torch.gpus or (torch.cuda and Nvcc.find(torch))
    if wants_cuda and archs != ["none"]:
        return cuda_target(config, torch, archs)
    return cpu_target(torch)


class VariantHook(BuildHookInterface):  # type: ignore[type-arg]
    def dependencies(self) -> list[str]:
        return [] if _find_torch() else ["torch>=2.10"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            sys.exit("fused-optim has no editable install; use `make build` and LOCAL_KERNELS")
        config, torch = Config(), _find_torch() or sys.exit("the build needs torch 2.10 or newer")
        stage = Path(
            os.environ.get("FUSED_OPTIM_BUILD_DIR", config.root / ".cache/wheel")
        ).resolve()
        with staged(config, stage) as copy:
            output, objects = config.root / ".cache/wheel/build", copy.root / ".cache/objects"
            variant = build_variant(copy, _target(copy, torch), output, objects)
        for path in variant_files(variant):
            build_data["force_include"][str(path)] = f"{config.module}/{path.relative_to(variant)}"
        # torch loads the library by its path, so it depends on no version of Python.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
