"""Compilers and headers, and what a build is for."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_DESCRIBE_TORCH = """
import json, pathlib, torch
gpus = [torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())]
print(json.dumps([str(pathlib.Path(torch.__file__).parent), torch.__version__, torch.version.cuda,
                  sorted({f"{major}.{minor}" for major, minor in gpus})]))
"""


def output_of(*command: str | Path, env: dict[str, str] | None = None) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True, env=env).stdout


@dataclass(frozen=True)
class Torch:
    directory: Path
    cuda: str | None
    gpus: tuple[str, ...]

    @staticmethod
    def find(env: dict[str, str] | None = None) -> Torch | None:
        """The torch that this Python imports in the environment `env`."""
        try:
            described = output_of(sys.executable, "-c", _DESCRIBE_TORCH, env=env)
        except subprocess.CalledProcessError:
            return None
        directory, version, cuda, gpus = json.loads(described.splitlines()[-1])
        if [int(part) for part in version.split(".")[:2]] < [2, 10]:
            sys.exit(f"fused-optim needs torch 2.10 or newer, but this Python has {version}")
        return Torch(Path(directory), cuda, tuple(gpus))


@dataclass(frozen=True)
class Nvcc:
    path: Path

    @staticmethod
    def find(torch: Torch) -> Nvcc | None:
        """From $NVCC, $CUDA_HOME, the PATH, /usr/local/cuda or NVIDIA's wheels."""
        candidates: list[str | Path | None] = [
            os.environ.get("NVCC"),
            Path(os.environ.get("CUDA_HOME", "/nonexistent"), "bin/nvcc"),
            "nvcc",
            "/usr/local/cuda/bin/nvcc",
            *(
                Path(folder, "nvidia/cu13/bin/nvcc")
                for folder in [str(torch.directory.parent), *sys.path]
            ),
        ]
        found = (shutil.which(candidate) for candidate in candidates if candidate)
        return next((Nvcc(Path(path).resolve()) for path in found if path), None)

    @property
    def version(self) -> str:
        return str(re.findall(r"release (\d+\.\d+)", output_of(self.path, "--version"))[0])

    def supported(self, capabilities: Sequence[str]) -> tuple[str, ...]:
        known = output_of(self.path, "--list-gpu-code").split()
        return tuple(c for c in capabilities if f"sm_{arch_number(c)}" in known)

    def library(self, name: str) -> Path:
        # The path may be a wrapper script, so ask nvcc where it lives.
        plan = subprocess.run(
            [self.path, "--dryrun", "-c", "-x", "cu", os.devnull], capture_output=True, text=True
        ).stderr
        here = Path(re.findall(r"_HERE_=(.*)", plan)[0])
        for folder in ["lib64", "lib", "targets/*/lib", "lib/*-linux-gnu", "../*-linux-gnu"]:
            for library in here.parent.glob(f"{folder}/{name}"):
                return library
        sys.exit(f"found no {name} beside {self.path}")


def arch_number(capability: str) -> str:
    return capability.removesuffix("+PTX").replace(".", "")


@dataclass(frozen=True)
class Target:
    """One library to build."""

    torch_include: Path
    machine: str
    cxx: str
    cuda: str | None = None  # the CUDA version in the variant's name
    nvcc: Nvcc | None = None  # without it, a variant has the CPU kernels alone
    capabilities: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # for the host compiler
    cuda_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    portable: bool = False  # a release, and not for this machine alone

    @property
    def backend(self) -> str:
        return "cuda" if self.nvcc else "cpu"

    @property
    def platform(self) -> str:
        return f"{'cu' + self.cuda.replace('.', '') if self.cuda else 'cpu'}-{self.machine}-linux"
