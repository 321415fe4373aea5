"""The owner of the CPU: it names the processor in the tuning file, and fills slot 0."""

from __future__ import annotations

import ctypes
import importlib.metadata
import platform
from collections.abc import Mapping
from pathlib import Path

import torch

from infini.ops.plugin import (
    Backend,
    Implementation,
    Library,
    Runtime,
    TritonRuntime,
    hookimpl,
    triton,
)

_BUILDS = ("portable", "avx2", "avx512")


def usable_libraries() -> list[Path]:
    """The best is last. `ATEN_CPU_CAPABILITY` limits them as it does torch's kernels."""
    paths = [Path(__file__).parents[1] / f"libcpu_{build}.so" for build in _BUILDS]
    allowed = {"AVX2": 1, "AVX512": 2}.get(torch.backends.cpu.get_cpu_capability(), 0)
    return paths[: 1 + min(allowed, ctypes.CDLL(str(paths[0])).infini_ops_cpu_level())]


def _system_field(path: str, name: str) -> str | None:
    try:
        with open(path, encoding="utf-8", errors="replace") as lines:
            return next((x.partition(":")[2].strip() for x in lines if x.startswith(name)), None)
    except OSError:
        return None


class _CpuRuntime(Runtime):
    def identity(self, device: torch.device) -> Mapping[str, str]:
        return {
            "device": _system_field("/proc/cpuinfo", "model name") or platform.machine(),
            "instruction_set": torch.backends.cpu.get_cpu_capability(),
        }

    def has_memory(self, device: torch.device, size: int) -> bool:
        kibibytes = _system_field("/proc/meminfo", "MemAvailable")
        return kibibytes is None or int(kibibytes.split()[0]) * 1024 >= size

    def triton(self, device: torch.device) -> TritonRuntime | None:
        return TritonRuntime() if triton.interprets() else None


@hookimpl
def infini_ops_backend() -> Backend:
    return Backend(
        "cpu",
        importlib.metadata.version("infini-ops-core"),
        "cpu",
        owns=lambda device: True,
        runtime=_CpuRuntime(),
        hardware_tested=True,
    )


@hookimpl
def infini_ops_implementations() -> list[Implementation]:
    return Library(str(usable_libraries()[-1])).implementations("vector")
