"""Runs the tests on the variants in build/ under other versions of Python, torch and kernels."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
from typing import NamedTuple

from .config import ROOT
from .pinned import conda_environment


class Versions(NamedTuple):
    python: str
    torch: str
    kernels: str


MATRIX = (
    Versions("3.10", "2.10.0", "0.12"),
    Versions("3.12", "2.11.0", "0.19"),
    Versions("3.11", "2.13.0", "0.12"),
    Versions("3.14", "2.14.1", "0.19"),
)


def _run(versions: Versions, pytest_arguments: list[str]) -> tuple[str, bool]:
    """A row of the table, and whether the tests passed."""
    prefix = ROOT / ".cache/matrix" / "-".join(versions)
    python = conda_environment(prefix, f"python={versions.python}", "pip") / "bin/python"
    install = [str(python), "-m", "pip", "install", "--quiet", "--root-user-action=ignore"]
    pins = [f"torch=={versions.torch}", f"kernels=={versions.kernels}.*"]
    subprocess.run([*install, *pins, "-r", "requirements/test.txt"], check=True)
    subprocess.run([*install, "--no-deps", "-r", "requirements/references-no-deps.txt"], check=True)

    log = prefix.with_name(f"{prefix.name}.log")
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
    parser.add_argument("--torch", choices=[row.torch for row in MATRIX], help="this row alone")
    args, pytest_arguments = parser.parse_known_args()
    os.chdir(ROOT)
    os.environ["LOCAL_KERNELS"] = f"org/fused-optim={ROOT}"
    results = [_run(row, pytest_arguments) for row in MATRIX if args.torch in (None, row.torch)]
    print("| Python | torch | kernels | variant | result |\n" + "|---" * 5 + "|")
    print(*(row for row, _ in results), sep="\n")
    sys.exit(not all(passed for _, passed in results))


if __name__ == "__main__":
    main()
