"""The library's entry points, which csrc/host/entry_points.cpp describes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from ._ops import ops
from ._torch_internals import torch_facts

_Signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)


def _entry_point(name: str) -> Callable[..., Any]:
    function = _Signature(ops.entry_point(name))
    return lambda *arguments: function(arguments)


DECLARED = _entry_point("start")(torch_facts())

step = _entry_point("step")
state_dtypes = _entry_point("state_dtypes")
norm = _entry_point("norm")
check_group = _entry_point("check_group")
convert_blocks = _entry_point("convert_blocks")
move_matrices = _entry_point("move_matrices")
multiply_symmetric = _entry_point("multiply_symmetric")
pin = _entry_point("pin")
unpin = _entry_point("unpin")
cpu_instruction_set = _entry_point("cpu_instruction_set")
