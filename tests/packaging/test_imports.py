"""The package's imports run one way."""

import ast
import graphlib

from support import ROOT

PACKAGE = ROOT / "torch-ext/fused_optim"


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            yield from (part_of(base / alias.name) for alias in node.names)


def test_no_two_parts_of_the_package_need_each_other():
    needs = {}
    for path in PACKAGE.rglob("*.py"):
        needs.setdefault(part_of(path), set()).update(set(imported_parts(path)) - {part_of(path)})
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order.index("_rules") < order.index("_optimizer") < order.index("optimizers")
