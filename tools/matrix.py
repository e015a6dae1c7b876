"""Runs the tests on the variants in build/ under other versions of Python, torch and kernels."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from .config import ROOT
from .pinned import conda_environment


class Versions(NamedTuple):
    python: str
    torch: str
    kernels: str


# Every minor version of torch and of kernels that the docs claim has a row.
MATRIX = (
    Versions("3.10", "2.10.0", "0.14.0"),
    Versions("3.12", "2.11.0", "0.19.3"),
    Versions("3.13", "2.12.1", "0.15.2"),
    Versions("3.11", "2.13.0", "0.16.2"),
    Versions("3.14", "2.14.1", "0.17.3"),
    Versions("3.12", "2.15.0", "0.18.3"),
    Versions("3.14", "2.16.0", "0.19.3"),
)
_FOLDER = ROOT / ".cache/matrix"


def install(versions: Versions) -> Path:
    """Returns the Python of the row's environment."""
    prefix = conda_environment(_FOLDER / "-".join(versions), f"python={versions.python}")
    python = prefix / "bin/python"
    # uv links files from its cache, so the rows share their gigabytes of CUDA libraries.
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", f"--python={python}"]
    pins = [f"torch=={versions.torch}", f"kernels=={versions.kernels}"]
    subprocess.run([*uv, *pins, "-r", "requirements/test.txt"], check=True)
    subprocess.run([*uv, "--no-deps", "-r", "requirements/references-no-deps.txt"], check=True)
    return python


def _run(versions: Versions, pytest_arguments: list[str]) -> tuple[str, bool]:
    """A row of the table, and whether the tests passed."""
    python, log = install(versions), _FOLDER / f"{'-'.join(versions)}.log"
    print(f"Testing with torch {versions.torch}; see {log.relative_to(ROOT)}", flush=True)
    pytest = ["-m", "pytest", "-n", "auto", "-m", "not (callers or large or packaging)"]
    with log.open("w") as output:
        failed = subprocess.run([python, *pytest, *pytest_arguments], stdout=output).returncode
    text = log.read_text()
    loaded = re.search("^testing: (.*)", text, re.MULTILINE)
    if not loaded:
        return f"| {' | '.join(versions)} | | did not load |", False
    return f"| {loaded[1]} | {text.splitlines()[-1].strip('= ')} |", not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    every = [row.torch for row in MATRIX]
    parser.add_argument("--torch", nargs="+", choices=every, default=every, help="these rows alone")
    args, pytest_arguments = parser.parse_known_args()
    os.chdir(ROOT)
    os.environ["LOCAL_KERNELS"] = f"org/fused-optim={ROOT}"
    results = [_run(row, pytest_arguments) for row in MATRIX if row.torch in args.torch]
    print("| Python | torch | kernels | variant | result |\n" + "|---" * 5 + "|")
    print(*(row for row, _ in results), sep="\n")
    sys.exit(not all(passed for _, passed in results))


if __name__ == "__main__":
    main()
