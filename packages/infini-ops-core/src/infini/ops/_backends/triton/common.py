"""Indexing and conversions, for kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infini.ops._backends.triton.deferred import INTERPRETED, constexpr, jit

if TYPE_CHECKING:
    import triton.language as tl

# A running maximum starts here: from -inf, differences would be NaN.
LOWEST = constexpr(-3.4028234663852886e38)


@jit
def locate(
    index: tl.tensor, sizes: tl.tuple, strides: tl.tuple, FIRST: tl.constexpr = 0
) -> tl.tensor:
    """The 64-bit offset of a flat index, with `strides` read from `FIRST`.

    Dimensions run from the fastest. The slowest needs no size.
    """
    offset = tl.full(index.shape, 0, tl.int64)
    for dim in tl.static_range(len(sizes)):
        size = sizes[dim].to(index.dtype)
        offset += (index % size).to(tl.int64) * strides[FIRST + dim]
        index //= size
    return offset + index.to(tl.int64) * strides[FIRST + len(sizes)]


@jit
def widen(values: tl.tensor) -> tl.tensor:
    if INTERPRETED and values.dtype == tl.bfloat16:
        values = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(
            tl.float32, bitcast=True
        )
    return values.to(tl.float32)


@jit
def narrow(values: tl.tensor, pointers: tl.tensor) -> tl.tensor:
    """Rounds fp32 to nearest even, in the type that `pointers` point to."""
    if INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        values = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return values.to(pointers.dtype.element_ty)


@jit
def round_to_tf32(values: tl.tensor) -> tl.tensor:
    """To nearest even. The tensor cores would truncate, and shrink every product."""
    bits = values.to(tl.uint32, bitcast=True)
    bits = tl.where(values == values, bits + 0xFFF + (bits >> 13 & 1), 0x7FC00000)
    return (bits >> 13 << 13).to(tl.float32, bitcast=True)


@jit
def store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(values, pointers), mask)


@jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        a, b, c = a.to(tl.float64), b.to(tl.float64), c.to(tl.float64)
    return tl.fma(a, b, c).to(tl.float32)


@jit
def cells(
    base: tl.tensor, strides: tl.tuple, sizes: tl.tuple, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """The first stride is along a row, and the rest `locate` the rows."""
    return base + locate(rows, sizes, strides, 1) + columns.to(tl.int64) * strides[0]
