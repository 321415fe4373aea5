"""`alpha * a @ b + beta * c`, a tile to a program."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from infini.ops._backends.triton import planning
from infini.ops._backends.triton.common import (
    locate,
    round_to_tf32,
    store,
    widen,
)
from infini.ops._backends.triton.deferred import INTERPRETED, constexpr, jit
from infini.ops._backends.triton.planning import Integer
from infini.ops.declare import Terms, bucket
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch, Options

if TYPE_CHECKING:
    import triton.language as tl

# Programs that run together cover this many rows of tiles, and so share operands in the cache.
_GROUP = constexpr(8)
_ROLES = ("a", "b", "c", "alpha", "beta", "out")
_NAMES: dict[str, dict[str, str | None]] = {
    operator: dict(zip(_ROLES, names, strict=True))
    for operator, names in {
        "gemm": ("a", "b", "c", "alpha", "beta", "y"),
        "matmul": ("input", "other", None, None, None, "out"),
        "mm": ("input", "mat2", None, None, None, "out"),
        "bmm": ("input", "mat2", None, None, None, "out"),
        "addmm": ("mat1", "mat2", "input", "alpha", "beta", "out"),
        "linear": ("input", "weight", "bias", None, None, "out"),
    }.items()
}


@jit
def _tile(
    base: tl.tensor,
    strides: tl.tuple,
    batch: tl.tensor,
    batch_sizes: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    if len(strides) > 2:
        base += locate(batch, batch_sizes, strides, 2)
    return base + (rows.to(tl.int64) * strides[0] + columns.to(tl.int64) * strides[1])


@jit
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    out: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    batch_sizes: tl.tuple,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    c_strides: tl.tuple,
    out_strides: tl.tuple,
    EVEN_K: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Strides are along the rows, the columns and the batch. `c` and the scales may be `None`."""
    tile_rows, tile_columns = tl.cdiv(m, BLOCK_M).to(tl.int32), tl.cdiv(n, BLOCK_N).to(tl.int32)
    batch = tl.program_id(0) // (tile_rows * tile_columns)
    tile = tl.program_id(0) % (tile_rows * tile_columns)
    group_tiles = tl.minimum(tile_rows, _GROUP) * tile_columns
    group_start = tile // group_tiles * _GROUP
    group_rows = tl.minimum(tile_rows - group_start, _GROUP)
    first_row = (group_start + tile % group_tiles % group_rows).to(tl.int64) * BLOCK_M
    first_column = (tile % group_tiles // group_rows).to(tl.int64) * BLOCK_N
    rows = first_row + tl.arange(0, BLOCK_M)[:, None]
    columns = first_column + tl.arange(0, BLOCK_N)[None, :]
    depth = tl.arange(0, BLOCK_K)

    first_lefts = _tile(a, a_strides, batch, batch_sizes, rows, depth[None, :])
    first_rights = _tile(b, b_strides, batch, batch_sizes, depth[:, None], columns)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(k, BLOCK_K).to(tl.int32)):
        # Pointers carried round the loop cost registers, and up to a quarter of the speed.
        done = tl.cast(step, tl.int64) * BLOCK_K
        lefts, rights = first_lefts + done * a_strides[1], first_rights + done * b_strides[0]
        if EVEN_K:
            left, right = tl.load(lefts, rows < m, 0.0), tl.load(rights, columns < n, 0.0)
        else:
            inside = depth < k - done
            left = tl.load(lefts, (rows < m) & inside[None, :], 0.0)
            right = tl.load(rights, (columns < n) & inside[:, None], 0.0)
        if left.dtype == tl.float32 and PRECISION != "ieee":
            left, right = round_to_tf32(left), round_to_tf32(right)
        if INTERPRETED:
            left, right = widen(left), widen(right)
        total = tl.dot(left, right, total, input_precision=PRECISION)

    mask = (rows < m) & (columns < n)
    if alpha is not None:
        total *= alpha
    if c is not None:
        added = _tile(c, c_strides, batch, batch_sizes, rows, columns)
        if beta is None:
            total += widen(tl.load(added, mask))
        elif beta != 0:
            total += beta * widen(tl.load(added, mask))
    store(_tile(out, out_strides, batch, batch_sizes, rows, columns), total, mask)


