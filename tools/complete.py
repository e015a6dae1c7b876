"""Adds to the Nix builder's variants in build/ what those of `make dist` have."""

from __future__ import annotations

import argparse
import shutil
import sys
from pathlib import Path

from .config import ROOT
from .platforms import Platform
from .variant import check_digest, read_metadata, write_descriptions


def copy_for_old_loaders(variant: Path) -> None:
    """`kernels` before 0.15.2 wants a directory that names torch's version.

    Only the oldest torch gets one, because a copy for each makes a release thousands of files.
    """
    copy = variant.with_name(f"torch210-cxx11-{Platform.of(variant.name)}")
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(variant, copy, ignore=shutil.ignore_patterns("__pycache__"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", metavar="URL", help="the git repository, for metadata.json")
    args = parser.parse_args()
    variants = sorted(ROOT.glob("build/torch-stable-abi*")) or sys.exit("build/ has no variant")
    for variant in variants:
        check_digest(variant)
        source = {"source": args.source} if args.source else {}
        write_descriptions(variant, read_metadata(variant) | source)
        copy_for_old_loaders(variant)
        print(f"Completed {variant.name}")


if __name__ == "__main__":
    main()
