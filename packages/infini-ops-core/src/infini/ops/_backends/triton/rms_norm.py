"""RMS normalisation, of a tensor or of a sum, a few rows to a program."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infini.ops._backends.triton import planning
from infini.ops._backends.triton.common import cells, narrow, store, widen
from infini.ops._backends.triton.deferred import jit
from infini.ops._backends.triton.rows import row_variants, rows_launch
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch

if TYPE_CHECKING:
    import triton.language as tl


# Each operator's names for `out`, `residual`, their `total` and `eps`.
_NORM_NAMES = {
    "rms_norm": ("out", None, None, "eps"),
    "add_rms_norm": ("out", "residual", "residual_out", "eps"),
    "fused_add_rms_norm": ("input", "residual", "residual", "epsilon"),
}


@jit
def rms_norm(
    input: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    sizes: tl.tuple,
    input_strides: tl.tuple,
    residual_strides: tl.tuple,
    out_strides: tl.tuple,
    total_strides: tl.tuple,
    weight_step: tl.tensor,
    WEIGHT_OFFSET: tl.constexpr,
    ONE_PASS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """`weight` may be `None`, and so may both `residual` and `total`."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    lane = tl.arange(0, BLOCK_SIZE).to(tl.int64)[None, :]
    x = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32)
    squares = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32)
    for start in range(0, 1 if ONE_PASS else width, BLOCK_SIZE):
        column = start + lane
        mask = (row < rows) & (column < width)
        x = widen(tl.load(cells(input, input_strides, sizes, row, column), mask, 0.0))
        if residual is not None:
            x += widen(tl.load(cells(residual, residual_strides, sizes, row, column), mask, 0.0))
            rounded = narrow(x, total)
            tl.debug_barrier()  # In place, every thread's load must come before any store.
            tl.store(cells(total, total_strides, sizes, row, column), rounded, mask)
            x = widen(rounded)
        squares += x * x
    scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / width + eps)
    if not ONE_PASS:
        tl.debug_barrier()
    for start in range(0, 1 if ONE_PASS else width, BLOCK_SIZE):
        column = start + lane
        mask = (row < rows) & (column < width)
        if ONE_PASS:
            y = x * scale
        elif residual is None:
            y = widen(tl.load(cells(input, input_strides, sizes, row, column), mask)) * scale
        else:
            y = widen(tl.load(cells(total, total_strides, sizes, row, column), mask)) * scale
        if weight is not None:
            y *= widen(tl.load(weight + column * weight_step, column < width)) + WEIGHT_OFFSET
        store(cells(out, out_strides, sizes, row, column), y, mask)


def _launch(call: Call, BLOCK_ROWS: int, BLOCK_SIZE: int) -> Launch:
    out, residual, total, eps = _NORM_NAMES[call.operator]
    tensors, weight = {"input_strides": call["input"], "out_strides": call[out]}, call["weight"]
    if residual and total:
        tensors |= {"residual_strides": call[residual], "total_strides": call[total]}
    return rows_launch(
        tensors,
        BLOCK_ROWS,
        BLOCK_SIZE,
        weight="weight",
        out=out,
        residual=residual,
        total=total,
        eps=eps,
        residual_strides=None,
        total_strides=None,
        weight_step=None if weight is None else planning.strides_of(weight)[0],
        WEIGHT_OFFSET=0.0 if residual else float(call["weight_offset"]),
    )


IMPLEMENTATIONS = [
    planning.implementation(
        name,
        rms_norm,
        _launch,
        *row_variants(lambda call: call["input"]),
        schema_version=version,
        unmeasured=name != "rms_norm",
    )
    for name, version in zip(_NORM_NAMES, (3, 2, 1), strict=True)
]
