"""The NVIDIA backend of infini-ops: CUDA kernels, cuBLASLt, cuDNN and torch's fused attention."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import warnings

from infini.ops.plugin import Backend, Implementation, hookimpl
from infini_ops_nvidia import _attention, _attention_backward, _sampling, _system

# Their kernels are slow on a prompt, so only a measurement picks them.
_FOR_FEW_TOKENS = ("causal_conv1d", "rms_norm_gated")


@hookimpl
def infini_ops_backend() -> Backend:
    return Backend(
        "nvidia",
        importlib.metadata.version("infini-ops-nvidia"),
        "cuda",
        unavailable=_system.why_unavailable,
        owns=_system.is_supported,
        runtime=_system.CudaRuntime(),
        notes=_system.notes,
        hardware_tested=True,
    )


@hookimpl
def infini_ops_implementations() -> list[Implementation]:
    for note in _system.notes():
        warnings.warn(f"infini-ops-nvidia: {note}", RuntimeWarning, stacklevel=1)
    library = _system.kernels()
    compiled = [
        dataclasses.replace(each, unmeasured=False) if each.operator in _FOR_FEW_TOKENS else each
        for each in (library.implementations("cuda", "cublaslt") if library else ())
    ]
    torchs = *_attention.IMPLEMENTATIONS, *_attention_backward.IMPLEMENTATIONS
    return [*map(_sampling.with_conversions, compiled), *torchs]
