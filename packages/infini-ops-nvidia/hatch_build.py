"""Compiles the kernel library. No GPU is needed."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent
INCLUDES = (ROOT / "core", ROOT.parent / "infini-ops-core/src/infini/ops/include")
sys.path[:0] = [str(include / "infini_ops") for include in INCLUDES]
import library_hook  # noqa: E402

OLDEST_CUDA = 12
COMPILER_PACKAGES = [
    f"nvidia-{name}==13.0.*"
    for name in ("cuda-nvcc", "cuda-crt", "cuda-runtime", "cuda-cccl", "nvvm")
]
FLAGS = [
    "-O3",
    "-std=c++17",
    "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall",
    "-Xfatbin=-compress-all",
]
TARGETS = [
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=[sm_90,compute_90]",
]
# For `*_hopper.cu`, whose instructions exist on no other GPU.
HOPPER_TARGETS = ["-gencode=arch=compute_90a,code=sm_90a"]


def system_nvcc() -> tuple[str, int] | None:
    """The machine's own compiler and its major version, if it is new enough."""
    if home := os.environ.get("CUDA_HOME"):
        nvcc = shutil.which("nvcc", path=f"{home}/bin")
    else:
        nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc is None:
        return None
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False)
    release = re.search(r"release (\d+)\.", banner.stdout)
    return (nvcc, int(release[1])) if release and int(release[1]) >= OLDEST_CUDA else None


def has_cublas_headers(nvcc: str) -> bool:
    probe = [nvcc, "-E", "-x", "c++", "-include", "cublasLt.h", os.devnull]
    return subprocess.run(probe, capture_output=True, check=False).returncode == 0


def from_packages(relative: str) -> Path:
    """A file of NVIDIA's PyPI packages in the build environment."""
    for folder in sys.path:
        for found in Path(folder).glob(f"nvidia/*/{relative}"):
            return found
    raise RuntimeError(
        f"`{relative}` was not found. Install the CUDA toolkit, or build with isolation so that "
        "NVIDIA's packages are fetched."
    )


def flags_for(source: Path) -> list[str]:
    return [*FLAGS, *(HOPPER_TARGETS if source.stem.endswith("_hopper") else TARGETS)]


class NvidiaBuildHook(library_hook.LibraryHook):
    package, device_type, portable = "infini_ops_nvidia", 2, ("host", "gpu")

    def dependencies(self) -> list[str]:
        if self.target_name != "wheel":
            return []
        nvcc, major = system_nvcc() or (None, 13)
        cublas = "nvidia-cublas-cu12" if major == 12 else f"nvidia-cublas=={major}.0.*"
        if nvcc is None:
            return [*COMPILER_PACKAGES, cublas]
        return [] if has_cublas_headers(nvcc) else [cublas]

    def toolchain(self) -> library_hook.Toolchain:
        system = system_nvcc()
        nvcc = system[0] if system else str(from_packages("bin/nvcc"))
        includes = [] if has_cublas_headers(nvcc) else [from_packages("include/cublasLt.h").parent]
        link = [*FLAGS, *TARGETS, "-cudart=static", "-Xlinker=--exclude-libs,ALL,--strip-all"]
        # The PyPI layout has `lib` where `nvcc` looks for `lib64`.
        link += [] if system else [f"-L{Path(nvcc).parent.parent / 'lib'}"]
        return library_hook.Toolchain([nvcc, "--threads=2"], flags_for, link, includes)
