"""The RMS norm with its gate, a few rows to a program."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infini.ops._backends.triton import planning
from infini.ops._backends.triton.common import cells, store, widen
from infini.ops._backends.triton.deferred import jit
from infini.ops._backends.triton.rows import placed, row_variants
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch

if TYPE_CHECKING:
    import triton.language as tl


@jit
def gated_norm(
    x: tl.tensor,
    g: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    sizes: tl.tuple,
    x_strides: tl.tuple,
    g_strides: tl.tuple,
    out_strides: tl.tuple,
    weight_strides: tl.tuple,
    bias_strides: tl.tuple,
    ONE_PASS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    lane = tl.arange(0, BLOCK_SIZE).to(tl.int64)[None, :]
    values = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32)
    squares = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32)
    for start in range(0, 1 if ONE_PASS else width, BLOCK_SIZE):
        mask = (row < rows) & (start + lane < width)
        values = widen(tl.load(cells(x, x_strides, sizes, row, start + lane), mask, 0.0))
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / width + eps)
    for start in range(0, 1 if ONE_PASS else width, BLOCK_SIZE):
        column = start + lane
        mask = (row < rows) & (column < width)
        if not ONE_PASS:
            values = widen(tl.load(cells(x, x_strides, sizes, row, column), mask, 0.0))
        gates = widen(tl.load(cells(g, g_strides, sizes, row, column), mask, 0.0))
        y = values * scale
        if weight is not None:
            y *= widen(tl.load(weight + column * weight_strides[0], column < width))
        if bias is not None:
            y += widen(tl.load(bias + column * bias_strides[0], column < width))
        tl.debug_barrier()  # In place, every thread's load must come before any store.
        store(cells(out, out_strides, sizes, row, column), y * gates / (1 + tl.exp(-gates)), mask)


def _launch(call: Call, BLOCK_ROWS: int, BLOCK_SIZE: int) -> Launch:
    given = placed({name: call[name] for name in ("x", "g", "out")})
    weight, bias = (None if t is None else planning.strides_of(t) for t in call.arguments[2:4])
    return Launch(
        (planning.blocks(given["rows"], BLOCK_ROWS),),
        **{name: name for name in call.declaration.positions} | given,
        weight_strides=weight,
        bias_strides=bias,
        ONE_PASS=call["x"].shape[-1] <= BLOCK_SIZE,
    )


IMPLEMENTATIONS = [
    planning.implementation(
        "rms_norm_gated",
        gated_norm,
        _launch,
        *row_variants(lambda call: call["x"]),
        unmeasured=True,
    )
]
