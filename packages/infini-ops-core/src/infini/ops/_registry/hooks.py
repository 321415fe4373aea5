"""The hooks that a plugin module implements."""

from __future__ import annotations

from collections.abc import Iterable

import pluggy

from infini.ops._registry.records import Backend, Implementation

PROJECT = "infini_ops"

hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


@_hookspec
def infini_ops_backend() -> Backend:  # type: ignore[empty-body]
    """Describes the backend. Called in every process, so it must import no SDK."""


@_hookspec
def infini_ops_operators() -> Iterable[object]:  # type: ignore[empty-body]
    """Lists the operators that it declares. Called in every process too."""


@_hookspec
def infini_ops_implementations() -> Iterable[Implementation]:  # type: ignore[empty-body]
    """Lists its implementations. Called when one of its devices is first used."""
