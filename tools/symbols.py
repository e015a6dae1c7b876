"""The content of symbols.json, which `kernels describe-api` shows."""

from __future__ import annotations

import ast
from pathlib import Path
from typing import Any


def public_symbols(package: Path) -> dict[str, Any]:
    """It reads the source, because a variant for another machine cannot be imported."""
    exported: list[str] = []
    submodules: set[str] = set()
    for node in ast.parse((package / "__init__.py").read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            exported = ast.literal_eval(node.value)
        elif isinstance(node, ast.ImportFrom) and node.module is None:
            submodules.update(alias.asname or alias.name for alias in node.names)
    # The format knows functions and layers alone, so a class counts as a function.
    functions = [{"name": name} for name in exported if name not in submodules]
    return {"schema_version": 1, "functions": functions, "layers": []}
