"""From a name that a user gives to the device that it means."""

from __future__ import annotations

import importlib

import torch

from infini.ops._errors import ArgumentValueError, describe
from infini.ops._registry.platform import Platform
from infini.ops._registry.registry import REGISTRY
from infini.ops._torch_probes import vendor_device_type

# Slot 8 serves these without their wheels, so case files may name them without those too.
_DEVICE_TYPES = {
    **dict.fromkeys(("nvidia", "metax", "iluvatar", "hygon"), "cuda"),
    **{"cambricon": "mlu", "ascend": "npu", "moore": "musa"},
}
_TORCH_PLUGINS = {"mlu": "torch_mlu", "npu": "torch_npu", "musa": "torch_musa"}


def choose_platform(name: str | None) -> Platform:
    """With no name, the best one present."""
    if name is not None:
        return _named(name)
    served = [plugin.backend.device_type for plugin in REGISTRY.plugins() if plugin.backend]
    others = ["cuda", "xpu", vendor_device_type(), "mps"]
    for device_type in (*served, *others):
        if device_type not in (None, "cpu") and (platform := REGISTRY.find_platform(device_type)):
            return platform
    return REGISTRY.platform(torch.device("cpu"))


def _named(name: str) -> Platform:
    word, colon, index = name.strip().lower().partition(":")
    backends = [plugin.backend for plugin in REGISTRY.plugins() if plugin.backend]
    installed = {b.name.lower(): b.device_type for b in backends if b.device_type}
    device_type = (_DEVICE_TYPES | installed).get(word, word)
    missing = f"there is no device `{name}` here"
    if (module := _TORCH_PLUGINS.get(device_type)) and not hasattr(torch, device_type):
        try:
            importlib.import_module(module)
        except Exception as error:
            raise ArgumentValueError(
                f"{missing}: `import {module}` raised {describe(error)}; install it with its SDK"
            ) from None
    platform = REGISTRY.find_platform(device_type + colon + index) if device_type else None
    if platform is None or not (word == device_type or _is_made_by(word, platform)):
        raise ArgumentValueError(f"{missing}; see `infini-ops list-backends`, or pass `--device`")
    return platform


def _is_made_by(maker: str, platform: Platform) -> bool:
    """Several makers' devices go by one type."""
    return (
        maker in (backend.name.lower() for backend in platform.backends)
        or maker in dict(platform.environment).get("device", "").lower()
        or [*_DEVICE_TYPES.values()].count(_DEVICE_TYPES.get(maker, "")) == 1
    )
