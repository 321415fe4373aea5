"""Slot 9's applications. NineToothed reads their source, and takes an assignment for a store.

They have no return annotation, which it would copy into the kernel.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from infini.ops._backends.ninetoothed.tiling import implementation
from infini.ops._backends.triton.pointwise import declines_binary

if TYPE_CHECKING:
    import ninetoothed.language


def add(out: Any, input: Any, other: Any, alpha: Any):
    x = ninetoothed.language.cast(input, ninetoothed.language.float32)
    y = ninetoothed.language.cast(other, ninetoothed.language.float32)
    out = x + alpha * y


def _add_operands(input: Tensor, other: Any, alpha: float, out: Tensor) -> tuple[Any, ...]:
    return out, input, other if isinstance(other, Tensor) else float(other), float(alpha)


def silu_and_mul(out: Any, gate: Any, up: Any):
    x = ninetoothed.language.cast(gate, ninetoothed.language.float32)
    y = ninetoothed.language.cast(up, ninetoothed.language.float32)
    out = x / (1 + ninetoothed.language.exp(-x)) * y


def _halves(input: Tensor, out: Tensor) -> tuple[Any, ...]:
    return out, *input.chunk(2, -1)


def rms_norm(out: Any, input: Any, weight: Any, weight_offset: Any, eps: Any, width: Any):
    x = ninetoothed.language.cast(input, ninetoothed.language.float32)
    scale = ninetoothed.language.cast(weight, ninetoothed.language.float32) + weight_offset
    squares = ninetoothed.language.sum(x * x, -1, keep_dims=True)
    out = x * ninetoothed.language.rsqrt(squares / width + eps) * scale


def _norm_operands(
    input: Tensor, weight: Tensor | None, eps: float, out: Tensor, weight_offset: float
) -> tuple[Any, ...]:
    scale = (1.0, 0.0) if weight is None else (weight, float(weight_offset))
    return out, input, *scale, float(eps), float(input.shape[-1])


IMPLEMENTATIONS = [
    implementation("add", add, _add_operands, declines=declines_binary),
    implementation("silu_and_mul", silu_and_mul, _halves),
    implementation("rms_norm", rms_norm, _norm_operands, by_rows=True, schema_version=3),
]
