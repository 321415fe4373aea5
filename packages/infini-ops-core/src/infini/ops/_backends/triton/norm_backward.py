"""The backward passes of the RMS and layer norms, some rows to a program."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from infini.ops._backends.triton import planning
from infini.ops._backends.triton.common import cells, store, widen
from infini.ops._backends.triton.deferred import jit
from infini.ops._backends.triton.rows import placed, row_variants
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch, Launches, Options

if TYPE_CHECKING:
    import triton.language as tl

_MAX_WIDTH = 16384
# Programs sum the weight's and bias's gradients over their rows, and a second kernel over them.
_ELEMENTS_AT_ONCE, _SUMMED_ROWS, _SUMMED_COLUMNS = 1 << 20, 256, 16


@jit
def norm_backward(
    grad: tl.tensor,
    input: tl.tensor,
    weight: tl.tensor,
    residual_grad: tl.tensor,
    input_grad: tl.tensor,
    weight_parts: tl.tensor,
    bias_parts: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    sizes: tl.tuple,
    grad_strides: tl.tuple,
    input_strides: tl.tuple,
    residual_grad_strides: tl.tuple,
    input_grad_strides: tl.tuple,
    weight_strides: tl.tuple,
    CENTRED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SIZE)[None, :]
    of_weight = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32)
    of_bias = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32)
    if weight is not None:
        factors = widen(tl.load(weight + column * weight_strides[0], column < width, 0.0)) + offset
    later = program * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    exists, step = (later < rows) & (column < width), tl.num_programs(0) * BLOCK_ROWS
    next_values = tl.load(cells(input, input_strides, sizes, later, column), exists, 0.0)
    next_grads = tl.load(cells(grad, grad_strides, sizes, later, column), exists, 0.0)
    for first in range(program * BLOCK_ROWS, rows, step):
        row = first + tl.arange(0, BLOCK_ROWS).to(tl.int64)[:, None]
        mask = (row < rows) & (column < width)
        values, grads = widen(next_values), widen(next_grads)
        # The next rows are on their way while these are summed.
        exists = (row + step < rows) & (column < width)
        next_values = tl.load(cells(input, input_strides, sizes, row + step, column), exists, 0.0)
        next_grads = tl.load(cells(grad, grad_strides, sizes, row + step, column), exists, 0.0)
        weighted = grads if weight is None else grads * factors
        if CENTRED:
            values = tl.where(mask, values - tl.sum(values, 1, keep_dims=True) / width, 0.0)
            weighted -= tl.sum(weighted, 1, keep_dims=True) / width
            of_bias += grads
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
        along = tl.sum(weighted * values, 1, keep_dims=True) * scale / width
        norms = tl.where(mask, values * scale, 0.0)
        of_weight += grads * norms
        result = (weighted - norms * along) * scale
        if residual_grad is not None:
            added = cells(residual_grad, residual_grad_strides, sizes, row, column)
            result += widen(tl.load(added, mask))
        store(cells(input_grad, input_grad_strides, sizes, row, column), result, mask)
    places, is_inside = program * width + column, column < width
    if weight_parts is not None:
        tl.store(weight_parts + places, tl.sum(of_weight, 0, keep_dims=True), is_inside)
    if bias_parts is not None:
        tl.store(bias_parts + places, tl.sum(of_bias, 0, keep_dims=True), is_inside)


@jit
def sum_parts(
    parts: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    step: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, count, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(parts + row * width + column, (row < count) & (column < width), 0.0)
    store(sums + column * step, tl.sum(total, 0), column < width)


def _launch(call: Call, **tile: int) -> Launch | Launches:
    is_centred = call.operator == "layer_norm_backward"
    added = ["residual_grad"] * (not is_centred and call["residual_grad"] is not None)
    given = dict.fromkeys(("residual_grad", "residual_grad_strides", "weight_parts", "bias_parts"))
    given |= placed({name: call[name] for name in ("grad", "input", "input_grad", *added)})
    weight, width = call["weight"], call["input"].shape[-1]
    given |= {"weight": "weight", "eps": "eps", "CENTRED": is_centred}
    given["weight_strides"] = None if weight is None else planning.strides_of(weight)
    given["offset"] = 0.0 if is_centred else float(call["weight_offset"])
    most = max(_ELEMENTS_AT_ONCE // (tile["BLOCK_ROWS"] * tile["BLOCK_SIZE"]), 128)
    count = min(planning.blocks(call["input"].numel() // width, 2 * tile["BLOCK_ROWS"]), most)
    summed = [name for name in ("weight", "bias")[: 1 + is_centred] if call[name] is not None]
    if not summed:
        return Launch((count,), **given)
    launches = Launches(**{f"{name}_parts": ((count, width), torch.float32) for name in summed})
    given |= {name: name for name in launches.scratch}
    launches.add(norm_backward, Launch((count,), **given, **tile))
    for name in summed:
        summing = Launch(
            (planning.blocks(width, _SUMMED_COLUMNS),),
            parts=f"{name}_parts",
            sums=f"{name}_grad",
            count=count,
            width=planning.multiple(width, 4),
            step=call[f"{name}_grad"].stride(0),
            ROWS=_SUMMED_ROWS,
            COLUMNS=_SUMMED_COLUMNS,
        )
        launches.add(sum_parts, summing, Options(4, 1, {}))
    return launches


def _declines(call: Call) -> str | None:
    if call["input"].numel() == 0:
        return "it takes no empty input"
    if call["input"].shape[-1] > _MAX_WIDTH:
        return f"it takes rows of up to {_MAX_WIDTH}"
    return planning.declines_non_floats(call)


IMPLEMENTATIONS = [
    planning.implementation(
        name,
        norm_backward,
        _launch,
        *row_variants(lambda call: call["input"]),
        _declines,
        unmeasured=True,
    )
    for name in ("rms_norm_backward", "layer_norm_backward")
]
