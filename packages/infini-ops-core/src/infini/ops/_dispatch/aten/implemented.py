"""Calls of an ATen overload that a backend implements."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from infini.ops import _native, _torch_probes
from infini.ops._config import TORCH_SLOT, Config
from infini.ops._dispatch.operator import Operator
from infini.ops._errors import InfiniOpsError, UnsupportedError
from infini.ops._registry.delivery import takes
from infini.ops._registry.platform import Platform
from infini.ops._registry.slot import Slot
from infini.ops.declare._binding import CONTROLS, bind
from infini.ops.declare._call import Call
from infini.ops.declare._declaration import Declaration

ONLY_TORCH = (
    "only slot 8 takes a call that is traced, autocast, needs a gradient, or has an output that "
    "overlaps an input"
)


class Planned(Operator):
    """It is not in `torch.ops.infini`: what would go there goes to torch's own operator."""

    in_torch: Callable[..., Any]  # Takes the parameters and the controls by name.

    def _autocast(self, values: tuple[Any, ...], stream: Any) -> list[Any] | None:
        tensors = self._declaration.tensors(values)
        is_on = any(_torch_probes.autocast_dtype(tensor.device.type) for _, tensor in tensors)
        return None if is_on else list(values)

    def _divert(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        declaration = self._declaration
        values = dict(zip(declaration.positions, bind(declaration, args, kwargs), strict=True))
        return self.in_torch(values, {name: kwargs[name] for name in CONTROLS if name in kwargs})


_native.call_natively(Planned)


def refuse_if_strict(config: Config, reason: str) -> None:
    if config.strict and config.implementation_index not in (None, TORCH_SLOT):
        raise UnsupportedError(
            f"slot {config.implementation_index} declines the call: {reason}; pin another slot, "
            "or turn `strict` off"
        )


def unplanned_slot(
    declaration: Declaration, values: Sequence[Any], platform: Platform, config: Config
) -> Slot | None:
    """The pinned or default one for an overload without plans, if it takes the call."""
    pin, call = config.implementation_index, None
    slots = platform.defaults(declaration.name)
    if pin is not None:
        slots = [platform.slot(declaration.name, pin)]
    for slot in slots if pin != TORCH_SLOT else ():
        if slot.implementation.declines and call is None:
            with contextlib.suppress(InfiniOpsError):  # It has no tensor.
                call = Call(declaration, values, config)
        if not (reason := call and slot.declines(call)):
            return slot
        if pin is not None:
            refuse_if_strict(config, reason)
            message = f"`{declaration.name}`: slot {pin} declines the call; slot 8 takes it"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return None


def run_unplanned(slot: Slot, values: Sequence[Any], outputs: int) -> Any:
    run = slot.implementation.run
    assert run is not None
    made = run(*values, *[None] * (0 if takes(run, len(values)) else outputs))
    if not isinstance(made, (torch.Tensor, tuple, list)):
        raise TypeError(f"slot {slot.index} must return its result, since it gets no output")
    return made
