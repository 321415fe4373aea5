"""The driver and the GPUs of this machine. Nothing here creates a CUDA context."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from infini.ops.plugin import Library, Runtime
from infini_ops_nvidia import _driver
from infini_ops_nvidia._triton import CudaTriton

LIBRARY_PATH = Path(__file__).with_name("libinfini_ops_nvidia.so")

_OLDEST_CAPABILITY = (8, 0)


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def is_supported(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= _OLDEST_CAPABILITY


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
        offered = _driver.cuda_version()
    except OSError:
        return "no NVIDIA driver is installed (`libcuda.so.1` was not found)"
    needed = ctypes.CDLL(str(LIBRARY_PATH)).infini_ops_nvidia_cuda_version() // 1000 * 1000
    if offered < needed:
        return (
            f"the NVIDIA driver supports CUDA {_dotted(offered)}, but this wheel needs "
            f"{_dotted(needed)}; upgrade the driver, or build the wheel with an older toolkit"
        )
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was not built for NVIDIA GPUs; install a CUDA build"
    if not torch.cuda.is_available():
        return "torch sees no NVIDIA GPU; check `nvidia-smi` and `CUDA_VISIBLE_DEVICES`"
    if not any(is_supported(torch.device("cuda", i)) for i in range(torch.cuda.device_count())):
        return "the kernels need a GPU of compute capability 8.0 or later"
    return None


def _driver_release() -> str:
    with contextlib.suppress(OSError):
        banner = Path("/proc/driver/nvidia/version").read_text(errors="replace")
        if release := re.search(r"\b\d{3,}\.\d+(\.\d+)?\b", banner):
            return release[0]
    return f"CUDA {_dotted(_driver.cuda_version())}"


@functools.cache
def _triton_runtime() -> CudaTriton:
    return CudaTriton(Library(str(LIBRARY_PATH)))


class CudaRuntime(Runtime):
    def identity(self, device: torch.device) -> Mapping[str, str]:
        properties = torch.cuda.get_device_properties(device)
        return {
            "device": properties.name,
            "multiprocessors": str(properties.multi_processor_count),
            "driver": _driver_release(),
        }

    def triton(self, device: torch.device) -> CudaTriton:
        return _triton_runtime()

    def measuring(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        return _driver.relaxed_capture()

    def captured(
        self, device: torch.device, warm_up: Callable[[], object], work: Callable[[], object]
    ) -> contextlib.AbstractContextManager[Callable[[], object] | None]:
        return _driver.captured(device, warm_up, work)
