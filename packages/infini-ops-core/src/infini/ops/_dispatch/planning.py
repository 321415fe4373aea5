"""Builds the plan of a call that the dispatcher has none for."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from infini.ops import _settings
from infini.ops._config import resolve_config
from infini.ops._errors import InfiniOpsError
from infini.ops._interrupts import interruptible
from infini.ops._native import Plan
from infini.ops._registry.registry import REGISTRY
from infini.ops.declare._binding import checked_items
from infini.ops.declare._call import Call
from infini.ops.declare._declaration import Declaration

if TYPE_CHECKING:
    from infini.ops._dispatch.family import Family

_untraced: Callable[..., Plan] | None = None


def planner() -> Callable[..., Plan]:
    """After a graph break Dynamo would compile the tuner. Importing it just in case takes 1 s."""
    global _untraced  # Dynamo warns of `functools.cache`.
    if "torch._dynamo.decorators" not in sys.modules:
        return _build_plan
    _untraced = _untraced or torch.compiler.disable(_build_plan)
    return _untraced


def on_stream(declaration: Declaration, device: torch.device, stream: Any) -> Any:
    try:
        return REGISTRY.platform(device).placement.on(stream)
    except InfiniOpsError as error:
        raise type(error)(f"`{declaration.name}`: {error}") from None


@interruptible
def _build_plan(
    declaration: Declaration,
    values: tuple[Any, ...],
    config: Any,
    implementation_index: Any,
    stream: Any,
    families: dict[bytes, Family],
    family_key: bytes,
) -> Plan:
    family = families.get(family_key)
    if family is not None and (plan := family.plan(values, stream)) is not None:
        return plan

    # Not loaded at import. Two threads that entered the package by different modules could jam.
    from infini.ops import tuning
    from infini.ops._dispatch.family import Family
    from infini.ops._dispatch.selection import select

    settings = _settings.snapshot()
    config = resolve_config(declaration.name, config, implementation_index)
    for position in declaration.sequences:
        if isinstance(values[position], tuple):
            checked_items(declaration, declaration.parameters[position], values[position])
    call = Call(declaration, values, config)
    platform = REGISTRY.platform(call.device)
    with on_stream(declaration, call.device, stream):
        selection = select(call, platform, config)
    if selection.missed:
        tuning._manager.misses.add(selection.missed)
    guards = selection.guards_on(platform.placement)
    plan = selection.candidate.plan(call, platform.placement, guards, _settings.trace_calls())
    if selection.ranking and not call._is_empty:
        latest = Family(call, platform.placement, selection.guards, settings)
        if family is None or family.guards != latest.guards:
            family = families[family_key] = latest
        family.remember(call, selection, plan)
    return plan
