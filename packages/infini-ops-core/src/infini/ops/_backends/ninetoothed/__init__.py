"""Slot 9: NineToothed's kernels, where that is installed and the device has a Triton runtime."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import importlib.util
import re

import torch

from infini.ops.plugin import Backend, Implementation, Runtime, hookimpl, triton

_OLDEST = (0, 26)


def _version() -> str:
    """Empty if it is not installed. Importing it would load Triton and SymPy."""
    if importlib.util.find_spec("ninetoothed") is None:
        return ""
    return next((d.version for d in importlib.metadata.distributions(name="ninetoothed")), "")


def _why_unusable(version: str) -> str | None:
    if not version:
        return "NineToothed is not installed; `pip install ninetoothed`"
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        return f"NineToothed {version} is too old; it needs {_OLDEST[0]}.{_OLDEST[1]} or later"
    return None


def lacks_driver(device: torch.device) -> bool:
    """NineToothed asks Triton's driver for the device's limits, even in the interpreter."""
    return device.type == "cpu"


@hookimpl
def infini_ops_backend() -> Backend:
    version = _version()
    if reason := _why_unusable(version):
        return Backend("ninetoothed", version, None, unavailable=lambda: reason)
    on_triton = triton.backend("ninetoothed", version)

    def why_absent(device: torch.device, runtime: Runtime) -> str | None:
        if lacks_driver(device):
            return "it needs an accelerator that Triton has a driver for"
        return on_triton._why_absent and on_triton._why_absent(device, runtime)

    return dataclasses.replace(on_triton, _why_absent=why_absent)


@hookimpl
def infini_ops_implementations() -> list[Implementation]:
    from infini.ops._backends.ninetoothed.kernels import IMPLEMENTATIONS

    return IMPLEMENTATIONS
