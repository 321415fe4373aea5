"""The backward passes of the RMS norm and of SwiGLU, some rows to a program."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from infini.ops._backends.triton import planning
from infini.ops._backends.triton.common import cells, store, widen
from infini.ops._backends.triton.deferred import jit
from infini.ops.declare import bucket
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch, Launches, Options

if TYPE_CHECKING:
    import triton.language as tl

_MAX_WIDTH = 16384
# Programs sum the weight's gradient over their own rows, and a second kernel over the programs.
_PROGRAMS, _SUMMED_ROWS, _SUMMED_COLUMNS = 1024, 256, 16


@jit
def norm_backward(
    grad: tl.tensor,
    input: tl.tensor,
    weight: tl.tensor,
    input_grad: tl.tensor,
    parts: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    sizes: tl.tuple,
    grad_strides: tl.tuple,
    input_strides: tl.tuple,
    input_grad_strides: tl.tuple,
    weight_strides: tl.tuple,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SIZE)[None, :]
    total = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32)
    if weight is not None:
        factors = widen(tl.load(weight + column * weight_strides[0], column < width, 0.0))
        factors += weight_offset
    for first in range(program * BLOCK_ROWS, rows, tl.num_programs(0) * BLOCK_ROWS):
        row = first + tl.arange(0, BLOCK_ROWS).to(tl.int64)[:, None]
        mask = (row < rows) & (column < width)
        values = widen(tl.load(cells(input, input_strides, sizes, row, column), mask, 0.0))
        grads = widen(tl.load(cells(grad, grad_strides, sizes, row, column), mask, 0.0))
        weighted = grads if weight is None else grads * factors
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
        along = tl.sum(weighted * values, 1, keep_dims=True) * scale / width
        norms = tl.where(mask, values * scale, 0.0)
        total += grads * norms
        targets = cells(input_grad, input_grad_strides, sizes, row, column)
        store(targets, (weighted - norms * along) * scale, mask)
    if weight is not None:
        tl.store(parts + program * width + column, tl.sum(total, 0, keep_dims=True), column < width)


@jit
def sum_parts(
    parts: tl.tensor,
    weight_grad: tl.tensor,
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
    store(weight_grad + column * step, tl.sum(total, 0), column < width)


@jit
def swiglu_backward(
    grad: tl.tensor,
    input: tl.tensor,
    gate: tl.tensor,
    input_grad: tl.tensor,
    gate_grad: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    sizes: tl.tuple,
    grad_strides: tl.tuple,
    input_strides: tl.tuple,
    gate_strides: tl.tuple,
    input_grad_strides: tl.tuple,
    gate_grad_strides: tl.tuple,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(width, BLOCK_SIZE)
    row = program // strips * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = program % strips * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
    mask = (row < rows) & (column < width)
    grads = widen(tl.load(cells(grad, grad_strides, sizes, row, column), mask))
    values = widen(tl.load(cells(input, input_strides, sizes, row, column), mask))
    gates = widen(tl.load(cells(gate, gate_strides, sizes, row, column), mask))
    share = 1 / (1 + tl.exp(-gates))
    store(cells(input_grad, input_grad_strides, sizes, row, column), grads * gates * share, mask)
    slopes = values * share * (1 + gates * (1 - share))
    store(cells(gate_grad, gate_grad_strides, sizes, row, column), grads * slopes, mask)


def _rows_of(call: Call, *names: str) -> dict[str, Any]:
    """Those tensors, which have one shape, with all that places their rows."""
    tensors = [torch.atleast_1d(call[name]) for name in names]
    sizes, strides = planning.located(*tensors)
    return {
        **{name: name for name in names},
        **{f"{name}_strides": own for name, own in zip(names, strides, strict=True)},
        "rows": tensors[0].shape[:-1].numel(),
        "width": planning.multiple(tensors[0].shape[-1], planning.lanes(tensors[0])),
        "sizes": sizes,
    }


def _width(call: Call) -> int:
    return call["input"].shape[-1:].numel()  # type: ignore[no-any-return]


def _launch_norm(call: Call, BLOCK_ROWS: int, BLOCK_SIZE: int) -> Launch | Launches:
    given, weight = _rows_of(call, "grad", "input", "input_grad"), call["weight"]
    given |= {name: name for name in ("weight", "eps", "weight_offset")}
    count = min(planning.blocks(given["rows"], 2 * BLOCK_ROWS), _PROGRAMS)
    if weight is None:
        return Launch((count,), **given, parts=None, weight_strides=None)
    given |= {"parts": "parts", "BLOCK_ROWS": BLOCK_ROWS, "BLOCK_SIZE": BLOCK_SIZE}
    launches = Launches(parts=((count, len(weight)), torch.float32))
    strides = planning.strides_of(weight)
    launches.add(norm_backward, Launch((count,), **given, weight_strides=strides))
    summing = Launch(
        (planning.blocks(len(weight), _SUMMED_COLUMNS),),
        parts="parts",
        weight_grad="weight_grad",
        count=count,
        width=given["width"],
        step=call["weight_grad"].stride(0),
        ROWS=_SUMMED_ROWS,
        COLUMNS=_SUMMED_COLUMNS,
    )
    launches.add(sum_parts, summing, Options(4, 1, {}))
    return launches


def _launch_swiglu(call: Call, BLOCK_ROWS: int, BLOCK_SIZE: int) -> Launch:
    given = _rows_of(call, *call.declaration.positions)
    strips = planning.blocks(_width(call), BLOCK_SIZE)
    return Launch((planning.blocks(given["rows"], BLOCK_ROWS) * strips,), **given)


def _options(widest: int, *shapes: tuple[int, int]) -> planning.Variants:
    """Each shape is the least elements in a program, and the elements per warp."""

    def options(call: Call) -> list[Options]:
        size = min(bucket(_width(call)), widest)
        tiles = ((max(1, least // size), each) for least, each in shapes)
        found = dict.fromkeys((rows, min(32, max(1, rows * size // each))) for rows, each in tiles)
        return [Options(warps, None, {"BLOCK_ROWS": r, "BLOCK_SIZE": size}) for r, warps in found]

    return options


def _declines(call: Call) -> str | None:
    if call["input"].numel() == 0:
        return "it takes no empty input"
    if call.operator == "rms_norm_backward" and _width(call) > _MAX_WIDTH:
        return f"it takes rows of up to {_MAX_WIDTH}"
    return planning.declines_non_floats(call)


IMPLEMENTATIONS = [
    planning.implementation(
        name,
        kernel,
        launch,
        _options(widest, (2048, 512), (1024, 256)),
        _options(widest, (4096, 1024), (8192, 512)),
        _declines,
        unmeasured=True,
    )
    for name, kernel, launch, widest in (
        ("rms_norm_backward", norm_backward, _launch_norm, _MAX_WIDTH),
        ("swiglu_backward", swiglu_backward, _launch_swiglu, 1024),
    )
]
