"""Slot 8: PyTorch's own kernels. It serves any device and takes every valid call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from infini.ops._backends.pytorch import pointwise, products, transformer
from infini.ops._operators import DECLARATIONS
from infini.ops._torch_probes import without_autocast
from infini.ops.plugin import Backend, Call, Implementation, hookimpl

# Each returns a direct route for the call, or `None` to leave it to the reference.
_ROUTES = pointwise.ROUTES | products.ROUTES | transformer.ROUTES


def _prepare(call: Call, variant: str) -> Callable[..., Any]:
    route = _ROUTES.get(call.operator)
    if route and (run := route(call)):
        return run
    declaration, written = DECLARATIONS[call.operator], call._written

    def run_reference(*arguments: Any) -> None:
        with without_autocast():
            results = declaration.reference(*arguments)
        for position, result in zip(written, results, strict=True):
            arguments[position].copy_(result)

    return run_reference


@hookimpl
def infini_ops_backend() -> Backend:
    return Backend("torch", str(torch.__version__), None, hardware_tested=True)


@hookimpl
def infini_ops_implementations() -> list[Implementation]:
    return [
        Implementation(name, 8, prepare=_prepare, name="eager", schema_version=d.schema_version)
        for name, d in DECLARATIONS.items()
    ]
