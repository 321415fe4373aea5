"""Reductions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from infini.ops._catalog.common.requirements import (
    require_dimension,
    require_ordered,
)
from infini.ops._catalog.common.shorthand import always
from infini.ops._errors import ArgumentIndexError
from infini.ops.declare import (
    Accuracy,
    Declaration,
    Kind,
    Make,
    Parameter,
    Result,
    output,
)
from infini.ops.declare._dtypes import widen
from infini.ops.declare._sizes import reduction_sizes


def _infer_argmax(input: Tensor, dim: int | None, keepdim: bool, out: Any) -> tuple[Result]:
    require_ordered("input", input)
    if dim is not None:
        require_dimension(dim, input)
    shape = []
    for index, size in enumerate(input.shape):
        if dim is not None and index != dim % input.dim():
            shape.append(size)
        elif size == 0:
            raise ArgumentIndexError(f"dimension {index} of `input` is empty, so it has no maximum")
        elif keepdim:
            shape.append(1)
    return (Result(tuple(shape), torch.int64),)


def _argmax_samples(make: Make) -> Iterator[dict[str, Any]]:
    for shape in ((1,), (13, 4), (3, 577), (2, 5, 64), (2, 131072)):
        yield {"input": make(*shape), "dim": -1}
    yield {"input": make(7, 5, 3), "dim": 1, "keepdim": True}
    yield {"input": make(7, 50), "keepdim": True}
    yield {"input": make(7, 50)}


DECLARATIONS = (
    Declaration(
        "argmax",
        "the index of the first maximum along `dim`, or in all of `input`, as int64",
        (
            Parameter("input"),
            Parameter("dim", Kind.INTEGER, None),
            Parameter("keepdim", Kind.FLAG, False),
            output(),
        ),
        infer=_infer_argmax,
        reference=lambda input, dim, keepdim, out: (widen(input).argmax(dim).reshape(out.shape),),
        sizes=lambda input, dim, *_: reduction_sizes(input, dim),
        flops=lambda input, *_: input.numel(),
        accuracy=Accuracy.EXACT,
        samples=_argmax_samples,
        eager=always(lambda input, dim, keepdim, out: input.argmax(dim, keepdim)),
    ),
)
