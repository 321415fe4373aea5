"""The backward passes of the gated activations and of the softmaxes, some rows to a program."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from infini.ops._backends.triton import planning
from infini.ops._backends.triton.common import cells, store, widen
from infini.ops._backends.triton.deferred import jit
from infini.ops._backends.triton.rows import placed, row_variants
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch

if TYPE_CHECKING:
    import triton.language as tl

_STRIP = 1024


@jit
def gated_backward(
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
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each activation is its input times a `share`, whose derivative is `rise`."""
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(width, BLOCK_SIZE)
    row = program // strips * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = program % strips * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
    mask = (row < rows) & (column < width)
    grads = widen(tl.load(cells(grad, grad_strides, sizes, row, column), mask))
    values = widen(tl.load(cells(input, input_strides, sizes, row, column), mask))
    x = widen(tl.load(cells(gate, gate_strides, sizes, row, column), mask))
    if ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        rise = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif ACTIVATION == "gelu_tanh":
        share = 1 / (1 + tl.exp(-1.5957691216057308 * x * (1 + 0.044715 * x * x)))
        rise = share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    else:
        share = 1 / (1 + tl.exp(-x))
        rise = share * (1 - share)
    store(cells(input_grad, input_grad_strides, sizes, row, column), grads * x * share, mask)
    slopes = values * (share + x * rise)
    store(cells(gate_grad, gate_grad_strides, sizes, row, column), grads * slopes, mask)


@jit
def softmax_backward(
    grad: tl.tensor,
    result: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    queries: tl.tensor,
    sizes: tl.tuple,
    grad_strides: tl.tuple,
    result_strides: tl.tuple,
    out_strides: tl.tuple,
    ONE_PASS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """It is causal unless `queries` is `None`."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    lane = tl.arange(0, BLOCK_SIZE).to(tl.int64)[None, :]
    seen = width if queries is None else row % queries + 1 + width - queries
    grads = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32)
    shares = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32)
    mean = tl.zeros((BLOCK_ROWS, 1), tl.float32)
    for is_writing in tl.static_range(2):
        for start in range(0, 1 if ONE_PASS else width, BLOCK_SIZE):
            column = start + lane
            mask = (row < rows) & (column < width)
            if not (ONE_PASS and is_writing):
                shares = widen(tl.load(cells(result, result_strides, sizes, row, column), mask, 0))
                grads = widen(tl.load(cells(grad, grad_strides, sizes, row, column), mask, 0))
                grads = tl.where(column < seen, grads, 0.0)
            if is_writing:
                slopes = shares * (grads - mean) * scale
                store(cells(out, out_strides, sizes, row, column), slopes, mask)
            else:
                mean += tl.sum(grads * shares, 1, keep_dims=True)


def _launch_gated(call: Call, BLOCK_ROWS: int, BLOCK_SIZE: int) -> Launch:
    names = ("grad", "input", "gate", "input_grad", "gate_grad")
    given = placed({name: torch.atleast_1d(call[name]) for name in names})
    strips = planning.blocks(call["input"].shape[-1:].numel(), BLOCK_SIZE)
    count = planning.blocks(given["rows"], BLOCK_ROWS) * strips
    return Launch((count,), **given, ACTIVATION=call["activation"])


def _in_rows(call: Call, name: str = "result") -> Tensor:
    """With the reduced dimension last."""
    return torch.atleast_1d(call[name]).movedim(call["dim"], -1)  # type: ignore[no-any-return]


def _launch_softmax(call: Call, BLOCK_ROWS: int, BLOCK_SIZE: int) -> Launch:
    given = placed({name: _in_rows(call, name) for name in ("grad", "result", "out")})
    return Launch(
        (planning.blocks(given["rows"], BLOCK_ROWS),),
        **given,
        scale="scale",
        queries=call["result"].shape[-2] if call["causal"] else None,
        ONE_PASS=_in_rows(call).shape[-1] <= BLOCK_SIZE,
    )


IMPLEMENTATIONS = [
    planning.implementation(
        "gated_activation_backward",
        gated_backward,
        _launch_gated,
        *row_variants(lambda call: torch.atleast_1d(call["input"])[..., :_STRIP]),
        unmeasured=True,
    ),
    planning.implementation(
        "softmax_backward",
        softmax_backward,
        _launch_softmax,
        *row_variants(_in_rows),
        unmeasured=True,
    ),
]
