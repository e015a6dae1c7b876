"""The built package as a whole: its interface, its imports, and how it loads."""

import ast
import sys
from pathlib import Path

import interface
import pytest
from support import ROOT, optim, run_python


def test_public_names_and_signatures_are_pinned():
    """Programs rely on these. Names and keyword-only options may be added, and nothing else."""
    assert interface.describe(optim) == (ROOT / "tests/data/interface.txt").read_text()


def test_it_is_python_3_9_and_imports_only_torch_and_the_standard_library():
    imported = set()
    for path in Path(optim.__file__).parent.glob("*.py"):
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
