"""Names for the types that the whole package uses."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal, Union

from torch import Tensor

Number = Union[float, Tensor]
# One mask for all parameters, or for each group a mask, None or True.
Masks = Union[Tensor, None, list[Any]]
Rounding = Literal["stochastic", "nearest"]
Params = Iterable[Any]
Closure = Callable[[], Any]
# A parameter group, and the state of one parameter.
Group = dict[str, Any]
Entry = dict[str, Any]
# Gives what an error message calls the tensor or option with a key, at an index.
Namer = Callable[[str, int], str]
