"""Launches of the tiled matrix product."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from infini.ops._backends.triton import planning
from infini.ops._backends.triton.planning import Integer
from infini.ops._operators.matrix import TERMS
from infini.ops._operators.sizes import bucket
from infini.ops._triton_options import Options
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch

# Each operator's names for `a`, `b`, `c`, `alpha` and `beta`.
_NAMES: dict[str, tuple[str | None, ...]] = {
    "gemm": ("a", "b", "c", "alpha", "beta"),
    "matmul": ("input", "other", None, None, None),
    "mm": ("input", "mat2", None, None, None),
    "bmm": ("input", "mat2", None, None, None),
    "addmm": ("mat1", "mat2", "input", "alpha", "beta"),
    "linear": ("input", "weight", "bias", None, None),
}


def _options(*tiles: tuple[int, int, int, int, int]) -> list[Options]:
    return [
        Options(warps, stages, {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k})
        for m, n, k, warps, stages in tiles
    ]


# The second of each needs less shared memory, for smaller devices.
_FLAT = _options((16, 32, 256, 4, 4), (16, 64, 64, 4, 3))
_SMALL = _options((64, 64, 64, 4, 4), (32, 32, 64, 4, 3))
_MEDIUM = _options((128, 128, 64, 8, 4), (64, 128, 64, 4, 3))
_LARGE = _options((128, 256, 64, 8, 3), (128, 128, 32, 4, 4))
_FP32 = _options((64, 64, 16, 4, 3), (32, 32, 16, 4, 2))
_EXTRA = _options(
    (16, 16, 256, 2, 4),
    (32, 64, 128, 4, 4),
    (64, 256, 64, 4, 4),
    (128, 128, 64, 4, 3),
    (128, 256, 64, 8, 4),
    (256, 128, 64, 8, 3),
)
_EXTRA_FP32 = _options((16, 32, 64, 4, 3), (128, 64, 16, 4, 3), (128, 128, 32, 8, 3))


def _variants(call: Call) -> list[Options]:
    """From rounded sizes, so that the calls of one signature agree."""
    out = call.arguments[-1]
    if out.dtype is torch.float32:
        return _FP32
    columns = out.shape[-1] if out.dim() else 1
    rows = bucket(out.numel() // max(columns, 1))
    area = rows * bucket(columns)
    if rows <= 16:
        return _FLAT
    return _SMALL if area < 1 << 20 else _MEDIUM if area < 1 << 22 else _LARGE


def _extra_variants(call: Call) -> list[Options]:
    return _EXTRA_FP32 if call.arguments[-1].dtype is torch.float32 else _EXTRA


def _hinted(tensor: Tensor, strides: Sequence[int], count: int) -> list[Integer]:
    """For a matrix that may be dense along either of the first two of `strides`."""
    first, second, *batch = strides
    if first == 1:
        return planning.hinted(tensor, strides, count)
    swapped = planning.hinted(tensor, [second, first, *batch], count)
    return [swapped[1], swapped[0], *swapped[2:]]


def _launch(call: Call, BLOCK_M: int, BLOCK_N: int, BLOCK_K: int) -> Launch:
    terms, out = TERMS[call.operator](*call.arguments[:-1]), call.arguments[-1]
    a, b = terms.factors()
    c = out if terms.c is None else terms.c.expand(out.shape)
    if b.dim() == 1:
        b, c, out = b.unsqueeze(1), c.unsqueeze(-1), out.unsqueeze(-1)
    if a.dim() == 1:
        a, c, out = a.unsqueeze(0), c.unsqueeze(-2), out.unsqueeze(-2)
    tensors, (k, n) = (a, b, c, out), b.shape[-2:]
    strides = [planning.broadcast_strides(tensor, out.dim()) for tensor in tensors]
    k_stride_of_b, strides[1][-2] = strides[1][-2], 0

    # Rows are the last dimension along which `b` stays the same.
    outer = planning.dimensions(out.shape[:-1], *strides)
    outer = planning.merged(outer, 4) if outer else []
    m, m_strides = outer.pop(0) if outer and outer[0][1][1] == 0 else (1, (k, 0, n, n))
    count = planning.lanes(out)
    inner = (m_strides[0], k_stride_of_b, m_strides[2], m_strides[3])
    a_strides, b_strides, c_strides, out_strides = (
        _hinted(tensor, [inner[i], strides[i][-1], *(steps[i] for _, steps in outer)], count)
        for i, tensor in enumerate(tensors)
    )
    batch_sizes = [size for size, _ in outer]
    tiles = planning.blocks(m, BLOCK_M) * planning.blocks(n, BLOCK_N)
    names = dict(zip(("a", "b", "c", "alpha", "beta"), _NAMES[call.operator], strict=True))
    return Launch(
        (math.prod(batch_sizes) * tiles,),
        **names,
        out=call._declaration.canonical[-1].name,
        m=planning.multiple(m, count) if 1 in m_strides else m,
        n=planning.multiple(n, count),
        k=planning.multiple(k, count) if k else k,
        batch_sizes=batch_sizes[:-1],
        a_strides=a_strides,
        b_strides=b_strides,
        c_strides=None if terms.c is None else c_strides,
        out_strides=out_strides,
        EVEN_K=k % BLOCK_K == 0,
        PRECISION="ieee" if out.dtype is torch.float32 and not call.allow_tf32 else None,
    )


KERNELS = dict.fromkeys(_NAMES, planning.kernel("matmul", _launch, _variants, _extra_variants))
