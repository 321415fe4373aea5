"""One template for every formula of one or two broadcast operands."""

import triton
import triton.language as tl

from infini.ops._backends.triton.kernels.common import fma, locate, store, widen


@triton.jit
def _floor_quotient(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Python's `//`: one less than the floor where the quotient was rounded up to an integer."""
    quotient = tl.floor(tl.div_rn(x, y))
    remainder = tl.where(quotient == 0, x, fma(-quotient, y, x))
    is_above = ((remainder < 0) & (y > 0)) | ((remainder > 0) & (y < 0))
    quotient = tl.where(is_above, quotient - 1, quotient)
    return tl.where((tl.abs(x) == float("inf")) & (y != 0), x - x, quotient)


@triton.jit
def _apply(x: tl.tensor, y: tl.tensor, alpha: tl.tensor, FORMULA: tl.constexpr) -> tl.tensor:
    if FORMULA == "add":
        result = fma(y, tl.full(y.shape, alpha, tl.float32), x)
    elif FORMULA == "sub":
        result = fma(y, tl.full(y.shape, -alpha, tl.float32), x)
    elif FORMULA == "mul":
        result = x * y
    elif FORMULA == "div":
        result = tl.div_rn(x, y)
    elif FORMULA == "trunc":
        quotient = tl.div_rn(x, y)
        result = tl.where(quotient < 0, tl.ceil(quotient), tl.floor(quotient))
    elif FORMULA == "floor":
        result = _floor_quotient(x, y)
    else:
        tl.static_assert(FORMULA == "silu_mul")
        result = x / (1 + tl.exp(-x)) * y
    return result


@triton.jit
def _compute(
    inputs: tl.tensor,
    others: tl.tensor,
    outs: tl.tensor,
    alpha: tl.tensor,
    mask: tl.tensor,
    READS_OTHER: tl.constexpr,
    FORMULA: tl.constexpr,
) -> None:
    x = widen(tl.load(inputs, mask))
    if FORMULA != "cast":
        y = widen(tl.load(others, mask)) if READS_OTHER else tl.full(x.shape, others, tl.float32)
        x = _apply(x, y, alpha, FORMULA)
    store(outs, x, mask)


@triton.jit
def pointwise(
    input: tl.tensor,
    other: tl.tensor,
    out: tl.tensor,
    alpha: tl.tensor,
    num_elements: tl.tensor,
    sizes: tl.tuple,
    input_strides: tl.tuple,
    other_strides: tl.tuple,
    out_strides: tl.tuple,
    other_offset: tl.tensor,
    FORMULA: tl.constexpr,
    WIDE_INDEX: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """With no `other_strides`, `other` is a number or absent."""
    start = tl.program_id(0).to(tl.int64) * BLOCK_SIZE
    wide_index = start + tl.arange(0, BLOCK_SIZE)
    index = wide_index if WIDE_INDEX else wide_index.to(tl.int32)
    inputs = input + locate(index, sizes, input_strides)
    outs = out + locate(index, sizes, out_strides)
    READS_OTHER: tl.constexpr = other_strides is not None
    if READS_OTHER:
        other = other + other_offset + locate(index, sizes, other_strides)
    # Whole blocks need no mask, so they get wide loads whatever the length.
    if start + BLOCK_SIZE <= num_elements:
        _compute(inputs, other, outs, alpha, None, READS_OTHER, FORMULA)
    else:
        _compute(inputs, other, outs, alpha, wide_index < num_elements, READS_OTHER, FORMULA)
