"""Dtype rules that references, slot 8 and the checks share."""

from __future__ import annotations

from typing import Any

import torch

from infini.ops import _torch_probes

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
COMMON_DTYPES = (
    *FLOATS,
    *(torch.float64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)

# Torch 2.3 added these unsigned types, with almost no kernels.
SIGNED_TWINS: dict[torch.dtype, torch.dtype] = {
    getattr(torch, f"uint{bits}"): getattr(torch, f"int{bits}")
    for bits in (16, 32, 64)
    if hasattr(torch, f"uint{bits}")
}


def is_integral(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def is_packed(dtype: torch.dtype) -> bool:
    """Two 4-bit floats to a byte, which torch can neither convert nor compare."""
    return dtype is getattr(torch, "float4_e2m1fn_x2", None)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_floating_point and dtype.itemsize < 4:
        return torch.float32
    if dtype.is_complex and dtype.itemsize < 8:
        return torch.complex64
    return dtype


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(compute_dtype(tensor.dtype))


def widen_factor(tensor: torch.Tensor) -> torch.Tensor:
    """For a product that stays exact while torch lets the CPU round fp32 factors."""
    wide = widen(tensor)
    is_rounded = wide.dtype is torch.float32 and wide.is_cpu and _torch_probes.cpu_precision()
    return wide.double() if is_rounded else wide


def conjugate(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.conj()
    return value.conjugate() if isinstance(value, complex) else value


def scaled(grad: torch.Tensor, factor: Any) -> torch.Tensor:
    """The gradient of one factor of a product, from the other."""
    return grad if type(factor) is int and factor == 1 else grad * conjugate(factor)


def as_signed(value: Any, dtype: torch.dtype) -> Any:
    """The bits of `value` as `dtype`, in its signed twin, whose arithmetic wraps alike."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype).view(SIGNED_TWINS[dtype])
    half = 1 << (dtype.itemsize * 8 - 1)
    return (int(value) + half) % (2 * half) - half
