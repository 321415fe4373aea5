"""The driver and the GPUs of this machine. Nothing here creates a CUDA context."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from infini.ops.plugin import Library, Runtime
from infini_ops_nvidia import _builds, _driver
from infini_ops_nvidia._triton import CudaTriton

_OLDEST_CAPABILITY = (8, 0)


def is_supported(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= _OLDEST_CAPABILITY


def _supported_devices() -> list[torch.device]:
    devices = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    return list(filter(is_supported, devices))


def _other_vendor() -> str | None:
    """Their builds of torch call their devices `cuda` too, and may have a `libcuda.so.1`."""
    version = torch.__version__
    signs = {
        "MetaX": hasattr(torch.version, "maca") or "metax" in version,
        "Iluvatar": hasattr(torch, "corex") or "corex" in version,
        "Hygon": hasattr(torch, "__hcu_version__") or "dtk" in version,
        "AMD": torch.version.hip is not None,  # Hygon's has this too.
    }
    return next((vendor for vendor, is_theirs in signs.items() if is_theirs), None)


def why_unavailable() -> str | None:
    if vendor := _other_vendor():
        return f"torch {torch.__version__} was not built for NVIDIA GPUs, but for {vendor}'s"
    try:
        _driver.cuda_version()
    except OSError:
        return "no NVIDIA driver is installed (`libcuda.so.1` was not found)"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was not built for NVIDIA GPUs; install a CUDA build"
    if not torch.cuda.is_available():
        return "torch sees no NVIDIA GPU; check `nvidia-smi` and `CUDA_VISIBLE_DEVICES`"
    if not _supported_devices():
        return "the kernels need a GPU of compute capability 8.0 or later"
    return None


def _build() -> _builds.Build:
    return _builds.for_driver(_driver.cuda_version())


def _why_no_kernels(device: torch.device) -> str | None:
    return _build().why_not(_driver.cuda_version(), torch.cuda.get_device_capability(device))


def kernels() -> Library | None:
    """`None` if they run on no GPU here. On a GPU that they lack code for, they decline."""
    return None if all(map(_why_no_kernels, _supported_devices())) else Library(str(_build().path))


def notes() -> list[str]:
    reasons = [] if why_unavailable() else map(_why_no_kernels, _supported_devices())
    return [f"No CUDA kernels or cuBLASLt: {reason}" for reason in dict.fromkeys(reasons) if reason]


def _driver_release() -> str:
    with contextlib.suppress(OSError):
        banner = Path("/proc/driver/nvidia/version").read_text(errors="replace")
        if release := re.search(r"\b\d{3,}\.\d+(\.\d+)?\b", banner):
            return release[0]
    return f"CUDA {_builds.dotted(_driver.cuda_version())}"


@functools.cache
def _triton_runtime() -> CudaTriton:
    build = _build()
    return CudaTriton(Library(str(build.path)) if build.fits(_driver.cuda_version()) else None)


class CudaRuntime(Runtime):
    def identity(self, device: torch.device) -> Mapping[str, str]:
        properties = torch.cuda.get_device_properties(device)
        return {
            "device": properties.name,
            "multiprocessors": str(properties.multi_processor_count),
            "driver": _driver_release(),
        } | ({"kernels": "none"} if _why_no_kernels(device) else {})

    def triton(self, device: torch.device) -> CudaTriton:
        return _triton_runtime()

    def measuring(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        return _driver.relaxed_capture()

    def captured(
        self, device: torch.device, warm_up: Callable[[], object], work: Callable[[], object]
    ) -> contextlib.AbstractContextManager[Callable[[], object] | None]:
        return _driver.captured(device, warm_up, work)
