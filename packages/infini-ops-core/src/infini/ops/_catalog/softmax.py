"""The softmaxes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import infini.ops as ops
from infini.ops._catalog.common.requirements import (
    require_dimension,
    require_floating,
    require_real,
    require_rows,
)
from infini.ops._catalog.common.shorthand import always
from infini.ops._errors import ArgumentTypeError, ArgumentValueError
from infini.ops.declare import (
    Accuracy,
    Autocast,
    Call,
    Declaration,
    Gradient,
    Kind,
    Make,
    Parameter,
    Result,
    Run,
    output,
)
from infini.ops.declare._dtypes import widen
from infini.ops.declare._sizes import bucket, reduction_sizes

_SHAPES = ((1,), (13, 4), (3, 577), (2, 5, 64), (2, 131072))


def _infer_softmax(input: Tensor, dim: int, dtype: torch.dtype | None, out: Any) -> tuple[Result]:
    require_dimension(dim, input)
    if dtype is None or input.is_complex():
        require_floating("input", input)
    elif not dtype.is_floating_point:
        raise ArgumentTypeError(f"`dtype` must be a floating-point dtype, not {dtype}")
    return (Result(input.shape, dtype or input.dtype),)


def _gradient(settings: Callable[..., dict[str, Any]]) -> dict[str, Gradient]:
    """`settings` takes the arguments between `input` and `out`."""

    def formula(grad: Tensor, input: Any, *rest: Any) -> Tensor:
        return ops.softmax_backward(grad, rest[-1], **settings(*rest[:-1]))

    return {"input": Gradient(formula, ("out",))}


def _softmax_samples(make: Make) -> Iterator[dict[str, Any]]:
    for shape in (*_SHAPES, ()):
        yield {"input": make(*shape)}
    yield {"input": make(7, 5, 3), "dim": 1}
    yield {"input": make(9, 40), "dim": 0, "dtype": torch.float32}


def _infer_scaled(input: Tensor, scale: Any, out: Any) -> tuple[Result]:
    require_rows("input", input)
    require_real(scale=scale)
    return (Result(input.shape, input.dtype),)


def _infer_causal(input: Tensor, out: Any) -> tuple[Result]:
    require_floating("input", input)
    if input.dim() < 2:
        raise ArgumentValueError(f"`input` must have shape [..., Q, K], not {list(input.shape)}")
    return (Result(input.shape, input.dtype),)


def hidden_columns(scores: Tensor) -> Tensor:
    queries, keys = scores.shape[-2:]
    return scores.new_ones((queries, keys), dtype=torch.bool).triu_(1 + keys - queries)


def _causal_reference(input: Tensor, out: Tensor) -> tuple[Tensor]:
    hidden = hidden_columns(input)
    return (widen(input).masked_fill(hidden, -math.inf).softmax(-1).masked_fill_(hidden, 0),)


def _causal_samples(make: Make) -> Iterator[dict[str, Any]]:
    for shape in ((1, 1), (3, 577), (2, 4, 17, 17), (5, 3), (2, 131072)):
        yield {"input": make(*shape)}


def _eager_causal(call: Call) -> Run:
    hidden = hidden_columns(call["input"])
    return lambda input, out: input.masked_fill(hidden, -math.inf).softmax(-1)


_INPUT = Parameter("input", in_place=True)
_AUTOCAST = Autocast(widens_like="softmax.int")

DECLARATIONS = (
    Declaration(
        "softmax",
        "the softmax along `dim`, of `input` in `dtype` if one is given",
        (
            _INPUT,
            Parameter("dim", Kind.INTEGER, -1),
            Parameter("dtype", Kind.DTYPE, None),
            output(),
        ),
        infer=_infer_softmax,
        reference=lambda input, dim, dtype, out: (widen(input.to(out.dtype)).softmax(dim),),
        sizes=lambda input, dim, *_: reduction_sizes(input, dim),
        flops=lambda input, *_: 5 * input.numel(),
        accuracy=Accuracy.POINTWISE,
        samples=_softmax_samples,
        eager=always(lambda input, dim, dtype, out: input.softmax(dim, dtype)),
        gradients=_gradient(lambda dim, dtype: {"dim": dim}),
        autocast=_AUTOCAST,
    ),
    Declaration(
        "scaled_softmax",
        "`softmax(input * scale)` over the last dimension",
        (_INPUT, Parameter("scale", Kind.NUMBER, trials=(0.5, -2)), output()),
        infer=_infer_scaled,
        reference=lambda input, scale, out: ((widen(input) * scale).softmax(-1),),
        sizes=lambda input, *_: reduction_sizes(input, -1),
        flops=lambda input, *_: 6 * input.numel(),
        accuracy=Accuracy.POINTWISE,
        samples=lambda make: ({"input": make(*shape), "scale": 0.7} for shape in _SHAPES),
        eager=always(lambda input, scale, out: (input * scale).softmax(-1)),
        gradients=_gradient(lambda scale: {"scale": scale}),
        autocast=_AUTOCAST,
    ),
    Declaration(
        "causal_softmax",
        "the softmax of `[..., Q, K]` in which row `i` keeps columns up to `i + K - Q`",
        (_INPUT, output()),
        infer=_infer_causal,
        reference=_causal_reference,
        sizes=lambda input, out: reduction_sizes(input, -1) | {"q": bucket(input.shape[-2])},
        flops=lambda input, out: 5 * input.numel(),
        accuracy=Accuracy.POINTWISE,
        samples=_causal_samples,
        details="A row with none is zeros.",
        eager=_eager_causal,
        gradients=_gradient(lambda: {"causal": True}),
        autocast=_AUTOCAST,
    ),
)
