"""Builds the portable x86_64 variants, byte for byte the same from any checkout of a commit."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import pinned
from .checks import problems_of
from .complete import copy_for_each_torch
from .config import ROOT, Config
from .library import build_library, library_id
from .revision import source_revision
from .staging import staged
from .toolchain import Nvcc, Target
from .variant import Platform, stable_name, variants_in, write_variant
from .vectorisation import scalar_kernels

# nvcc's output depends on absolute paths, so every checkout builds in this one place.
STAGE = Path("/var/tmp/fused-optim-dist")

# Each library's CUDA version. It also serves the later ones of the same major number.
LIBRARIES = {"cpu": None, "cu126": "12.6", "cu130": "13.0"}

# These would change what the compilers read or emit.
_COMPILER_VARIABLES = (
    *("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_RUN_PATH"),
    *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"),
)


def _release_target(config: Config, cuda: str | None, programs: Path) -> Target:
    target = Target(
        pinned.torch_headers(STAGE),
        "x86_64",
        str(programs / f"{pinned.TRIPLE}-g++"),
        cuda,
        flags=pinned.HARDENING_FLAGS,
        # libgcc stays shared: a second unwinder aborts when torch throws through our frames.
        link_flags=("-static-libstdc++", *pinned.HARDENING_LINK_FLAGS),
        portable=True,
    )
    if not cuda:
        return target
    nvcc = Nvcc(programs / "nvcc")
    return replace(target, nvcc=nvcc, capabilities=nvcc.supported(config.capabilities))


def _build(config: Config, cuda: str | None, build: Path, revision: dict[str, Any]) -> None:
    programs = pinned.toolchain(STAGE, cuda)
    binutils = str(programs / f"{pinned.TRIPLE}-")
    target = _release_target(config, cuda, programs)
    name = library_id(config, target)
    library = build_library(config, target, name, config.root / "objects" / target.platform)
    stripped = library.with_name("stripped.so")
    subprocess.run([f"{binutils}strip", library, "-o", stripped], check=True)
    if problems := problems_of(library, stripped, binutils) + scalar_kernels(library, binutils):
        sys.exit("\n".join([f"{library} cannot be released:", *problems]))

    # The loader would prefer an older variant for a later CUDA version.
    for other in variants_in(build):
        if Platform.of(target.platform).serves(Platform.of(other.name)):
            shutil.rmtree(other)
    # The loader requires a builder's version, and shows it as it is.
    provenance = {"kernel-builder": {"version": "none: make dist"}, "kernel": revision}
    variant = build / stable_name(config, target)
    write_variant(config, target, name, stripped, variant, provenance=provenance)
    copy_for_each_torch(variant)
    print(f"Built {name} for {target.platform}: {stripped.stat().st_size / 1e6:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(LIBRARIES), default=list(LIBRARIES))
    parser.add_argument(
        "--output", type=Path, default=ROOT, help="write OUTPUT/build instead of ./build"
    )
    args = parser.parse_args()
    for variable in _COMPILER_VARIABLES:
        os.environ.pop(variable, None)

    STAGE.mkdir(mode=0o700, exist_ok=True)
    if STAGE.is_symlink() or STAGE.stat().st_uid != os.getuid():
        sys.exit(f"{STAGE} is a link or belongs to another user; remove it first")
    revision = source_revision(ROOT)
    with staged(Config(), STAGE) as config:
        for library in args.only:
            _build(config, LIBRARIES[library], args.output / "build", revision)


if __name__ == "__main__":
    main()
