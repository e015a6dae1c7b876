# Every build generates _ops.py.
from typing import Any

ops: Any

def add_op_namespace_prefix(op_name: str) -> str: ...
