"""Slot 10: Triton kernels, on any device whose backend offers a Triton runtime."""

from __future__ import annotations

import dataclasses

import torch

from infini.ops._operators import DECLARATIONS
from infini.ops.plugin import Backend, Implementation, Runtime, hookimpl
from infini.ops.plugin.triton._installation import installation, why_unusable

# Slot 8 takes several passes over memory for these, so a kernel is worth compiling unmeasured.
_UNFUSED_IN_TORCH = (
    *("flash_attn_varlen_func", "flash_attn_with_kvcache"),
    *("rotary_embedding", "reshape_and_cache_flash"),
    *("add_rms_norm", "fused_add_rms_norm", "silu_and_mul", "scaled_softmax", "causal_softmax"),
)


def _why_absent(device: torch.device, runtime: Runtime) -> str | None:
    if installation() and runtime.triton(device) is None:
        return f"no backend offers a Triton runtime for {device}"
    return why_unusable()


@hookimpl
def infini_ops_backend() -> Backend:
    found = installation()
    return Backend("triton", found.version if found else "", None, _why_absent=_why_absent)


@hookimpl
def infini_ops_implementations() -> list[Implementation]:
    from infini.ops._backends.triton import attention, indexed, pointwise, products, rows

    kernels = pointwise.KERNELS | products.KERNELS | rows.KERNELS
    kernels |= indexed.KERNELS | attention.KERNELS
    return [
        dataclasses.replace(
            kernel.as_implementation(name, 10, "jit"),
            schema_version=DECLARATIONS[name].schema_version,
            unmeasured=name in _UNFUSED_IN_TORCH,
        )
        for name, kernel in kernels.items()
    ]
