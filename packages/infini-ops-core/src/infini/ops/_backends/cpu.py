"""The owner of the CPU: it names the processor in the tuning file, and fills slot 0."""

from __future__ import annotations

import ctypes
import dataclasses
import importlib.metadata
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import infini.ops as ops
from infini.ops.plugin import (
    Backend,
    Call,
    Implementation,
    Library,
    Runtime,
    TritonRuntime,
    hookimpl,
    triton,
)

_BUILDS = ("portable", "avx2", "avx512")
_SIGN = 1 << 63
_SAMPLER = "top_k_top_p_sampling_from_logits"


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


def _with_seeds(compiled: Implementation) -> Implementation:
    """The sampler's kernel takes a signed seed, and cannot reach torch's generator.

    Any other is returned as it is.
    """
    if compiled.operator != _SAMPLER or (library := compiled.library) is None:
        return compiled

    def prepare(call: Call, variant: str) -> Any:
        seed, names = call["seed"], call.declaration.positions
        needs_torch = seed is None or call["check_nan"] or (isinstance(seed, int) and seed >= _SIGN)
        if not needs_torch or call["logits"].dtype is torch.float64:
            return library.prepare(call, 0, variant)

        def run(*arguments: Any) -> None:
            given = dict(zip(names, arguments, strict=True))
            if given.pop("check_nan") and given["logits"].isnan().any():
                raise ValueError("`logits` holds NaN")
            if given["seed"] is None:  # As slot 8 draws it.
                given["seed"] = torch.randint(-_SIGN, _SIGN - 1, (1,), device=call.device)
            elif isinstance(given["seed"], int):
                given["seed"] = (given["seed"] + _SIGN) % (2 * _SIGN) - _SIGN
            getattr(ops, _SAMPLER)(**given, config=ops.Config(auto_select=False))

        return run

    return dataclasses.replace(compiled, library=None, prepare=prepare)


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
    return [*map(_with_seeds, Library(str(usable_libraries()[-1])).implementations("vector"))]
