"""Gives the package the name `fused_optim`, under whatever name it was loaded.

`kernels` names a module after its build. A pickle or a config that stored that name would open with
no other build.
"""

from __future__ import annotations

import copyreg
import sys
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

NAME = "fused_optim"


def _public(module: ModuleType, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each public class and function, after the path of its module, such as ".compat"."""
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, ModuleType):
            yield from _public(value, f"{path}.{name}")
        else:
            yield path, value


def _new_optimizer(build: str, path: str, name: str) -> Any:
    """Of the build that pickled it, if that is loaded. Pickles hold this name and signature."""
    module = sys.modules.get(build + path) or sys.modules[NAME + path]
    cls = getattr(module, name)
    return cls.__new__(cls)


def _reduce(build: str, path: str, optimizer: Any) -> tuple[Any, ...]:
    """pickle stores a class only by a name that leads back to it, and `NAME` leads elsewhere."""
    new = getattr(sys.modules.get(NAME), _new_optimizer.__name__, _new_optimizer)
    return new, (build, path, type(optimizer).__name__), optimizer.__getstate__()


def _alias_submodules(build: str) -> None:
    """Otherwise `import fused_optim.compat` would run that file again, and make other classes."""
    for name, module in sys.modules.copy().items():
        if name.startswith(f"{build}."):
            alias = NAME + name.removeprefix(build)
            sys.modules[alias] = module
            # Objects of private classes get pickled too, such as what `for_trainer` returns.
            for value in vars(module).values():
                if isinstance(value, type) and value.__module__ == name:
                    value.__module__ = alias


def claim(build: str) -> None:
    """`build` is the package's name in `sys.modules`. The first one in a process gets `NAME`."""
    package = sys.modules[build]
    if sys.modules.setdefault(NAME, package) is not package:
        for path, value in _public(package):
            if isinstance(value, type):
                copyreg.pickle(value, partial(_reduce, build, path))
        return
    _alias_submodules(build)
    _new_optimizer.__module__ = NAME
    for path, value in _public(package):
        statics = [own.__func__ for own in vars(value).values() if isinstance(own, staticmethod)]
        for own in (value, *statics):
            own.__module__ = NAME + path
