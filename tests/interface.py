"""The package's public names and signatures, as text."""

import inspect

import torch


def describe(module, prefix=""):
    lines = []
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if inspect.ismodule(value):
            lines.append(describe(value, f"{name}."))
            continue
        lines.append(f"{prefix}{name}{inspect.signature(value)}\n")
        for member in dir(value) if inspect.isclass(value) else ():
            own = getattr(value, member)
            if not member.startswith("_") and own is not getattr(
                torch.optim.Optimizer, member, None
            ):
                signature = inspect.signature(own) if callable(own) else ""
                lines.append(f"{prefix}{name}.{member}{signature}\n")
    return "".join(lines)
