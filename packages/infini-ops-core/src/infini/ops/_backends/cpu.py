"""The owner of the CPU: it names the processor in the tuning file, and holds slots 0 to 7."""

from __future__ import annotations

import importlib.metadata
import platform
from collections.abc import Mapping

import torch

from infini.ops import _settings
from infini.ops.plugin import Backend, Runtime, TritonRuntime, hookimpl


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
        return TritonRuntime() if _settings.triton_interprets() else None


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
