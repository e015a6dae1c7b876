"""The compilers, flags and torch headers of release builds, fetched on first use.

They follow those of the Nix builder in flake.lock.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

# What nixpkgs' compiler wrapper adds to every command.
HARDENING_FLAGS = (
    "-D_FORTIFY_SOURCE=3",
    "-fstack-protector-strong",
    "-fstack-clash-protection",
    "-fno-strict-overflow",
    "-fzero-call-used-regs=used-gpr",
    "-fstrict-flex-arrays=1",
    "-fno-omit-frame-pointer",
)
HARDENING_LINK_FLAGS = ("-Wl,-z,relro,-z,now",)

MOST_BYTES = 25_000_000  # of a library

_TORCH = "2.13.0"
_X86_64 = ("binutils_impl_linux-64=2.46.1", "sysroot_linux-64=2.28")
_GCC_14 = (*_X86_64, "gxx_impl_linux-64=14.2.0")
_GCC_13 = (*_X86_64, "gxx_impl_linux-64=13.3.0")
AARCH64_SYSROOT = "sysroot_linux-aarch64=2.28"


class Library(NamedTuple):
    machine: str
    cuda: str | None  # it also serves the later versions of the same major number
    toolchain: tuple[str, ...]
    most_bytes: int = MOST_BYTES

    @property
    def triple(self) -> str:
        return f"{self.machine}-conda-linux-gnu"


LIBRARIES = {
    "cpu": Library("x86_64", None, _GCC_14),
    # nvcc 12.6 refuses gcc 14.
    "cu126": Library(
        "x86_64", "12.6", (*_GCC_13, "cuda-nvcc-impl=12.6.85", "cuda-cudart-dev=12.6.77")
    ),
    # The first nvcc that knows Blackwell.
    # It has cu130's capabilities, but must do without its compression: see dist.py.
    "cu128": Library(
        "x86_64",
        "12.8",
        (*_GCC_14, "cuda-nvcc-impl=12.8.93", "cuda-cudart-dev=12.8.90"),
        35_000_000,
    ),
    "cu130": Library(
        "x86_64", "13.0", (*_GCC_14, "cuda-nvcc-impl=13.0.88", "cuda-cudart-dev=13.0.96")
    ),
    "aarch64": Library(
        "aarch64",
        None,
        ("binutils_impl_linux-aarch64=2.45.1", AARCH64_SYSROOT, "gxx_impl_linux-aarch64=14.3.0"),
    ),
}


def conda_environment(prefix: Path, *packages: str) -> Path:
    """Options of micromamba may stand among the packages."""
    stamp = prefix / "packages.txt"
    if stamp.exists() and stamp.read_text() == repr(packages):
        return prefix
    micromamba = os.environ.get("MAMBA_EXE") or shutil.which("micromamba")
    if not micromamba:
        sys.exit("found no micromamba, which installs the pinned tools from conda-forge")
    shutil.rmtree(prefix, ignore_errors=True)
    # Copies, because a toolchain's files are edited below and links would share the edit.
    options = ["--quiet", "--yes", "--always-copy", "--override-channels", "--channel=conda-forge"]
    subprocess.run([micromamba, "create", *options, "--prefix", prefix, *packages], check=True)
    stamp.write_text(repr(packages))
    return prefix


def toolchain(folder: Path, name: str) -> Path:
    """Returns the directory of the programs that build the library of this name."""
    library = LIBRARIES[name]
    prefix = conda_environment(folder / f"toolchain-{name}", *library.toolchain)
    # conda's gcc gives all that it links an RPATH into its own prefix.
    (specs,) = prefix.glob(f"lib/gcc/{library.triple}/*/specs")
    specs.write_text(re.sub(r"-rpath [^\s}]+", "", specs.read_text()))
    return prefix / "bin"


def torch_headers(folder: Path) -> Path:
    unpacked = folder / f"torch-{_TORCH}"
    if not unpacked.exists():
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            wheel_for = ["--python-version=3.12", "--platform=manylinux_2_28_x86_64"]
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", *wheel_for]
            subprocess.run([*download, "--dest", temporary, f"torch=={_TORCH}"], check=True)
            with zipfile.ZipFile(next(Path(temporary).glob("*.whl"))) as wheel:
                headers = [name for name in wheel.namelist() if name.startswith("torch/include/")]
                wheel.extractall(temporary, headers)
            Path(temporary, "torch").rename(unpacked)
    return unpacked / "include"
