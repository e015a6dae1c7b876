"""The package's public names and signatures. `python tests/interface.py` prints them."""

import inspect
import math

import torch


def _signature(value):
    if not callable(value):
        return ""
    empty = inspect.Parameter.empty
    parameters = [p.replace(annotation=empty) for p in inspect.signature(value).parameters.values()]
    # The repr of a class does not parse, and names the build.
    parameters = [
        p.replace(default=p.default.__name__)
        if p.default is not empty and inspect.isclass(p.default)
        else p
        for p in parameters
    ]
    return str(inspect.Signature(parameters))


def describe(module, prefix=""):
    lines = []
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if inspect.ismodule(value):
            lines.append(describe(value, f"{name}."))
            continue
        lines.append(f"{prefix}{name}{_signature(value)}\n")
        for member in dir(value) if inspect.isclass(value) else ():
            own = getattr(value, member)
            is_torchs = own is getattr(torch.optim.Optimizer, member, None)
            if not member.startswith("_") and not is_torchs:
                lines.append(f"{prefix}{name}.{member}{_signature(own)}\n")
    return "".join(lines)


def parse(text):
    """For each name its parameters, or None if it is a property."""
    found = {}
    for line in text.splitlines():
        name, bracket, rest = line.partition("(")
        names = {"inf": math.inf}
        exec(f"def function({rest or ')'}: pass", names)
        parameters = inspect.signature(names["function"]).parameters.values()
        found[name] = [(p.name, p.kind, p.default) for p in parameters] if bracket else None
    return found


if __name__ == "__main__":
    from support import optim

    print(describe(optim), end="")
