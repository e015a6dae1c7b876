"""Copies the sources to a directory that lasts, so that any checkout builds there incrementally."""

from __future__ import annotations

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .config import Config


def _copy_changes(config: Config, root: Path) -> None:
    native = {
        Path(source.path) for backend in ("cpu", "cuda") for source in config.sources(backend)
    }
    python = {path.relative_to(config.root) for path in config.python_files()}
    wanted = {Path("build.toml"), *native, *python}
    for copy in [*root.glob("csrc/**/*"), *root.glob("torch-ext/**/*")]:
        if copy.is_file() and copy.relative_to(root) not in wanted:
            copy.unlink()
    for path in wanted:
        copy, content = root / path, (config.root / path).read_bytes()
        if not copy.exists() or copy.read_bytes() != content:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)


@contextmanager
def staged(config: Config, stage: Path) -> Iterator[Config]:
    """The configuration of the copy in stage/source, which no other build touches meanwhile."""
    stage.mkdir(parents=True, exist_ok=True)
    with (stage / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _copy_changes(config, stage / "source")
        yield Config(stage / "source")
