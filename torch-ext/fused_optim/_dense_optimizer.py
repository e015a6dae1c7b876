"""What the optimizers that step every element share: master weights and the weights' average."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from . import _dtensor
from ._optimizer import FusedOptimizer, evaluate
from ._rules import AVERAGE, RESIDUAL, STEP
from ._state import master, weights
from ._state.fitting import has_own_state
from ._state.layout import Layout
from ._torch_internals import local
from ._types import Closure, Number

# help() is all that a user of `get_kernel` has at hand, so every class lists these after its own.
_SHARED_ARGUMENTS = """
maximize: ascend instead of descending.
max_grad_norm: clip to this global norm, without rewriting the gradients.
skip_nonfinite: skip a step whose gradient norm is inf or NaN.
rounding: "stochastic" rounds every bfloat16 store without bias.
master_weights: keep bfloat16 weights exact as float32, with a 16-bit residual.
state_dtype: torch.float32, torch.bfloat16 or torch.int8; by default the parameter's.
seed: of the rounding noise.
ema_decay: keep an average of the weights, for `ema_weights` and `ema_state_dict`.
fused: let the kernel unscale and skip for GradScaler, which then does not wait for the GPU.
foreach, capturable: accepted as in torch. The kernels run either way.
"""


class DenseOptimizer(FusedOptimizer):
    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__doc__ and cls.__module__.startswith(f"{__package__}."):
            cls.__doc__ = inspect.cleandoc(cls.__doc__) + textwrap.indent(_SHARED_ARGUMENTS, "    ")

    def step(self, closure: Closure | None = None, *, grad_norm: Number | None = None) -> Any:
        """Steps every parameter that has a gradient, and returns the closure's loss.

        Args:
            closure: computes the loss and the gradients first.
            grad_norm: the norm of the unscaled gradients for `max_grad_norm` and `skip_nonfinite`,
                if several optimizers or ranks are to share one. By default it is measured.
        """
        loss = evaluate(closure)
        self._take_step(None, grad_norm)
        return loss

    def master_weight(self, param: Tensor) -> Tensor:
        """A float32 copy of `param`, exact if it is bfloat16 with `master_weights=True`.

        Args:
            param: a parameter of this optimizer.
        """
        self._refuse_while_blocked()
        return self._exact_weight(param, self._layout_of(param))

    def set_master_weight(self, param: Tensor, value: Tensor) -> None:
        """Sets `param` to a float32 value without loss. Its moments stay as they are.

        Args:
            param: a parameter of this optimizer that is float32, or has a master weight.
            value: a tensor of the same shape.
        """
        self._refuse_while_blocked()
        layout = self._layout_of(param)
        if param.dtype != torch.float32 and not layout.has_residual(param):
            raise ValueError(
                f"param: expected float32, or bfloat16 with master_weights=True, got {param.dtype}"
            )
        weights.expect_settable("value", value, param)
        if layout.has_residual(param) and RESIDUAL not in self.state.get(param, {}):
            self._create_all_states(param)
        self._set_weight(param, value)

    def master_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """`model.state_dict()`, with the exact float32 value of each master weight.

        Args:
            model: the module with the parameters. Its buffers and frozen ones stay as they are.
        """
        self._refuse_while_blocked()
        masters = self._trained(lambda layout, param: layout.has_residual(param))
        return weights.state_dict_with(model, masters, lambda p: self._exact_weight(p, masters[p]))

    def load_master_state_dict(self, model: torch.nn.Module, state_dict: Mapping[str, Any]) -> None:
        """`model.load_state_dict(state_dict)`, but master weights take float32 values exactly.

        Args:
            model: the module that holds the parameters.
            state_dict: a value for each of its keys. A bfloat16 value clears its residual.
        """
        self._refuse_while_blocked()
        masters = self._trained(lambda layout, param: layout.has_residual(param))

        def set_value(param: Tensor, value: Tensor) -> None:
            if param in masters and RESIDUAL not in self.state.get(param, {}):
                self._create_all_states(param)
            self._set_weight(param, value)

        weights.load_into(model, state_dict, self._trained(lambda *_: True), set_value)

    def ema_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """`model.state_dict()`, with a float32 copy of each average that `ema_decay` keeps.

        Args:
            model: the module with the parameters. Its buffers and frozen ones stay as they are.
        """
        averaged = self._averaged()

        def average_of(param: Tensor) -> Tensor:
            average = self.state.get(param, {}).get(AVERAGE)
            if average is None:
                return self._exact_weight(param, averaged[param])
            return _dtensor.like(param, local(average).clone())

        return weights.state_dict_with(model, averaged, average_of)

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Inside, the parameters hold their averages. Afterwards they have their own bits again.

        It keeps a copy of those parameters meanwhile, and refuses a step.
        """
        entries = {param: self.state.get(param, {}) for param in self._averaged()}
        averages = {param: entry[AVERAGE] for param, entry in entries.items() if AVERAGE in entry}
        for param, average in averages.items():
            weights.expect_settable(AVERAGE, average, param)
        outer = self._record["refusal"]
        try:
            self._record["refusal"] = "the parameters hold their averages inside ema_weights()"
            with weights.holding(averages):
                yield
        finally:
            self._record["refusal"] = outer

    def _layouts(self) -> dict[Tensor, Layout]:
        layouts = [Layout(self._rule, group) for group in self.param_groups]
        return {p: own for own, group in zip(layouts, self.param_groups) for p in group["params"]}

    def _layout_of(self, param: Tensor) -> Layout:
        for group in self.param_groups:
            if any(param is member for member in group["params"]):
                return Layout(self._rule, group)
        raise ValueError("param: expected a parameter of this optimizer, got another tensor")

    def _trained(self, condition: Any) -> dict[Tensor, Layout]:
        """The parameters that are not frozen, or have been stepped, and meet the condition."""
        return {
            param: layout
            for param, layout in self._layouts().items()
            if (param.requires_grad or self.state.get(param)) and condition(layout, param)
        }

    def _averaged(self) -> dict[Tensor, Layout]:
        averaged = self._trained(
            lambda layout, param: layout.averages or AVERAGE in self.state.get(param, {})
        )
        if not averaged:
            raise ValueError("there is no average of the weights: set ema_decay")
        return averaged

    def _exact_weight(self, param: Tensor, layout: Layout) -> Tensor:
        residual = self.state.get(param, {}).get(RESIDUAL) if layout.has_residual(param) else None
        return master.exact_weight(param, residual)

    @torch.no_grad()
    def _create_all_states(self, wanted: Tensor) -> None:
        """torch.distributed.checkpoint expects a state for all trained parameters, or for none."""
        self._fitter.in_place(self.param_groups, self.state, self._name_tensor)
        for param, layout in self._layouts().items():
            entry = self.state.get(param, {})
            if (param.requires_grad or param is wanted) and not has_own_state(entry, self._rule):
                self.state[param] = {**entry, **layout.create(param)}

    @torch.no_grad()
    def _set_weight(self, param: Tensor, value: Tensor) -> None:
        entry = self.state.get(param, {})
        if RESIDUAL in entry and param.dtype == torch.bfloat16:
            master.split_into(local(value), param, entry[RESIDUAL])
        else:
            local(param).copy_(local(value))
        increment_version(param)
        # The average starts as the weight before the first step.
        if AVERAGE in entry and entry[STEP] == 0:
            local(entry[AVERAGE]).copy_(local(master.exact_weight(param, entry.get(RESIDUAL))))
