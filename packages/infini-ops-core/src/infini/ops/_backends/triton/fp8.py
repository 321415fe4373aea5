"""Conversions to and from 8-bit floats, for kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infini.ops._backends.triton.deferred import INTERPRETED, jit

if TYPE_CHECKING:
    import triton.language as tl


@jit
def as_bytes(pointers: tl.tensor) -> tl.tensor:
    return pointers.to(tl.pointer_type(tl.uint8), bitcast=True)


@jit
def encode(values: tl.tensor, scale: tl.tensor, IS_E5M2: tl.constexpr) -> tl.tensor:
    """The bytes of fp32 `values / scale`, saturated. Some targets' own conversion rounds twice."""
    DROPPED: tl.constexpr = 21 if IS_E5M2 else 20
    BIAS: tl.constexpr = 15 if IS_E5M2 else 7
    LARGEST: tl.constexpr = 57344.0 if IS_E5M2 else 448.0
    # Beside this, a float's last place is that of the subnormals.
    ROUNDER: tl.constexpr = 128.0 if IS_E5M2 else 16384.0
    values = tl.math.div_rn(values, scale)
    size = tl.minimum(tl.abs(values), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits + (1 << DROPPED - 1) - 1 + (bits >> DROPPED & 1) - (127 - BIAS << 23)) >> DROPPED
    subnormal = (size + ROUNDER).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(values != values, 0x7F, tl.where(bits >> 23 > 127 - BIAS, normal, subnormal))
    return (code | (values.to(tl.int32, bitcast=True) >> 24 & 0x80)).to(tl.uint8)


@jit
def decode(stored: tl.tensor, like: tl.tensor) -> tl.tensor:
    """In the dtype of `like`, which holds every fp8 exactly. Wider values stay as they are."""
    if stored.dtype.is_fp8():
        if INTERPRETED:  # It gets subnormals and NaN wrong.
            bits = stored.to(tl.uint8, bitcast=True).to(tl.uint16) << 8
            if stored.dtype != tl.float8e5:
                size = (bits & 0x7F00) >> 1
                bits = (bits & 0x8000) | size | ((size + 0x80) & 0x4000)
            halves = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
            stored = halves * (1 if stored.dtype == tl.float8e5 else 256)
        else:
            stored = stored.to(like.dtype)
    return stored
