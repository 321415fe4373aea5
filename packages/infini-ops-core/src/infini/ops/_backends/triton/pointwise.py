"""One template for every formula of one or two broadcast operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from infini.ops._backends.triton import planning
from infini.ops._backends.triton.common import fma, locate, store, widen
from infini.ops._backends.triton.deferred import jit
from infini.ops._backends.triton.planning import Integer
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch, Options, Specialized

if TYPE_CHECKING:
    import triton.language as tl


_ZERO, _ONE = Specialized(0), Specialized(1)
_MAX_NARROW_INDEX = (1 << 31) - (1 << 20)


@jit
def _floor_quotient(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Python's `//`: one less than the floor where the quotient was rounded up to an integer."""
    quotient = tl.floor(tl.div_rn(x, y))
    remainder = tl.where(quotient == 0, x, fma(-quotient, y, x))
    is_above = ((remainder < 0) & (y > 0)) | ((remainder > 0) & (y < 0))
    quotient = tl.where(is_above, quotient - 1, quotient)
    return tl.where((tl.abs(x) == float("inf")) & (y != 0), x - x, quotient)


@jit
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
    elif FORMULA == "gelu_none_mul":
        result = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476)) * y
    elif FORMULA == "gelu_tanh_mul":  # (1 + tanh(z)) / 2 is sigmoid(2 * z).
        result = x / (1 + tl.exp(-1.5957691216057308 * x * (1 + 0.044715 * x * x))) * y
    else:
        tl.static_assert(FORMULA == "silu_mul")
        result = x / (1 + tl.exp(-x)) * y
    return result


@jit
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


@jit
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


def _options(*pairs: tuple[int, int]) -> list[Options]:
    return [Options(warps, None, {"BLOCK_SIZE": size}) for size, warps in pairs]


_VARIANTS = _options((1024, 4), (2048, 4))
_EXTRA_VARIANTS = _options((256, 1), (512, 4), (2048, 8), (4096, 8), (8192, 8))


_Layout = tuple[Sequence[Integer], Sequence[Sequence[Integer]]]


def _layout(shape: Sequence[int], tensors: Sequence[Tensor]) -> _Layout:
    """The inner sizes, and each tensor's strides, in the order that `tensors[0]` lies in memory."""
    strides = [planning.broadcast_strides(t.shape, t.stride(), len(shape)) for t in tensors]
    separate = planning.dimensions(shape, *strides)
    separate.sort(key=lambda dimension: dimension[1][0])
    sizes, steps = zip(*planning.merged(separate, len(tensors)), strict=True)
    aligned = tuple(map(planning.is_aligned, tensors))
    return _hinted(sizes[:-1], steps, aligned, planning.lanes(*tensors))


@planning.memoized
def _hinted(
    sizes: tuple[int, ...],
    steps: tuple[tuple[int, ...], ...],
    aligned: tuple[bool, ...],
    count: int,
) -> _Layout:
    strides = list(zip(*steps, strict=True))
    if (sizes and sizes[0] % count) or not planning.is_vectorizable(aligned[0], strides[0], count):
        return sizes, strides
    return [planning.multiple(size, count) for size in sizes[:1]] + list(sizes[1:]), [
        (_ZERO, *own[1:]) if own[0] == 0 else planning.hinted(is_aligned, own, count)
        for is_aligned, own in zip(aligned, strides, strict=True)
    ]


def _launch(
    block: int,
    formula: str,
    tensors: Sequence[Tensor],
    other: str | None = None,
    alpha: str | None = None,
    other_offset: Integer = _ZERO,
) -> Launch:
    """`tensors` are the output, the input and any other. Only the output's shape bounds it."""
    shape, count = tensors[0].shape, tensors[0].numel()
    layout: _Layout = (), [(_ONE,)] * len(tensors)
    for tensor in tensors:
        if tensor.shape != shape or not tensor.is_contiguous():
            layout = _layout(shape, tensors)
            break
    sizes, strides = layout
    return Launch(
        (planning.blocks(count, block),),
        input="input",
        out="out",
        other=other,
        alpha=alpha,
        other_offset=other_offset,
        num_elements=count,
        sizes=sizes,
        out_strides=strides[0],
        input_strides=strides[1],
        other_strides=strides[2] if len(strides) > 2 else None,
        FORMULA=formula,
        WIDE_INDEX=not sizes or count > _MAX_NARROW_INDEX,
    )


def _binary(call: Call, BLOCK_SIZE: int) -> Launch:
    input, other, *attributes, out = call.arguments
    tensors = [out, input, other] if isinstance(other, Tensor) else [out, input]
    formula = (attributes[0] or "div") if call.operator == "div" else call.operator
    alpha = "alpha" if formula in ("add", "sub") else None
    return _launch(BLOCK_SIZE, formula, tensors, other="other", alpha=alpha)


def _cast(call: Call, BLOCK_SIZE: int) -> Launch:
    return _launch(BLOCK_SIZE, "cast", call.arguments[::-1])


def _halves(call: Call, BLOCK_SIZE: int) -> Launch:
    input, out = call["input"], call["out"]
    formula = "silu_mul" if call.operator == "silu_and_mul" else f"gelu_{call['approximate']}_mul"
    offset = planning.multiple(out.shape[-1] * input.stride(-1), planning.lanes(input))
    return _launch(BLOCK_SIZE, formula, [out, input, input], other="input", other_offset=offset)


def declines_binary(call: Call) -> str | None:
    result = call.results[0].dtype
    if reason := planning.declines_non_floats(call):
        return reason
    if result not in (torch.float32, call["out"].dtype):
        return "it does not round a 16-bit result before converting it for `out`"
    return None


def _implementation(name: str, launch: Callable[..., Launch], **fields: Any) -> Any:
    return planning.implementation(
        name, pointwise, launch, lambda call: _VARIANTS, lambda call: _EXTRA_VARIANTS, **fields
    )


IMPLEMENTATIONS = [
    *(_implementation(n, _binary, declines=declines_binary) for n in ("add", "sub", "mul", "div")),
    _implementation("cast", _cast),
    *(_implementation(n, _halves, unmeasured=True) for n in ("silu_and_mul", "gelu_and_mul")),
]
