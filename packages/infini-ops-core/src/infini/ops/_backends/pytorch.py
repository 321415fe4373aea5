"""Slot 8: PyTorch's own kernels. It serves any device and takes every valid call."""

from __future__ import annotations

import functools
from typing import Any

import torch

from infini.ops.declare import Call, Run
from infini.ops.plugin import Backend, Implementation, hookimpl


def _prepare(call: Call, variant: str) -> Run:
    declaration, written = call.declaration, call.written
    if declaration.direct and (run := declaration.direct(call)):
        return run
    without_autocast = getattr(torch._C, "_DisableAutocast", None) or functools.partial(
        torch.autocast, call.device.type, enabled=False
    )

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
    return [Implementation("*", 8, prepare=_prepare, name="eager")]
