"""Builds the portable x86_64 variants into build/, byte for byte the same from any checkout."""

from __future__ import annotations

import argparse
import fcntl
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from . import pinned
from .checks import problems_of
from .config import Config
from .library import build_library, library_id
from .toolchain import Nvcc, Target, platform_name
from .variant import stable_name, variants_in, write_variant

# nvcc's output depends on absolute paths, so every checkout builds in this one place.
STAGE = Path("/var/tmp/fused-optim-dist")

# Older releases of `kernels` want a directory that names torch's and CUDA's version exactly.
TORCH_VERSIONS = ("210", "211", "212", "213", "214")
# For each library, the CUDA versions of torch that it serves. It is built with the first.
LIBRARIES: dict[str, tuple[str | None, ...]] = {
    "cpu": (None,),
    "cu126": ("12.6", "12.8", "12.9"),
    "cu130": ("13.0", "13.2"),
}

# These would change what the compilers read or emit.
_COMPILER_VARIABLES = (
    *("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_RUN_PATH"),
    *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"),
)


def _stage_sources(config: Config) -> Config:
    """Copies what has changed, so that the build stays incremental."""
    root = STAGE / "source"
    native = {
        Path(source.path) for backend in ("cpu", "cuda") for source in config.sources(backend)
    }
    python = {path.relative_to(config.root) for path in config.python_files()}
    wanted = {Path("build.toml"), *native, *python}
    for copy in [*root.glob("csrc/**/*"), *root.glob("torch-ext/**/*")]:
        if copy.is_file() and copy.relative_to(root) not in wanted:
            copy.unlink()
    for path in wanted:
        copy, content = root / path, (config.root / path).read_bytes()
        if not copy.exists() or copy.read_bytes() != content:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
    return Config(root)


def _build(config: Config, cudas: tuple[str | None, ...], build: Path) -> None:
    programs = pinned.toolchain(STAGE, cudas[0])
    cxx, strip, readelf = (
        str(programs / f"{pinned.TRIPLE}-{name}") for name in ("g++", "strip", "readelf")
    )
    target = Target(pinned.torch_headers(STAGE), "x86_64", cxx, cudas[0], portable=True)
    # libgcc stays shared: a second unwinder aborts when torch throws through our frames.
    target = replace(target, link_flags=("-static-libstdc++",))
    if cudas[0]:
        nvcc = Nvcc(programs / "nvcc")
        target = replace(target, nvcc=nvcc, capabilities=nvcc.supported(config.capabilities))

    name = library_id(config, target)
    library = build_library(config, target, name, config.root / "objects" / target.platform)
    stripped = library.with_name("stripped.so")
    subprocess.run([strip, library, "-o", stripped], check=True)
    if problems := problems_of(library, stripped, readelf):
        sys.exit("\n".join(f"the {target.platform} library {problem}" for problem in problems))

    platforms = [platform_name(cuda, target.machine) for cuda in cudas]
    exact = [f"torch{torch}-cxx11-{platform}" for torch in TORCH_VERSIONS for platform in platforms]
    for other in variants_in(build):
        if other.name.endswith(tuple(platforms)):
            shutil.rmtree(other)
    for variant in [stable_name(config, target), *exact]:
        write_variant(config, target, name, stripped, build / variant)
    print(f"Built {name} for {target.platform}: {stripped.stat().st_size / 1e6:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(LIBRARIES), default=list(LIBRARIES))
    args = parser.parse_args()
    for variable in _COMPILER_VARIABLES:
        os.environ.pop(variable, None)

    STAGE.mkdir(mode=0o700, exist_ok=True)
    if STAGE.is_symlink() or STAGE.stat().st_uid != os.getuid():
        sys.exit(f"{STAGE} is a link or belongs to another user; remove it first")
    config = Config()
    with (STAGE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        staged = _stage_sources(config)
        for library in args.only:
            _build(staged, LIBRARIES[library], config.root / "build")


if __name__ == "__main__":
    main()
