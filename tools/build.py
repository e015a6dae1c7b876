"""Builds build/<variant>/ for the torch in use."""

from __future__ import annotations

import argparse
import os
import platform
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from .config import Config
from .library import build_library, library_id
from .toolchain import Nvcc, Target, Torch
from .variant import stable_name, variants_in, write_variant

_SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def local_target(
    config: Config, torch: Torch, cuda: bool = False, archs: list[str] | None = None
) -> Target:
    """With `cuda`, a CUDA variant even if torch is CPU-only."""
    target = Target(
        torch.directory / "include", platform.machine(), os.environ.get("CXX", "c++"), torch.cuda
    )
    if not shutil.which(target.cxx):
        sys.exit(f"found no C++ compiler ({target.cxx}); install g++ or set CXX")
    if not (cuda or torch.cuda):
        return target
    nvcc = Nvcc.find(torch)
    if nvcc:
        capabilities = nvcc.supported(archs or list(torch.gpus)) or nvcc.supported(
            config.capabilities
        )
        return replace(
            target, cuda=torch.cuda or nvcc.version, nvcc=nvcc, capabilities=capabilities
        )
    if cuda or torch.gpus:
        sys.exit("found no nvcc; install a CUDA toolkit (12.1 or newer) or set CUDA_HOME")
    # A CUDA build of torch loads no cpu variant, so this one keeps the CUDA name.
    print("No GPU and no nvcc: building the CPU kernels alone.")
    return target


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
    parser.add_argument(
        "--cuda", action="store_true", help="build a CUDA variant, whatever torch is"
    )
    parser.add_argument(
        "--arch", nargs="+", help="compute capabilities (default: this machine's, or all)"
    )
    parser.add_argument(
        "--cross", metavar="TRIPLE", help="CPU kernels for another machine, by TRIPLE-g++"
    )
    parser.add_argument("--sanitize", action="store_true", help="CPU kernels with ASan and UBSan")
    parser.add_argument("--output", type=Path, help="write OUTPUT/build instead of ./build")
    args = parser.parse_args()

    config = Config()
    torch = Torch.find() or sys.exit("this Python cannot import torch; `make build` installs it")
    cache = config.root / ".cache/objects"
    if args.cross:
        target = Target(torch.directory / "include", args.cross.split("-")[0], f"{args.cross}-g++")
    elif args.sanitize:
        target = local_target(config, replace(torch, cuda=None))
        target = replace(
            target, cuda=torch.cuda, flags=(*_SANITIZERS, "-O1", "-g1"), link_flags=_SANITIZERS
        )
        cache /= "sanitized"
    else:
        target = local_target(config, torch, args.cuda, args.arch)
    print(f"Built {build_variant(config, target, (args.output or config.root) / 'build', cache)}")


if __name__ == "__main__":
    main()
