"""The built package as a whole: its interface, its imports, and how it loads."""

import ast
import functools
import inspect
import re
import sys
from pathlib import Path

import interface
import pytest
import torch
from support import ROOT, optim, run_python


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/data/interface_*.txt")), ids=lambda p: p.stem
)
def test_every_call_that_a_release_accepts_still_binds(path):
    """Names and keyword-only options may be added. CHANGELOG.md names what else has changed."""
    current = interface.parse(interface.describe(optim))
    is_before_3 = int(path.stem.rpartition("_")[2]) < 3
    changed = {"rounding": None, "max_param_grad_norm": ...} if is_before_3 else {}
    for name, released in interface.parse(path.read_text()).items():
        if name.endswith(".zero_grad"):  # torch's own now
            continue
        assert name in current
        if released is None:
            assert current[name] is None
            continue
        released = [(key, kind, changed.get(key, default)) for key, kind, default in released]
        assert all(parameter in current[name] for parameter in released)
        positional = [p for p in released if p[1] < inspect.Parameter.KEYWORD_ONLY]
        assert current[name][: len(positional)] == positional
        for _, kind, default in (p for p in current[name] if p not in released):
            assert kind == inspect.Parameter.KEYWORD_ONLY or not released[1:]
            assert default != inspect.Parameter.empty


def test_every_public_name_has_a_docstring_with_its_arguments():
    for name, parameters in interface.parse(interface.describe(optim)).items():
        text = inspect.getdoc(functools.reduce(getattr, name.split("."), optim))
        assert text, name
        for key, *_ in parameters or ():
            assert key == "self" or re.search(rf"\b{key}\b", text), f"{name}: {key}"


def test_private_names_of_torch_stay_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)|\._(spec|local_tensor|cdata|version)\b")
    sources = Path(optim.__file__).parent.rglob("*.py")
    found = {path.name for path in sources if private.search(path.read_text())}
    assert found == {"_torch_internals.py", "_ops.py"}  # the builder writes the second


def test_it_is_python_3_9_and_imports_only_torch_and_the_standard_library():
    imported = set()
    for path in Path(optim.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 9))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module)
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names == {"torch"}


@pytest.mark.slow
def test_loading_and_stepping_warn_of_nothing_and_start_no_compiler():
    script = """
import sys, torch, kernels
weight = torch.ones(3)
weight.grad = torch.ones(3)
kernels.get_kernel("org/fused-optim", version=1).AdamW([weight]).step()
assert not {"torch._dynamo", "torch.utils.cpp_extension"} & set(sys.modules)
"""
    assert run_python("-c", script).stderr == ""


@pytest.mark.slow
@pytest.mark.skipif(
    torch.__version__ < "2.14", reason="this torch has no shim for Python's tensors"
)
def test_a_torch_newer_than_the_tested_ones_is_served_through_its_shim(device):
    script = """
import sys, torch, pytest
real = torch.__version__
torch.__version__ = "2.99.0" + "".join(real.partition("+")[1:])
import support
assert support.private_module("_torch_internals").torch_facts().layout is None
torch.__version__ = real
sys.exit(pytest.main(sys.argv[1:]))
"""
    names = ["contract/test_live_state", "contract/test_tensors", "rules/test_function_refusals"]
    marks = f"not (slow or large) and {'cuda' if device == 'cuda' else 'not cuda'}"
    run_python("-c", script, "-m", marks, *(f"tests/{name}.py" for name in names))


def public_callables():
    for module in (optim, optim.compat):
        for member in filter(callable, (getattr(module, name) for name in module.__all__)):
            methods = inspect.getmembers(member, inspect.isfunction) * inspect.isclass(member)
            yield member
            yield from (
                f for name, f in methods if name[0] != "_" and optim.__name__ in f.__module__
            )


@pytest.mark.parametrize("member", dict.fromkeys(public_callables()), ids=lambda f: f.__qualname__)
def test_help_describes_every_argument(member):
    described = re.findall(r"(?m)^\s+([\w, *]+): ", member.__doc__)
    names = set(re.findall(r"\w+", " ".join(described)))
    assert set(inspect.signature(member).parameters) - {"self"} <= names
