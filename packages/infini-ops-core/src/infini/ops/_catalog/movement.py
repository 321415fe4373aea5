"""Operators that move or convert values: `cast`, `copy`, `fill` and `cat`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from infini.ops._catalog.common.requirements import require_broadcast
from infini.ops._catalog.common.shorthand import PASSED_ON, always, scale_of
from infini.ops._errors import ArgumentIndexError, ArgumentTypeError, ArgumentValueError
from infini.ops.declare import (
    Accuracy,
    Call,
    Case,
    Declaration,
    Gradient,
    Kind,
    Make,
    Parameter,
    Residence,
    Result,
    Run,
    Work,
    output,
)
from infini.ops.declare._dtypes import FP8, SIGNED_TWINS, as_signed
from infini.ops.declare._sizes import bucket, coarse_shape, stored_bytes

_SHAPES = ((13, 4), (3, 70, 136), (2053,), ())


def _infer_cast(input: Tensor, out: Tensor | None, dtype: torch.dtype | None) -> tuple[Result]:
    if dtype is None:
        if out is None:
            raise ArgumentTypeError("give `out` or `dtype`")
        dtype = out.dtype
    return (Result(input.shape, dtype, input),)


def _cast_samples(make: Make) -> Iterator[dict[str, Any]]:
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for shape in _SHAPES:
            yield {"input": make(*shape), "dtype": dtype}
    for dtype in FP8:
        yield {"input": make(9, 64), "dtype": dtype}
        if make().is_floating_point():
            yield {"input": make(9, 64, dtype=dtype), "dtype": make().dtype}


def _infer_copy(src: Tensor, non_blocking: bool, out: Tensor | None) -> tuple[Result]:
    if out is None:
        return (Result(src.shape, src.dtype, src),)
    require_broadcast("src", src.shape, out.shape)
    return (Result(out.shape, out.dtype),)


def _copy_samples(make: Make) -> Iterator[dict[str, Any]]:
    for shape in _SHAPES:
        yield {"src": make(*shape)}
    yield {"src": make(64), "out": make(33, 64)}
    yield {"src": make(33, 1), "out": make(2, 33, 64).float()}
    yield {"src": make(9, 64), "out": make(9, 64, dtype=FP8[0])}


def _infer_fill(input: Tensor, value: Any, out: Tensor | None) -> tuple[Result]:
    if isinstance(value, Tensor) and value.dim() != 0:
        raise ArgumentValueError(
            f"`value` must be a number or a 0-d tensor, but has shape {list(value.shape)}"
        )
    return (Result(input.shape, input.dtype, input),)


def fill_into(out: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor) and value.device == out.device:
        return out.copy_(value)
    number = value.item() if isinstance(value, Tensor) else value
    if twin := SIGNED_TWINS.get(out.dtype):
        if not 0 <= number < 1 << out.element_size() * 8:
            raise ValueError(f"`value` cannot be converted to {out.dtype} without overflow")
        out.view(twin).fill_(as_signed(number, out.dtype))
        return out
    return out.fill_(number)


def _fill_samples(make: Make) -> Iterator[dict[str, Any]]:
    for shape in _SHAPES:
        yield {"input": make(*shape), "value": -1.3}
    yield {"input": make(33, 64), "value": 7}
    yield {"input": make(33, 64), "value": make()}


def _is_skipped(tensor: Tensor) -> bool:
    """Torch lets an empty vector join anything."""
    return tensor.dim() == 1 and tensor.shape[0] == 0


def _infer_cat(tensors: Sequence[Tensor], dim: int, out: Tensor | None) -> tuple[Result]:
    if not tensors:
        raise ArgumentValueError("`tensors` is empty; give at least one tensor")
    joined = [tensor for tensor in tensors if not _is_skipped(tensor)] or tensors
    shape = list(joined[0].shape)
    if not -len(shape) <= dim < len(shape):
        raise ArgumentIndexError(f"`dim` is {dim}, but the tensors have {len(shape)} dimensions")
    dim %= len(shape)
    for tensor in joined[1:]:
        sizes = list(tensor.shape)
        if len(sizes) != len(shape) or (
            sizes[:dim] + sizes[dim + 1 :] != shape[:dim] + shape[dim + 1 :]
        ):
            raise ArgumentValueError(
                f"`tensors` has shapes {list(joined[0].shape)} and {sizes}, which may differ "
                f"only in dimension {dim}"
            )
        shape[dim] += sizes[dim]
    try:
        dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    except RuntimeError as error:
        raise ArgumentTypeError(f"`tensors` have no common dtype: {error}") from None
    return (Result(shape, dtype, convertible=True),)


def _cat_gradients(grad: Tensor, tensors: Sequence[Tensor], dim: int, out: Any) -> list[Tensor]:
    parts = grad.split([0 if _is_skipped(tensor) else tensor.shape[dim] for tensor in tensors], dim)
    return [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _cat_sizes(tensors: Sequence[Tensor], dim: int, out: Tensor) -> dict[str, int]:
    return {
        "count": bucket(len(tensors)),
        "outer": bucket(math.prod(out.shape[:dim])),
        "inner": bucket(math.prod(out.shape[dim:])),
    }


def _cat_samples(make: Make) -> Iterator[dict[str, Any]]:
    yield {"tensors": [make(3, 8), make(5, 8)]}
    yield {"tensors": [make(70, 64), make(70, 136), make(70, 3)], "dim": 1}
    yield {"tensors": [make(2, 1 + i % 3, 40) for i in range(19)], "dim": -2}
    yield {"tensors": [make(0), make(4, 0), make(4, 5)], "dim": 1}
    yield {"tensors": [make(4, 16), make(4, 8).float()], "dim": -1}


def _direct_cat(call: Call) -> Run | None:
    if any(tensor.dtype != call["out"].dtype for tensor in call["tensors"]):
        return None
    return lambda tensors, dim, out: torch.cat(tensors, dim, out=out)


def _cast_case(device: torch.device) -> list[Case]:
    dtype, _, block, _ = scale_of(device)
    other = torch.bfloat16 if dtype is torch.float32 else torch.float32
    return [Case("cast", dtype, (block,), {"dtype": other})]


def _on_blocks(name: str, count: int, **fields: Any) -> Callable[[torch.device], list[Case]]:
    return lambda device: [
        Case(name, scale_of(device).dtype, (scale_of(device).block,) * count, **fields)
    ]


_CAST = always(lambda input, out: out.copy_(input))
_declare = functools.partial(Declaration, accuracy=Accuracy.EXACT)

DECLARATIONS = (
    _declare(
        "cast",
        "`input` in the dtype of `out`, or in `dtype`",
        (
            Parameter("input", in_place=True),
            output(),
            Parameter("dtype", Kind.DTYPE, None, keyword_only=True),
        ),
        infer=_infer_cast,
        reference=lambda input, out: (input.to(out.dtype, copy=True),),
        sizes=lambda input, out: {"shape": coarse_shape(out)},
        samples=_cast_samples,
        direct=_CAST,
        eager=_CAST,
        cases=_cast_case,
        gradients={"input": PASSED_ON},
    ),
    _declare(
        "copy",
        "`src`, broadcast and converted to `out`, which may be on another device",
        (
            Parameter("src", in_place=True, residence=Residence.ANYWHERE),
            Parameter("non_blocking", Kind.FLAG, False),
            output(),
        ),
        infer=_infer_copy,
        reference=lambda src, _, out: (src.to(out.device, out.dtype, copy=True).expand(out.shape),),
        sizes=lambda src, _, out: {"shape": coarse_shape(out), "src_shape": coarse_shape(src)},
        samples=_copy_samples,
        direct=always(lambda src, non_blocking, out: out.copy_(src, non_blocking)),
        eager=always(lambda src, non_blocking, out: out.copy_(src)),
        cases=_on_blocks("copy", 1, role="transposing", arrange=lambda x: (x.T,)),
        gradients={"src": PASSED_ON},
    ),
    _declare(
        "fill",
        "`value` in the shape and dtype of `input`",
        (
            Parameter("input", in_place=True),
            Parameter("value", Kind.OPERAND, residence=Residence.HOST_IF_SCALAR, trials=(2.5, 0)),
            output(),
        ),
        infer=_infer_fill,
        reference=lambda input, value, out: (fill_into(torch.empty_like(out), value),),
        sizes=lambda input, value, out: {"shape": coarse_shape(out)},
        samples=_fill_samples,
        details="It is a number or a 0-d tensor. A float converts for integer tensors.",
        direct=always(lambda input, value, out: fill_into(out, value)),
        work=lambda call: Work(0, stored_bytes(call["value"], call["out"])),
        eager=always(lambda input, value, out: out.fill_(value)),
        cases=_on_blocks("fill", 1, options={"value": 1.5}),
        gradients={"input": Gradient(lambda grad, *_: torch.zeros_like(grad)), "value": PASSED_ON},
    ),
    _declare(
        "cat",
        "`tensors` joined along `dim`",
        (Parameter("tensors", Kind.TENSORS), Parameter("dim", Kind.INTEGER, 0), output()),
        infer=_infer_cat,
        reference=lambda tensors, dim, out: (torch.cat([t.to(out.dtype) for t in tensors], dim),),
        sizes=_cat_sizes,
        samples=_cat_samples,
        direct=_direct_cat,
        eager=always(lambda tensors, dim, out: torch.cat(tensors, dim, out=out)),
        cases=_on_blocks("cat", 2, options={"dim": 1}, arrange=lambda *parts: (parts,)),
        gradients={"tensors": Gradient(_cat_gradients)},
    ),
)
