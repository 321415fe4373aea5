"""The three softmaxes, a few rows to a program."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from infini.ops._backends.triton import planning
from infini.ops._backends.triton.common import LOWEST, cells, store, widen
from infini.ops._backends.triton.deferred import jit
from infini.ops._backends.triton.rows import row_variants, rows_launch
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch

if TYPE_CHECKING:
    import triton.language as tl


@jit
def _scores(
    pointers: tl.tensor, mask: tl.tensor, is_seen: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    x = widen(tl.load(pointers, mask, 0.0))
    if scale is not None:
        x *= scale
    return tl.where(is_seen, x, -float("inf"))


@jit
def softmax(
    input: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    queries: tl.tensor,
    sizes: tl.tuple,
    input_strides: tl.tuple,
    out_strides: tl.tuple,
    ONE_PASS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """`scale` may be `None`. It is causal unless `queries` is."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    lane = tl.arange(0, BLOCK_SIZE).to(tl.int64)[None, :]
    seen = width if queries is None else row % queries + 1 + width - queries
    powers = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32)
    peak = tl.full((BLOCK_ROWS, 1), LOWEST, tl.float32)
    total = tl.zeros((BLOCK_ROWS, 1), tl.float32)
    for start in range(0, 1 if ONE_PASS else width, BLOCK_SIZE):
        column = start + lane
        mask = (row < rows) & (column < width)
        x = _scores(cells(input, input_strides, sizes, row, column), mask, column < seen, scale)
        highest = tl.maximum(peak, tl.max(x, 1, keep_dims=True))
        powers = tl.exp(x - highest)
        total = total * tl.exp(peak - highest) + tl.sum(powers, 1, keep_dims=True)
        peak = highest
    for start in range(0, 1 if ONE_PASS else width, BLOCK_SIZE):
        column = start + lane
        mask = (row < rows) & (column < width)
        if not ONE_PASS:
            x = _scores(cells(input, input_strides, sizes, row, column), mask, column < seen, scale)
            powers = tl.exp(x - peak)
        result = tl.where(column < seen, powers * (1 / total), 0.0)
        store(cells(out, out_strides, sizes, row, column), result, mask)


def _in_rows(call: Call, name: str) -> Tensor:
    """With the reduced dimension last."""
    tensor: Tensor = call[name]
    if call.operator != "softmax":
        return tensor
    return tensor.movedim(call["dim"], -1) if tensor.dim() else tensor[None]


def _launch(call: Call, BLOCK_ROWS: int, BLOCK_SIZE: int) -> Launch:
    return rows_launch(
        {"input_strides": _in_rows(call, "input"), "out_strides": _in_rows(call, "out")},
        BLOCK_ROWS,
        BLOCK_SIZE,
        out="out",
        scale="scale" if call.operator == "scaled_softmax" else None,
        queries=call["input"].shape[-2] if call.operator == "causal_softmax" else None,
    )


def _declines(call: Call) -> str | None:
    if call.operator == "softmax" and call["dtype"] is not None:
        return "it takes no `dtype`"
    return planning.declines_non_floats(call)


IMPLEMENTATIONS = [
    planning.implementation(
        name,
        softmax,
        _launch,
        *row_variants(lambda call: _in_rows(call, "input")),
        _declines,
        unmeasured=name != "softmax",
    )
    for name in ("softmax", "scaled_softmax", "causal_softmax")
]
