"""build.toml, the one list of sources and flags."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Source:
    path: str
    flags: tuple[str, ...]
    own_capabilities: tuple[str, ...]  # such as 9.0a, if it compiles for no others


class Config:
    def __init__(self, root: Path = ROOT) -> None:
        self.root = root
        self._toml: dict[str, Any] = tomllib.loads((root / "build.toml").read_text())
        general = self._toml["general"]
        self.name: str = general["name"]
        self.version: int = general["version"]
        self.license: str = general["license"]
        self.repo_id: str = general["hub"]["repo-id"]
        self.urls = {key: general[key] for key in ("source", "upstream") if key in general}
        self.module = self.name.replace("-", "_")
        self.package = root / "torch-ext" / self.module
        self.capabilities: list[str] = self._toml["kernel"]["cuda"]["cuda-capabilities"]

    def stable_abi(self, backend: str) -> tuple[int, int]:
        major, minor = self._toml["torch"]["stable-abi"][backend].split(".")
        return int(major), int(minor)

    def sources(self, backend: str) -> list[Source]:
        """Headers included."""
        kernels = [k for k in self._toml["kernel"].values() if k["backend"] == backend]
        return [
            Source(
                path,
                tuple(section.get("cuda-flags" if path.endswith(".cu") else "cxx-flags", ())),
                tuple(c for c in section.get("cuda-capabilities", ()) if c.endswith("a")),
            )
            for section in [self._toml["torch"], *kernels]
            for path in section["src"]
        ]

    def python_files(self) -> list[Path]:
        extensions = self._toml["torch"]["pyext"]
        files = (path for ext in extensions for path in self.package.rglob(f"*.{ext}"))
        return sorted(path for path in files if path.name != "_ops.py")
