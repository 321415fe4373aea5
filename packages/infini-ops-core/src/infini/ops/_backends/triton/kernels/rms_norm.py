"""RMS normalisation, a few rows to a program."""

import triton
import triton.language as tl

from infini.ops._backends.triton.kernels.common import locate, store, widen


@triton.jit
def rms_norm(
    input: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    sizes: tl.tuple,
    input_strides: tl.tuple,
    out_strides: tl.tuple,
    input_step: tl.tensor,
    weight_step: tl.tensor,
    out_step: tl.tensor,
    ONE_PASS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """`sizes` and the strides place the rows; the steps are the strides along one."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    lane = tl.arange(0, BLOCK_SIZE).to(tl.int64)[None, :]
    inputs = input + locate(row, sizes, input_strides)
    outs = out + locate(row, sizes, out_strides)
    if ONE_PASS:
        mask = (row < rows) & (lane < width)
        x = widen(tl.load(inputs + lane * input_step, mask, 0.0))
        gain = widen(tl.load(weight + lane * weight_step, lane < width))
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + eps)
        store(outs + lane * out_step, x * scale * gain, mask)
    else:
        squares = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32)
        for start in range(0, width, BLOCK_SIZE):
            column = start + lane
            x = widen(tl.load(inputs + column * input_step, (row < rows) & (column < width), 0.0))
            squares += x * x
        scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / width + eps)
        for start in range(0, width, BLOCK_SIZE):
            column = start + lane
            mask = (row < rows) & (column < width)
            x = widen(tl.load(inputs + column * input_step, mask))
            gain = widen(tl.load(weight + column * weight_step, column < width))
            store(outs + column * out_step, x * scale * gain, mask)
