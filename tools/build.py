"""Builds build/<variant>/ for the torch in use."""

from __future__ import annotations

import argparse
import os
import platform
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .config import Config
from .library import build_library, library_id
from .toolchain import Nvcc, Target, Torch
from .variant import stable_name, variants_in, write_variant

_SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def cpu_target(torch: Torch) -> Target:
    """A CUDA build of torch loads no cpu variant, so for one this keeps the CUDA name."""
    cxx = os.environ.get("CXX", "c++")
    if not shutil.which(cxx):
        sys.exit(f"found no C++ compiler ({cxx}); install g++ or set CXX")
    return Target(torch.directory / "include", platform.machine(), cxx, torch.cuda)


def cuda_target(config: Config, torch: Torch, archs: Sequence[str] = ()) -> Target:
    """By default for this machine's GPUs, or else for all that build.toml lists."""
    nvcc = Nvcc.find(torch) or sys.exit(
        "found no nvcc; install a CUDA toolkit (12.1 or newer) or set CUDA_HOME"
    )
    if unknown := [arch for arch in archs if not nvcc.supported([arch])]:
        sys.exit(f"nvcc {nvcc.version} cannot compile for capability {', '.join(unknown)}")
    capabilities = nvcc.supported(archs or torch.gpus) or nvcc.supported(config.capabilities)
    cuda = torch.cuda or nvcc.version
    return replace(cpu_target(torch), cuda=cuda, nvcc=nvcc, capabilities=capabilities)


def _ptx_target(config: Config, torch: Torch, capability: float) -> Target:
    """The driver compiles an older capability's PTX for a newer GPU, which then runs that code."""
    if min(map(float, torch.gpus), default=0) < capability:
        sys.exit(f"running the code for capability {capability} needs a GPU at least as new")
    return cuda_target(config, torch, [f"{capability}+PTX"])


def build_variant(config: Config, target: Target, build: Path, cache: Path) -> Path:
    name = library_id(config, target)
    library = build_library(config, target, name, cache / target.platform)
    variant = build / stable_name(config, target)
    # The loader might prefer an older variant for the same backend.
    for other in variants_in(build):
        if ("-cpu-" in other.name) == (target.cuda is None) and target.machine in other.name:
            shutil.rmtree(other)
    write_variant(config, target, name, library, variant)
    return variant


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--cuda", action="store_true", help="CUDA kernels, even with no GPU")
    kind.add_argument(
        "--ptx", type=float, metavar="CAPABILITY", help="an older GPU's code, to run on this one"
    )
    kind.add_argument("--cross", metavar="TRIPLE", help="CPU kernels for another machine")
    kind.add_argument("--sanitize", action="store_true", help="CPU kernels with ASan and UBSan")
    parser.add_argument(
        "--arch", nargs="+", default=[], help="capabilities (default: this machine's, or all)"
    )
    parser.add_argument("--output", type=Path, help="write OUTPUT/build instead of ./build")
    args = parser.parse_args()

    config = Config()
    torch = Torch.find() or sys.exit("this Python cannot import torch; `make build` installs it")
    cache = config.root / ".cache/objects"
    if args.cross:
        target = Target(torch.directory / "include", args.cross.split("-")[0], f"{args.cross}-g++")
    elif args.sanitize:
        flags = (*_SANITIZERS, "-O1", "-g1")
        target = replace(cpu_target(torch), flags=flags, link_flags=_SANITIZERS)
        cache /= "sanitized"
    elif args.ptx:
        target = _ptx_target(config, torch, args.ptx)
    elif args.cuda or args.arch or torch.gpus:
        target = cuda_target(config, torch, args.arch)
    else:
        if torch.cuda:
            print("No GPU: building the CPU kernels alone. --cuda adds the others.")
        target = cpu_target(torch)
    print(f"Built {build_variant(config, target, (args.output or config.root) / 'build', cache)}")


if __name__ == "__main__":
    main()
