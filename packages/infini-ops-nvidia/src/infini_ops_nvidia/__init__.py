"""The NVIDIA backend of infini-ops: CUDA kernels, cuBLASLt, cuDNN and torch's fused attention."""

from __future__ import annotations

import importlib.metadata

from infini.ops.plugin import Backend, Implementation, Library, hookimpl
from infini_ops_nvidia import _attention, _sampling
from infini_ops_nvidia._system import LIBRARY_PATH, CudaRuntime, is_supported, why_unavailable

_KERNELS = (
    *("add", "sub", "mul", "div", "cast", "copy", "fill", "cat"),
    *("gemm", "matmul", "mm", "addmm", "linear"),
    *("relu", "sigmoid", "silu", "gelu", "swiglu", "silu_and_mul"),
    *("rms_norm", "add_rms_norm", "fused_add_rms_norm"),
    *("softmax", "scaled_softmax", "causal_softmax", "argmax"),
    *("embedding", "rotary_embedding", "reshape_and_cache_flash"),
    *("scaled_dot_product_attention", "flash_attn_varlen_func", "flash_attn_with_kvcache"),
)
_VERSIONS = {"rms_norm": 2, "add_rms_norm": 2}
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
        *(
            Implementation(
                name, 0, library=library, name="cuda", schema_version=_VERSIONS.get(name, 1)
            )
            for name in _KERNELS
        ),
        *(Implementation(name, 1, library=library, name="cublaslt") for name in _PRODUCTS),
        _sampling.implementation(library),
        *_attention.IMPLEMENTATIONS,
    ]