def tile_options(*tiles: tuple[int, int, int, int, int]) -> list[Options]:
    return [
        Options(warps, stages, {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k})
        for m, n, k, warps, stages in tiles
    ]


# The second of each needs less shared memory, for smaller devices.
_FLAT = tile_options((16, 32, 256, 4, 4), (16, 64, 64, 4, 3))
_SMALL = tile_options((64, 64, 64, 4, 4), (32, 32, 64, 4, 3))
_MEDIUM = tile_options((128, 128, 64, 8, 4), (64, 128, 64, 4, 3))
_LARGE = tile_options((128, 256, 64, 8, 3), (128, 128, 32, 4, 4))
_FP32 = tile_options((64, 64, 16, 4, 3), (32, 32, 16, 4, 2))
_EXTRA = tile_options(
    (16, 16, 256, 2, 4),
    (32, 64, 128, 4, 4),
    (64, 256, 64, 4, 4),
    (128, 128, 64, 4, 3),
    (128, 256, 64, 8, 4),
    (256, 128, 64, 8, 3),
)
_EXTRA_FP32 = tile_options((16, 32, 64, 4, 3), (128, 64, 16, 4, 3), (128, 128, 32, 8, 3))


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


@planning.memoized
def matrix_strides(aligned: bool, strides: tuple[int, ...], count: int) -> tuple[Integer, ...]:
    """For a matrix that may be dense along either of the first two of `strides`."""
    first, second, *batch = strides
    if first == 1:
        return planning.hinted(aligned, strides, count)
    swapped = planning.hinted(aligned, (second, first, *batch), count)
    return (swapped[1], swapped[0], *swapped[2:])


def _as_matrices(terms: Terms, c: Tensor, out: Tensor) -> tuple[Tensor, ...]:
    """Gives a vector, and with it the result, the dimension that it lacks."""
    a, b = terms.a, terms.b
    if b.dim() == 1:
        b, c, out = b.unsqueeze(1), c.expand(out.shape).unsqueeze(-1), out.unsqueeze(-1)
    if a.dim() == 1:
        a, c, out = a.unsqueeze(0), c.expand(out.shape).unsqueeze(-2), out.unsqueeze(-2)
    return a, b, c, out


def _launch(call: Call, BLOCK_M: int, BLOCK_N: int, BLOCK_K: int) -> Launch:
    assert call.declaration.as_product is not None
    terms, out = call.declaration.as_product(*call.arguments[:-1]), call.arguments[-1]
    a, _, _, out = tensors = _as_matrices(terms, out if terms.c is None else terms.c, out)
    *shape, n = out.shape
    k, rank = a.shape[-2 if terms.trans_a else -1], len(shape) + 1
    strides = [list(planning.broadcast_strides(t.shape, t.stride(), rank)) for t in tensors]
    # Transposed views would cost more than all of this.
    for own, is_transposed in ((strides[0], terms.trans_a), (strides[1], terms.trans_b)):
        if is_transposed:
            own[-2], own[-1] = own[-1], own[-2]
    k_stride_of_b, strides[1][-2] = strides[1][-2], 0

    # Rows are the last dimension along which `b` stays the same.
    outer = planning.dimensions(shape, *strides)
    outer = planning.merged(outer, 4) if len(outer) > 1 else outer
    m, m_strides = outer.pop(0) if outer and outer[0][1][1] == 0 else (1, (k, 0, n, n))
    batch_sizes = [size for size, _ in outer]
    count = planning.lanes(out)
    a_strides, b_strides, c_strides, out_strides = map(
        matrix_strides,
        map(planning.is_aligned, tensors),
        zip(
            (m_strides[0], k_stride_of_b, m_strides[2], m_strides[3]),
            [own[-1] for own in strides],
            *[steps for _, steps in outer],
            strict=True,
        ),
        [count] * 4,
    )
    tiles = planning.blocks(m, BLOCK_M) * planning.blocks(n, BLOCK_N)
    return Launch(
        (math.prod(batch_sizes) * tiles,),
        **_NAMES[call.operator],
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


IMPLEMENTATIONS = [
    planning.implementation(name, matmul, _launch, _variants, _extra_variants) for name in _NAMES
]
