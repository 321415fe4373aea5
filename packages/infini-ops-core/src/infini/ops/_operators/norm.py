"""Normalisations."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from infini.ops._errors import ArgumentTypeError, ArgumentValueError
from infini.ops._operators.checking import require_floating, require_rows
from infini.ops._operators.declaration import (
    Accuracy,
    Declaration,
    Kind,
    Make,
    Parameter,
    Result,
    ShortForm,
    output,
)
from infini.ops._operators.dtypes import widen
from infini.ops._operators.sizes import row_sizes


def _infer_rms_norm(input: Tensor, weight: Tensor, eps: Any, out: Tensor | None) -> tuple[Result]:
    require_rows("input", input)
    require_floating("weight", weight)
    if isinstance(eps, complex):
        raise ArgumentTypeError("`eps` must be a real number")
    if tuple(weight.shape) != tuple(input.shape[-1:]):
        raise ArgumentValueError(
            f"`weight` has shape {list(weight.shape)}, but the last dimension of `input` needs "
            f"{list(input.shape[-1:])}"
        )
    return (Result(input.shape, input.dtype),)


def normalize(input: Tensor, eps: float) -> Tensor:
    wide = widen(input)
    return wide * wide.square().mean(-1, keepdim=True).add_(eps).rsqrt_()


def _rms_norm_samples(make: Make) -> Iterator[dict[str, Any]]:
    for *rows, width in ((1,), (13, 4), (7, 32, 128), (3, 577), (300, 1032), (2, 40000)):
        yield {"input": make(*rows, width), "weight": make(width)}
    yield {"input": make(5, 4096), "weight": make(4096).float(), "eps": 0.5}


DECLARATIONS = (
    Declaration(
        "rms_norm",
        "`input / sqrt(mean(input ** 2) + eps) * weight` over the last dimension",
        (
            Parameter("input", in_place=True),
            Parameter("weight"),
            Parameter("eps", Kind.NUMBER, 1e-6, trials=(1e-6, 2.5)),
            output(),
        ),
        infer=_infer_rms_norm,
        reference=lambda input, weight, eps, out: (normalize(input, eps) * widen(weight),),
        sizes=row_sizes,
        flops=lambda input, *_: 4 * input.numel(),
        accuracy=Accuracy.POINTWISE,
        samples=_rms_norm_samples,
        short_forms=(ShortForm(("input", "weight", "out")),),
    ),
)
