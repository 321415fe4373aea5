"""The NVIDIA backend of infini-ops: CUDA kernels, cuBLASLt, cuDNN and torch's fused attention."""

from __future__ import annotations

import dataclasses
import importlib.metadata

from infini.ops.plugin import Backend, Implementation, Library, hookimpl
from infini_ops_nvidia import _attention, _attention_backward, _sampling
from infini_ops_nvidia._system import LIBRARY_PATH, CudaRuntime, is_supported, why_unavailable

# Their kernels are slow on a prompt, so only a measurement picks them.
_FOR_FEW_TOKENS = ("causal_conv1d", "rms_norm_gated")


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
    compiled = [
        dataclasses.replace(each, unmeasured=False) if each.operator in _FOR_FEW_TOKENS else each
        for each in library.implementations("cuda", "cublaslt")
    ]
    torchs = *_attention.IMPLEMENTATIONS, *_attention_backward.IMPLEMENTATIONS
    return [*map(_sampling.with_conversions, compiled), *torchs]
