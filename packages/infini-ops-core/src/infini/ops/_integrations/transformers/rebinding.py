"""A model's own function, but with ours for some of the globals that it calls.

Rebinding them in the model's file would change other models too.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import Any


class _Globals(dict[str, Any]):
    """A module's globals as they are now, but for those that are still what we can replace."""

    def __init__(self, real: dict[str, Any], ours: dict[str, Any]) -> None:
        super().__init__(__name__=real["__name__"])
        self._real, self._pairs = real, {name: (real[name], ours[name]) for name in ours}

    def __missing__(self, name: str) -> Any:
        value = self._real[name]
        theirs, ours = self._pairs.get(name, (value, value))
        return ours if value is theirs else value


def rebound(function: Any, ours: dict[str, Any]) -> Callable[..., Any]:
    """The same code, within the same decorators."""
    scope, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        scope = _Globals(scope, ours)
    elif cells:
        cell = types.CellType(rebound(inner, ours))
        cells = tuple(cell if other == types.CellType(inner) else other for other in cells)
    twin = types.FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def names_in(forward: Any) -> dict[str, Any]:
    """The globals that it reads."""
    inner = inspect.unwrap(forward)
    if not isinstance(inner, types.FunctionType) or not inspect.isfunction(forward):
        return {}
    scope = inner.__globals__
    return {name: scope[name] for name in inner.__code__.co_names if name in scope}
