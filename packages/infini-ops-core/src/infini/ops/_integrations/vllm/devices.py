"""Which device to serve on."""

from __future__ import annotations

import functools
from typing import Any

import torch

from infini.ops._registry.registry import REGISTRY, devices_of


@functools.cache
def device_type() -> str:
    """One that a backend owns, or else torch's accelerator, or else the CPU."""
    usable = [p.backend for p in REGISTRY.plugins() if not (p.failure or p.unavailable)]
    names = [backend.device_type for backend in usable if backend]
    names.append(getattr(torch.accelerator.current_accelerator(), "type", None))
    return next((name for name in names if name and name != "cpu" and devices_of(name)), "cpu")


def module() -> Any:
    """Such as `torch.cuda`."""
    return getattr(torch, device_type())
