"""Builds the portable variants and wheels, byte for byte the same from any checkout of a commit."""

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
from .complete import copy_for_old_loaders
from .config import ROOT, Config
from .library import build_library, library_id
from .platforms import Platform
from .prebuilt_wheel import write_wheel
from .revision import source_revision
from .staging import staged
from .toolchain import Nvcc, Target
from .variant import read_metadata, stable_name, variants_in, write_variant
from .vectorisation import scalar_kernels

# nvcc's output depends on absolute paths, so every checkout builds in this one place.
STAGE = Path("/var/tmp/fused-optim-dist")

# These would change what the compilers read or emit.
_COMPILER_VARIABLES = (
    *("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_RUN_PATH"),
    *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"),
)


def _release_target(config: Config, pins: pinned.Library, programs: Path) -> Target:
    target = Target(
        pinned.torch_headers(STAGE),
        pins.machine,
        str(programs / f"{pins.triple}-g++"),
        pins.cuda,
        flags=pinned.HARDENING_FLAGS,
        # libgcc stays shared: a second unwinder aborts when torch throws through our frames.
        link_flags=("-static-libstdc++", *pinned.HARDENING_LINK_FLAGS),
        portable=True,
    )
    if not pins.cuda:
        return target
    nvcc = Nvcc(programs / "nvcc")
    # A torch for CUDA 12 runs on no later GPU than these, so PTX would only add size there.
    *older, newest = nvcc.supported(config.capabilities)
    capabilities = [capability.removesuffix("+PTX") for capability in (*older, newest)]
    if pins.cuda.startswith("12."):
        return replace(target, nvcc=nvcc, capabilities=tuple(capabilities))
    # This takes a third off, but drivers before 550 cannot read it, and CUDA 12 runs on those.
    flags = ("--compress-mode=size",)
    return replace(target, nvcc=nvcc, capabilities=(*capabilities[:-1], newest), cuda_flags=flags)


def remove_superseded(variant: Path, revision: dict[str, Any]) -> None:
    """The loader would prefer a variant for a later CUDA version, though of an older source."""
    ours = Platform.of(variant.name)
    for other in variants_in(variant.parent):
        theirs = Platform.of(other.name)
        if not ours.serves(theirs):
            continue
        metadata = read_metadata(other) if (other / "metadata.json").exists() else {}
        if theirs == ours or metadata.get("provenance", {}).get("kernel") != revision:
            shutil.rmtree(other)


def _build(config: Config, which: str, build: Path, revision: dict[str, Any]) -> Path:
    pins, programs = pinned.LIBRARIES[which], pinned.toolchain(STAGE, which)
    binutils = str(programs / f"{pins.triple}-")
    target = _release_target(config, pins, programs)
    name = library_id(config, target)
    library = build_library(config, target, name, config.root / "objects" / target.platform)
    stripped = library.with_name("stripped.so")
    subprocess.run([f"{binutils}strip", library, "-o", stripped], check=True)
    problems = problems_of(library, stripped, binutils, pins.most_bytes)
    if problems := problems + scalar_kernels(library, binutils, pins.machine):
        sys.exit("\n".join([f"{library} cannot be released:", *problems]))

    variant = build / stable_name(config, target)
    remove_superseded(variant, revision)
    # The loader requires a builder's version, and shows it as it is.
    provenance = {"kernel-builder": {"version": "none: make dist"}, "kernel": revision}
    write_variant(config, target, name, stripped, variant, provenance=provenance)
    copy_for_old_loaders(variant)
    print(f"Built {name} for {target.platform}: {stripped.stat().st_size / 1e6:.1f} MB")
    return variant


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    every = list(pinned.LIBRARIES)
    parser.add_argument("--only", nargs="+", choices=every, default=every, help="these libraries")
    parser.add_argument(
        "--output", type=Path, default=ROOT, help="where build/ and dist/ are written"
    )
    args = parser.parse_args()
    for variable in _COMPILER_VARIABLES:
        os.environ.pop(variable, None)

    STAGE.mkdir(mode=0o700, exist_ok=True)
    if STAGE.is_symlink() or STAGE.stat().st_uid != os.getuid():
        sys.exit(f"{STAGE} is a link or belongs to another user; remove it first")
    revision = source_revision(ROOT)
    by_machine: dict[str, list[Path]] = {}
    with staged(Config(), STAGE) as config:
        for which in sorted(set(args.only), key=every.index):
            variant = _build(config, which, args.output / "build", revision)
            by_machine.setdefault(pinned.LIBRARIES[which].machine, []).append(variant)
    for variants in by_machine.values():
        wheel = write_wheel(Config(), variants, args.output / "dist")
        print(f"Built {wheel}: {wheel.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
