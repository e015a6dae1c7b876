"""The code in the docs. A page's `python` blocks are one script; some are marked `gpu`."""

import ast
import re

from support import ROOT, optim


def blocks_of(page, with_gpu=False):
    blocks = re.findall(r"```python( gpu)?\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [code for needs_gpu, code in blocks if with_gpu or not needs_gpu]


def script_of(page, with_gpu=False):
    return "\n".join(blocks_of(page, with_gpu))


def recipe(page, name):
    """A function that a page defines. What only the page's other code imports is not imported."""
    nodes = ast.parse(script_of(page)).body
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    used = {n.id for own in functions for n in ast.walk(own) if isinstance(n, ast.Name)}
    imports = [
        node
        for node in nodes
        if isinstance(node, (ast.Import, ast.ImportFrom))
        and any((alias.asname or alias.name).partition(".")[0] in used for alias in node.names)
    ]
    names = {"optim": optim}
    exec(compile(ast.Module(imports + functions, []), page, "exec"), names)
    return names[name]
