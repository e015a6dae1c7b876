"""Adds to the Nix builder's variants in build/ what those of `make dist` have."""

from __future__ import annotations

import argparse
import shutil
import sys
from pathlib import Path

from .config import ROOT
from .variant import Platform, check_digest, read_metadata, write_descriptions

TORCH_VERSIONS = ("2.10", "2.11", "2.12", "2.13", "2.14", "2.15", "2.16")


def copy_for_each_torch(variant: Path) -> None:
    """`kernels` before 0.15 wants a directory that names torch's version."""
    for torch in TORCH_VERSIONS:
        copy = variant.with_name(f"torch{torch.replace('.', '')}-cxx11-{Platform.of(variant.name)}")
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
        copy_for_each_torch(variant)
        print(f"Completed {variant.name}")


if __name__ == "__main__":
    main()
