"""An optimizer's weights in float32, in and out: master weights and averages."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _dtensor
from .._rules import AVERAGE, RESIDUAL, STEP
from .._torch_internals import local
from . import master, models, pinned
from .fitting import Fitter
from .schema import Schema
from .storage import address_of


class Weights:
    def __init__(self, fitter: Fitter) -> None:
        self._fitter, self._state = fitter, fitter.state
        pinned.wait_for_steps()

    def exact(self, param: Tensor, schema: Schema | None = None) -> Tensor:
        """Given its schema, the copy is where its state is."""
        device = schema.device_for(param) if schema else None
        has_residual = (schema or self._fitter.schema_of(param)).has_residual(param)
        residual = self._state.get(param, {}).get(RESIDUAL) if has_residual else None
        return master.exact_weight(param, residual, device)

    def set_exactly(self, param: Tensor, value: Tensor) -> None:
        schema = self._fitter.schema_of(param)
        models.refuse_fsdp1([param])
        if param.dtype != torch.float32 and not schema.has_residual(param):
            raise ValueError(
                f"param: expected float32, or bfloat16 with master_weights=True, got {param.dtype}"
            )
        models.expect_settable("value", value, param)
        self._set(param, schema, value, restarts=False)
        models.announce_write([param])

    def export_masters(self, model: nn.Module) -> dict[str, Any]:
        masters = self._trained(Schema.has_residual)
        return models.state_dict_with(model, masters, lambda p: self.exact(p, masters[p]))

    def load(self, model: nn.Module, state_dict: Mapping[str, Any]) -> None:
        trained = self._trained(lambda *_: True)
        models.refuse_fsdp1(trained)
        models.load_into(model, state_dict, trained, lambda p, v: self._set(p, trained[p], v, True))

    def export_averages(self, model: nn.Module) -> dict[str, Any]:
        averaged, averages = self.averaged(), self.averages()

        def average_of(param: Tensor) -> Tensor:
            if param not in averages:
                return self.exact(param, averaged[param])
            return _dtensor.like(param, local(averages[param]).clone())

        exported = models.state_dict_with(model, averaged, average_of)
        # They may be the averages' own, which `ema_weights` is about to overwrite.
        buffers = {address_of(buffer) for buffer in model.buffers()} - {0}
        for key, value in exported.items():
            if isinstance(value, Tensor) and address_of(value) in buffers:
                exported[key] = value.clone()
        return exported

    def averaged(self) -> dict[Tensor, Schema]:
        found = self._trained(lambda own, p: own.averages or AVERAGE in self._state.get(p, {}))
        if not found:
            raise ValueError("there is no average of the weights: set ema_decay")
        models.refuse_fsdp1(found)
        return found

    def averages(self) -> dict[Tensor, Tensor]:
        entries = {param: self._state.get(param, {}) for param in self.averaged()}
        return {param: entry[AVERAGE] for param, entry in entries.items() if AVERAGE in entry}

    def _trained(self, condition: Callable[[Schema, Tensor], bool]) -> dict[Tensor, Schema]:
        """The parameters that are not frozen, or have been stepped, and meet the condition."""
        return {
            param: schema
            for _, param, _, schema in self._fitter.members()
            if (param.requires_grad or self._state.get(param)) and condition(schema, param)
        }

    @torch.no_grad()
    def _set(self, param: Tensor, schema: Schema, value: Tensor, restarts: bool) -> None:
        if schema.has_residual(param) and RESIDUAL not in self._state.get(param, {}):
            # torch.distributed.checkpoint expects a state for all trained parameters, or for none.
            self._fitter.in_place()
            self._fitter.make(lambda other: other.requires_grad or other is param)
        entry = self._state.get(param, {})
        master.set_weight(param, entry.get(RESIDUAL), local(value))
        # Before the first step, the states that start as the weight have not started yet.
        for state in schema.rule.states:
            if state.start is None and state.key in entry and (restarts or entry[STEP] == 0):
                local(entry[state.key]).copy_(schema.first_value(state, param, entry))
