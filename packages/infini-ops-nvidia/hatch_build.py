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
# Only our device pass includes cooperative groups. In CUDA 12 that brings libcu++'s variables,
# which the host pass then cannot find.
CUDA12_FLAGS = ["-D_CG_LIMIT_INCLUDED_DEPENDENCIES", "-Wno-deprecated-gpu-targets"]
# Where no GPU is found. Later ones then compile the PTX.
DEFAULT_ARCHS = [80, 90]
# For `*_hopper.cu`, whose instructions exist on no other GPU.
HOPPER_TARGETS = ["-gencode=arch=compute_90a,code=sm_90a"]


def major_version(nvcc: str) -> int:
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False)
    release = re.search(r"release (\d+)\.", banner.stdout)
    return int(release[1]) if release else 0


def system_nvcc() -> tuple[str, int] | None:
    """The machine's own compiler and its major version, if it is new enough."""
    if home := os.environ.get("CUDA_HOME"):
        nvcc = shutil.which("nvcc", path=f"{home}/bin")
    else:
        nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    return (nvcc, major) if nvcc and (major := major_version(nvcc)) >= OLDEST_CUDA else None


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


def capabilities_here() -> list[int]:
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    return [10 * int(major) for major in re.findall(r"^(\d+)\.\d$", listed, re.MULTILINE)]


def architectures(known: list[int]) -> list[int]:
    """Of those that the compiler knows. The code for X.0 serves every X.Y."""
    known = [arch for arch in known if arch >= 80 and arch % 10 == 0]
    if given := os.environ.get("INFINI_OPS_CUDA_ARCHS", "").split():
        if not set(given) <= set(map(str, known)):
            choices = " ".join(map(str, known))
            raise RuntimeError(f"With this nvcc, `INFINI_OPS_CUDA_ARCHS` takes some of: {choices}")
        return sorted(set(map(int, given)))
    found = {arch if arch in known else 90 for arch in capabilities_here() if arch >= 80}
    return sorted(found) or DEFAULT_ARCHS


def targets(archs: list[int], with_ptx: bool) -> list[str]:
    """GPUs after Hopper get its PTX, assembled for them."""
    flags = ["-gencode=arch=compute_80,code=sm_80"] if 80 in archs else []
    if later := [f"sm_{arch}" for arch in archs if arch >= 90]:
        later += ["compute_90"] if with_ptx else []
        flags.append(f"-gencode=arch=compute_90,code=[{','.join(later)}]")
    return flags


def toolchain_of(nvcc: str, link: list[str], with_ptx: bool) -> library_hook.Toolchain:
    listed = subprocess.check_output([nvcc, "--list-gpu-code"], text=True)
    archs = architectures([int(arch) for arch in re.findall(r"sm_(\d+)", listed)])
    codes = targets(archs, with_ptx)
    common = [*FLAGS, *(CUDA12_FLAGS if major_version(nvcc) == 12 else [])]
    includes = [] if has_cublas_headers(nvcc) else [from_packages("include/cublasLt.h").parent]

    def flags_for(source: Path) -> list[str]:
        flags = [*common, *(HOPPER_TARGETS if source.stem.endswith("_hopper") else codes)]
        if source.name == "library.cc":
            ptx = ["ptx"] if with_ptx and archs[-1] >= 90 else []
            flags.append(f"-DINFINI_OPS_CODE={'_'.join([*map(str, archs), *ptx])}")
        return flags

    link = [*common, *codes, "-cudart=static", "-Xlinker=--exclude-libs,ALL,--strip-all", *link]
    return library_hook.Toolchain([nvcc, "--threads=2"], flags_for, link, includes)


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
        if system := system_nvcc():
            return toolchain_of(system[0], [], with_ptx=True)
        nvcc = from_packages("bin/nvcc")
        # The PyPI layout has `lib` where `nvcc` looks for `lib64`.
        return toolchain_of(str(nvcc), [f"-L{nvcc.parent.parent / 'lib'}"], with_ptx=True)

    def libraries(self) -> dict[str, library_hook.Toolchain | None]:
        """A release has a second, for older drivers. No GPU that they know needs PTX."""
        home = os.environ.get("INFINI_OPS_CUDA12_HOME")
        older = toolchain_of(f"{home}/bin/nvcc", [], with_ptx=False) if home else None
        return super().libraries() | {f"cuda12/lib{self.package}.so": older}
