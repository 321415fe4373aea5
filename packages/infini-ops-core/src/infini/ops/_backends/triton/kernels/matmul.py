"""`alpha * a @ b + beta * c`, a tile to a program."""

import triton
import triton.language as tl

from infini.ops._backends.triton.kernels.common import (
    INTERPRETED,
    locate,
    round_to_tf32,
    store,
    widen,
)

# Programs that run together cover this many rows of tiles, and so share operands in the cache.
_GROUP = tl.constexpr(8)


@triton.jit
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


@triton.jit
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
