"""Slot 10: Triton kernels, on any device whose backend offers a Triton runtime.

Each module here with `IMPLEMENTATIONS` holds one kernel and its launch.
"""

from __future__ import annotations

import importlib
import pkgutil

from infini.ops.plugin import Backend, Implementation, hookimpl, triton


@hookimpl
def infini_ops_backend() -> Backend:
    return triton.backend("triton")


@hookimpl
def infini_ops_implementations() -> list[Implementation]:
    names = (name for _, name, _ in pkgutil.iter_modules(__path__))
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    return [found for module in modules for found in getattr(module, "IMPLEMENTATIONS", ())]
