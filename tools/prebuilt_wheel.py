"""Packs variants of one source for one machine into a wheel, with their Python once."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.wheel import WheelBuilder

from .checks import MANYLINUX
from .config import Config
from .platforms import Platform
from .variant import read_metadata, variant_files

# The oldest Python that pyproject.toml allows.
_PYTHON_TAG = "cp310-abi3"


class _Builder(WheelBuilder):
    """Takes its files as they are, where pyproject.toml's hook would compile them."""

    def __init__(self, root: Path, files: dict[str, str], tag: str) -> None:
        super().__init__(str(root))
        self._given = {"force_include": files, "tag": tag, "pure_python": False}

    def get_build_hooks(self, directory: str) -> dict[str, Any]:
        return {}

    def get_default_build_data(self) -> dict[str, Any]:
        return super().get_default_build_data() | self._given


def _describe_library(config: Config, variant: Path) -> dict[str, Any]:
    """What wheel_ops.py chooses by, and what a user may want to look up."""
    metadata, cuda = read_metadata(variant), Platform.of(variant.name).cuda
    return {
        "id": metadata["id"],
        "torch": "{}.{}".format(*config.stable_abi(metadata["backend"]["type"])),
        "cuda": "{}.{}".format(*cuda) if cuda else None,
        "archs": metadata["backend"].get("archs", []),
        "provenance": metadata.get("provenance"),
    }


def write_wheel(config: Config, variants: list[Path], folder: Path) -> Path:
    (machine,) = {Platform.of(variant.name).system.platform for variant in variants}
    tag = f"{_PYTHON_TAG}-{MANYLINUX}_{machine}"
    # One of another version would be caught by the same pattern when it is installed or uploaded.
    for older in folder.glob(f"{config.module}-*-{tag}.whl"):
        older.unlink()

    files = {
        path.relative_to(variant).as_posix(): path
        for variant in variants
        for path in variant_files(variant)
        if path.name != "symbols.json"
    }
    files["_ops.py"] = Path(__file__).with_name("wheel_ops.py")
    libraries = [_describe_library(config, variant) for variant in variants]
    with tempfile.TemporaryDirectory() as temporary:
        files["metadata.json"] = Path(temporary, "metadata.json")
        files["metadata.json"].write_text(json.dumps({"libraries": libraries}, indent=2) + "\n")
        included = {
            str(path.resolve()): f"{config.module}/{name}" for name, path in sorted(files.items())
        }
        builder = _Builder(config.root, included, tag)
        (wheel,) = builder.build(directory=str(folder), versions=["standard"])
    return Path(wheel)
