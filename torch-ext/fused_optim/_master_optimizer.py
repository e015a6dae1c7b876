"""Master weights, in and out: for one parameter and for whole models."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ._checkpoint_optimizer import CheckpointOptimizer
from ._rules import AVERAGE, RESIDUAL, STEP
from ._state import master, pinned, weights
from ._state.layout import Layout
from ._torch_internals import local


class MasterWeightOptimizer(CheckpointOptimizer):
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
        weights.refuse_fsdp1([param])
        if param.dtype != torch.float32 and not layout.has_residual(param):
            raise ValueError(
                f"param: expected float32, or bfloat16 with master_weights=True, got {param.dtype}"
            )
        weights.expect_settable("value", value, param)
        if layout.has_residual(param) and RESIDUAL not in self.state.get(param, {}):
            self._create_all_states(param)
        entry = self.state.get(param, {})
        # The average starts as the weight before the first step.
        self._set_weight(param, value, restarts_average=AVERAGE in entry and bool(entry[STEP] == 0))
        weights.announce_write([param])

    def master_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """`model.state_dict()`, with the exact float32 value of each master weight.

        Those whose state is offloaded are on the CPU.

        Args:
            model: the module with the parameters. Its buffers and frozen ones stay as they are.
        """
        self._refuse_while_blocked()
        masters = self._trained(lambda layout, param: layout.has_residual(param))
        return weights.state_dict_with(
            model, masters, lambda p: self._exact_weight(p, masters[p], masters[p].device_for(p))
        )

    def load_master_state_dict(self, model: torch.nn.Module, state_dict: Mapping[str, Any]) -> None:
        """`model.load_state_dict(state_dict)`, but master weights take float32 values exactly.

        Averages start again from these weights, so load an optimizer's checkpoint afterwards.

        Args:
            model: the module that holds the parameters.
            state_dict: a value for each of its keys. A bfloat16 value clears its residual.
        """
        self._refuse_while_blocked()
        masters = self._trained(lambda layout, param: layout.has_residual(param))

        def set_value(param: Tensor, value: Tensor) -> None:
            if param in masters and RESIDUAL not in self.state.get(param, {}):
                self._create_all_states(param)
            self._set_weight(param, value, restarts_average=True)

        trained = self._trained(lambda *_: True)
        weights.refuse_fsdp1(trained)
        weights.load_into(model, state_dict, trained, set_value)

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

    def _exact_weight(
        self, param: Tensor, layout: Layout, device: torch.device | None = None
    ) -> Tensor:
        pinned.wait_for_steps()
        residual = self.state.get(param, {}).get(RESIDUAL) if layout.has_residual(param) else None
        return master.exact_weight(param, residual, device)

    @torch.no_grad()
    def _create_all_states(self, wanted: Tensor) -> None:
        """torch.distributed.checkpoint expects a state for all trained parameters, or for none."""
        self._fitter.in_place(self.param_groups, self.state, self._name_tensor)
        self._make_state(lambda param: param.requires_grad or param is wanted)

    @torch.no_grad()
    def _set_weight(self, param: Tensor, value: Tensor, restarts_average: bool) -> None:
        self._prepare_to_write()
        entry = self.state.get(param, {})
        if RESIDUAL in entry and param.dtype == torch.bfloat16:
            master.split_into(local(value), param, entry[RESIDUAL])
        else:
            local(param).copy_(local(value))
        if AVERAGE in entry and restarts_average:
            local(entry[AVERAGE]).copy_(local(master.exact_weight(param, entry.get(RESIDUAL))))
