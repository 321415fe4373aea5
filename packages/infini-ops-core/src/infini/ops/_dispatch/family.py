"""Quick plans for a new shape, from what was selected for another with its tuning signature."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from infini.ops import _settings
from infini.ops._dispatch.selection import Selection
from infini.ops._errors import InfiniOpsError
from infini.ops._native import Plan, layout_class
from infini.ops._registry.runtime import Placement
from infini.ops._registry.slot import Slot
from infini.ops.declare._call import Call, Guard
from infini.ops.declare._checking import allocate


@dataclass(eq=False, repr=False)
class _Choice:
    slot: Slot
    variant: str
    is_eager_only: bool
    guards: Sequence[Guard]
    model: Plan | None  # The first that was made of it.


class Family:
    """Calls that differ in sizes and strides alone, as `PlanCache::FamilyOf` tells them.

    What one has shown of devices, dtypes, layouts and options holds for all. So for another, only
    its shapes are checked, and only its sizes are looked up.
    """

    def __init__(
        self, call: Call, placement: Placement, guards: Sequence[Guard], settings: bytes
    ) -> None:
        self._call = call._resized((), ())  # Keeps no tensor alive.
        self._placement = placement
        self.guards: list[Guard] = [(_settings.snapshot, settings), *call._guards, *guards]
        self._rankings: dict[tuple[object, ...], list[_Choice]] = {}

    def remember(self, call: Call, selection: Selection, plan: Plan) -> None:
        chosen = selection.candidate
        # Whether one that synchronizes may run depends on graph capture.
        ranking = itertools.takewhile(
            lambda choice: not choice[0].implementation.synchronizes, selection.ranking
        )
        shared = selection.is_eager_only, selection.guards_on(self._placement)
        self._rankings[_bucket_of(call)] = [
            _Choice(
                slot,
                name,
                *shared,
                plan if slot is chosen.slot and name == chosen.variant else None,
            )
            for slot, name in ranking
        ]

    def plan(self, values: tuple[Any, ...], stream: Any) -> Plan | None:
        """`None` leaves the call to the full path, which also words any error."""
        for probe, expected in self.guards:
            if probe() != expected:
                return None
        try:
            if stream is None and self._placement.is_current():
                return self._plan(values)
            with self._placement.on(stream):
                return self._plan(values)
        except (InfiniOpsError, TypeError, ValueError, IndexError, RuntimeError):
            return None

    def _plan(self, values: tuple[Any, ...]) -> Plan | None:
        model = self._call
        declaration = model.declaration
        results = declaration.infer(*values)
        arguments = values[: len(declaration.canonical)]
        for index, position in enumerate(model._returned):
            result = results[index]
            if 0 in result.shape:
                return None
            if arguments[position] is None:
                if result.layout_of is None:
                    output = self._placement.native.contiguous(result.shape, result.dtype)
                else:
                    output = allocate(result, model.device)
                arguments = (*arguments[:position], output, *arguments[position + 1 :])
            elif arguments[position].shape != tuple(result.shape):
                return None
        call = model._resized(arguments, results)
        for choice in self._rankings.get(_bucket_of(call), ()):
            if choice.is_eager_only and self._placement.is_capturing():
                return None
            candidate = choice.slot.prepare(call, choice.variant)
            if isinstance(candidate, str):
                continue
            if choice.model is not None:
                return choice.model.like(candidate.runner, arguments)
            choice.model = candidate.plan(
                call, self._placement, choice.guards, _settings.trace_calls()
            )
            return choice.model
        return None


def _bucket_of(call: Call) -> tuple[object, ...]:
    """The part of the tuning signature that varies within a family."""
    bucket: tuple[object, ...] = tuple(call.declaration.sizes(*call.arguments).items())
    for position in call._omitted:
        bucket += (layout_class(call.arguments[position]),)
    return bucket
