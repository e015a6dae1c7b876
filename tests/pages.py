"""The code in the docs. A page's `python` blocks are one script; fragments are marked `py`."""

import ast
import re

from support import ROOT, optim


def script_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


def recipe(page, name):
    """A function that a page defines."""
    definitions = ast.Import, ast.ImportFrom, ast.FunctionDef
    body = [node for node in ast.parse(script_of(page)).body if isinstance(node, definitions)]
    names = {"optim": optim}
    exec(compile(ast.Module(body, []), page, "exec"), names)
    return names[name]
