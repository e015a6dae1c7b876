"""Runs tests on an aarch64 variant under qemu-user, with an aarch64 Python and torch."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from .checks import MANYLINUX
from .config import ROOT
from .pinned import AARCH64_SYSROOT, LIBRARIES, conda_environment

_PYTHON = "3.11"
# PyPI's later releases for aarch64 are CUDA builds, with gigabytes of dependencies.
_TORCH = "2.10.0"
_PACKAGES = (f"torch=={_TORCH}", "kernels>=0.19,<0.20", "hypothesis", "numpy", "pytest-xdist")
_TESTS = ("tests/contract/test_release_1_bits.py", "tests/test_smoke.py")


def _install(prefix: Path) -> None:
    # micromamba would otherwise take this machine for one with no glibc, and run the new Python.
    os.environ["CONDA_OVERRIDE_GLIBC"] = AARCH64_SYSROOT.partition("=")[2]
    options = ("--platform=linux-aarch64", "--no-pyc")
    conda_environment(prefix, *options, f"python={_PYTHON}", "libstdcxx", AARCH64_SYSROOT)
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", f"--python={sys.executable}"]
    wheels_for = [f"--python-version={_PYTHON}", f"--python-platform=aarch64-{MANYLINUX}"]
    target = prefix / f"lib/python{_PYTHON}/site-packages"
    subprocess.run([*uv, *wheels_for, "--target", target, *_PACKAGES], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("kernel", type=Path, help="a variant, or a folder that has build/")
    args, pytest_arguments = parser.parse_known_args()
    qemu = shutil.which("qemu-aarch64") or sys.exit("found no qemu-aarch64; install qemu-user")
    prefix = ROOT / ".cache/emulated"
    _install(prefix)
    # Its glibc is the oldest that a release supports.
    sysroot = prefix / LIBRARIES["aarch64"].triple / "sysroot"
    os.environ["LOCAL_KERNELS"] = f"org/fused-optim={args.kernel.resolve()}"
    libraries = f"LD_LIBRARY_PATH={prefix / 'lib'}"  # torch expects the system to have libstdc++
    python = [qemu, "-L", str(sysroot), "-E", libraries, str(prefix / "bin/python")]
    pytest = ["-m", "pytest", "-m", "not cuda", *_TESTS, *pytest_arguments]
    sys.exit(subprocess.run([*python, *pytest], cwd=ROOT).returncode)


if __name__ == "__main__":
    main()
