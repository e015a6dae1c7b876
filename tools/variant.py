"""A variant's directory: the package, its library, symbols.json and metadata.json."""

from __future__ import annotations

import base64
import hashlib
import json
import shutil
import sys
from pathlib import Path
from typing import Any

from .config import Config
from .symbols import public_symbols
from .toolchain import Target

# Older releases ask the Hub for a model, and cannot see a repository of the type `kernel`.
OLDEST_KERNELS = "0.14.0"

_OPS_PY = """from pathlib import Path

import torch

ops = torch.ops.{name}
# A second copy of this build must not register the same ops again.
if not hasattr(ops, "grad_norm"):
    torch.ops.load_library(str(Path(__file__).with_name("{name}.abi3.so")))


def add_op_namespace_prefix(op_name: str) -> str:
    return f"{name}::{{op_name}}"
"""


def stable_name(config: Config, target: Target) -> str:
    major, minor = config.stable_abi(target.backend)
    return f"torch-stable-abi{major}{minor}-{target.platform}"


def variant_files(variant: Path) -> list[Path]:
    files = (path for path in variant.rglob("*") if path.is_file())
    return sorted(path for path in files if "__pycache__" not in path.parts)


def file_digests(variant: Path) -> dict[str, str]:
    hashed = {path.relative_to(variant).as_posix(): path for path in variant_files(variant)}
    return {
        name: base64.b64encode(hashlib.sha256(path.read_bytes()).digest()).decode()
        for name, path in hashed.items()
        if name not in ("metadata.json", "metadata.json.sigstore")
    }


def read_metadata(variant: Path) -> dict[str, Any]:
    return dict(json.loads((variant / "metadata.json").read_text()))


def check_digest(variant: Path) -> None:
    try:
        recorded, actual = read_metadata(variant)["digest"]["files"], file_digests(variant)
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"{variant.name}: expected a metadata.json with a digest ({error!r})")
    if wrong := [
        name for name in sorted(recorded | actual) if recorded.get(name) != actual.get(name)
    ]:
        sys.exit(f"{variant.name}: the digest does not match {', '.join(wrong)}; build it again")


def write_descriptions(variant: Path, metadata: dict[str, Any]) -> None:
    """Writes symbols.json, and then metadata.json with the digest of all the other files."""
    (variant / "symbols.json").write_text(json.dumps(public_symbols(variant), indent=2) + "\n")
    digest = {"algorithm": "sha256", "files": file_digests(variant)}
    metadata = {**metadata, "kernels-minver": OLDEST_KERNELS, "digest": digest}
    (variant / "metadata.json").write_text(json.dumps(metadata, indent=2) + "\n")


def variants_in(build: Path) -> list[Path]:
    return sorted(path for path in build.glob("torch*") if path.is_dir())


def write_variant(
    config: Config, target: Target, name: str, library: Path, variant: Path, **more_metadata: Any
) -> None:
    # New files, never rewritten ones: a running process may have the old library mapped.
    shutil.rmtree(variant, ignore_errors=True)
    for source in config.python_files():
        copy = variant / source.relative_to(config.package)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    shutil.copy(library, variant / f"{name}.abi3.so")
    (variant / "_ops.py").write_text(_OPS_PY.format(name=name))

    backend: dict[str, Any] = {"type": "cuda" if target.cuda else "cpu"}
    if target.capabilities:
        backend["archs"] = sorted(target.capabilities)
    metadata = {
        "name": config.name,
        "id": name,
        "version": config.version,
        "license": config.license,
        **config.urls,
        "python-depends": [],
        "kernel-depends": [],
        "backend": backend,
        **more_metadata,
    }
    write_descriptions(variant, metadata)
