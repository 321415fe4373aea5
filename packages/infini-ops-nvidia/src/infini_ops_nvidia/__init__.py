"""The NVIDIA backend of infini-ops: CUDA kernels in slot 0, and cuBLASLt in slot 1."""

from __future__ import annotations

import importlib.metadata

from infini.ops.plugin import Backend, Implementation, Library, hookimpl
from infini_ops_nvidia._system import LIBRARY_PATH, CudaRuntime, is_supported, why_unavailable

_KERNELS = ("add", "sub", "mul", "div", "cast", "copy", "fill", "cat", "rms_norm", "silu_and_mul")
_PRODUCTS = ("gemm", "matmul", "mm", "bmm", "addmm", "linear")


@hookimpl
def infini_ops_backend() -> Backend:
    return Backend(
        "nvidia",
        importlib.metadata.version("infini-ops-nvidia"),
        "cuda",
        unavailable=why_unavailable,
        owns=is_supported,
        runtime=CudaRuntime(),
        hardware_tested=True,
    )


@hookimpl
def infini_ops_implementations() -> list[Implementation]:
    library = Library(str(LIBRARY_PATH))
    return [
        *(Implementation(name, 0, library=library, name="cuda") for name in _KERNELS),
        *(Implementation(name, 1, library=library, name="cublaslt") for name in _PRODUCTS),
    ]
