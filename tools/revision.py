"""Which commit a release comes from."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path
from typing import Any

from .toolchain import output_of

_RELEASED = (
    *("build.toml", "csrc", "tools", "torch-ext", "pyproject.toml"),
    *("CARD.md", "benchmarks/benchmark*.py"),
)


def source_revision(root: Path) -> dict[str, Any]:
    """In the form that metadata.json has under provenance.kernel."""
    try:
        commit = output_of("git", "-C", root, "rev-parse", "HEAD").strip()
    except subprocess.CalledProcessError as error:
        sys.exit(f"a release needs a git checkout. {error.stderr.strip()}")
    changes = output_of("git", "-C", root, "status", "--porcelain", "--", *_RELEASED)
    return {"commit": commit, "dirty": bool(changes)}
