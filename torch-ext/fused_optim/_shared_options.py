"""The keywords that every class takes as `**options`."""

import inspect
from typing import Any, NamedTuple, Optional, Union

import torch

from ._types import Rounding


class _Shared(NamedTuple):
    annotation: Any
    default: Any
    meaning: str


_SHARED = {
    "maximize": _Shared(bool, False, "ascend instead of descending"),
    "max_grad_norm": _Shared(
        Optional[float], None, "clip to this global norm; .grad stays as it is"
    ),
    "skip_nonfinite": _Shared(bool, False, "skip a step whose gradient norm is inf or NaN"),
    "rounding": _Shared(Optional[Rounding], None, 'of 16-bit stores; by default "stochastic"'),
    "master_weights": _Shared(bool, False, "keep bfloat16 weights exact, with a 16-bit residual"),
    "state_dtype": _Shared(Union[torch.dtype, str, None], None, "float32, bfloat16 or int8"),
    "seed": _Shared(int, 0, "of the rounding noise"),
    "ema_decay": _Shared(
        Optional[float], None, "keep an average of the weights; see `ema_weights`"
    ),
    "ema_warmup": _Shared(bool, True, "let that decay rise, so that the average forgets its start"),
    "offload": _Shared(bool, False, "keep the state of GPU parameters in pinned host memory"),
    "offload_gradients": _Shared(bool, False, "keep their gradients there too"),
    "fused": _Shared(Optional[bool], None, "unscale and skip for GradScaler, without waiting"),
    "foreach": _Shared(Optional[bool], None, "accepted as in torch; the kernels run either way"),
    "capturable": _Shared(bool, False, "accepted likewise"),
}


def with_defaults(cls: type, options: dict[str, Any]) -> dict[str, Any]:
    for key in options.keys() - _SHARED:
        raise TypeError(f"{cls.__name__}() got an unexpected keyword argument {key!r}")
    return {key: options.get(key, shared.default) for key, shared in _SHARED.items()}


def spell_out(cls: Any) -> None:
    """help() and the tools that build from a config read the signature and the docstring."""
    signature = inspect.signature(cls.__init__)
    *own, last = signature.parameters.values()
    if last.kind != last.VAR_KEYWORD:
        return
    own += [
        inspect.Parameter(
            key, last.KEYWORD_ONLY, default=shared.default, annotation=shared.annotation
        )
        for key, shared in _SHARED.items()
        if key not in signature.parameters
    ]
    cls.__init__.__signature__ = signature.replace(parameters=own)
    lines = [f"\n    {key}: {shared.meaning}." for key, shared in _SHARED.items()]
    cls.__doc__ = inspect.cleandoc(cls.__doc__ or "") + "".join(lines)
