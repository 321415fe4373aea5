"""Layer normalisation, a few rows to a program."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infini.ops._backends.triton import planning
from infini.ops._backends.triton.common import cells, store, widen
from infini.ops._backends.triton.deferred import jit
from infini.ops._backends.triton.rows import row_variants, rows_launch
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch

if TYPE_CHECKING:
    import triton.language as tl


@jit
def layer_norm(
    input: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    sizes: tl.tuple,
    input_strides: tl.tuple,
    out_strides: tl.tuple,
    weight_step: tl.tensor,
    bias_step: tl.tensor,
    ONE_PASS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """`weight` and `bias` may be `None`."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    lane = tl.arange(0, BLOCK_SIZE).to(tl.int64)[None, :]
    x = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32)
    sums = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32)
    for start in range(0, 1 if ONE_PASS else width, BLOCK_SIZE):
        mask = (row < rows) & (start + lane < width)
        x = widen(tl.load(cells(input, input_strides, sizes, row, start + lane), mask, 0.0))
        sums += x
    mean = tl.sum(sums, 1, keep_dims=True) / width
    squares = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32)
    for start in range(0, 1 if ONE_PASS else width, BLOCK_SIZE):
        mask = (row < rows) & (start + lane < width)
        if not ONE_PASS:
            x = widen(tl.load(cells(input, input_strides, sizes, row, start + lane), mask, 0.0))
        centred = tl.where(mask, x - mean, 0.0)
        squares += centred * centred
    scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / width + eps)
    for start in range(0, 1 if ONE_PASS else width, BLOCK_SIZE):
        column = start + lane
        mask = (row < rows) & (column < width)
        if not ONE_PASS:
            x = widen(tl.load(cells(input, input_strides, sizes, row, column), mask, 0.0))
        y = (x - mean) * scale
        if weight is not None:
            y *= widen(tl.load(weight + column * weight_step, column < width))
        if bias is not None:
            y += widen(tl.load(bias + column * bias_step, column < width))
        store(cells(out, out_strides, sizes, row, column), y, mask)


def _launch(call: Call, BLOCK_ROWS: int, BLOCK_SIZE: int) -> Launch:
    steps = {
        f"{name}_step": None if call[name] is None else planning.strides_of(call[name])[0]
        for name in ("weight", "bias")
    }
    return rows_launch(
        {"input_strides": call["input"], "out_strides": call["out"]},
        BLOCK_ROWS,
        BLOCK_SIZE,
        weight="weight",
        bias="bias",
        out="out",
        eps="eps",
        **steps,
    )


def _declines(call: Call) -> str | None:
    affine = [call[name].shape for name in ("weight", "bias") if call[name] is not None]
    if any(len(shape) > 1 for shape in (call["normalized_shape"] or (), *affine)):
        return "it normalises one dimension only"
    return planning.declines_non_floats(call)


IMPLEMENTATIONS = [
    planning.implementation(
        "layer_norm", layer_norm, _launch, *row_variants(lambda call: call["input"]), _declines
    )
]
