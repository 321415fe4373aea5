"""Embeddings of tokens."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import infini.ops as ops
from infini.ops import _torch_probes
from infini.ops._catalog.common.indexing import (
    integers,
    put_rows,
    random_indices,
    shortened,
    take_rows,
    where_valid,
)
from infini.ops._catalog.common.requirements import (
    require_floating,
    require_indices,
    require_shape,
)
from infini.ops._catalog.common.shorthand import always
from infini.ops._errors import ArgumentIndexError
from infini.ops.declare import (
    Accuracy,
    Call,
    Declaration,
    Gradient,
    Kind,
    Make,
    Parameter,
    Result,
    ShortForm,
    Work,
    output,
)
from infini.ops.declare._dtypes import widen
from infini.ops.declare._sizes import bucket, stored_bytes


def _infer_embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None, max_norm: float | None, *_: Any
) -> tuple[Result]:
    require_indices("input", input)
    require_shape("weight", weight, "rows", "width")
    rows, width = weight.shape
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise ArgumentIndexError(f"`padding_idx` {padding_idx} is not a row of `weight`")
    if max_norm is not None:
        require_floating("weight", weight)
    return (Result((*input.shape, width), weight.dtype),)


def look_up(input: Tensor, weight: Tensor) -> Tensor:
    rows, is_valid = take_rows(weight, input, "input")
    return where_valid(is_valid, rows, 0)


def limit_norms(input: Tensor, weight: Tensor, max_norm: float, norm_type: float) -> None:
    """Of the rows in use, in place, as torch does."""
    indices = input.flatten()
    rows, is_valid = take_rows(weight, indices, "input")
    norms = torch.linalg.vector_norm(widen(rows), norm_type, -1, keepdim=True)
    rows = torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows).to(weight.dtype)
    keep = torch.ones_like(indices, dtype=torch.bool) if is_valid is None else is_valid
    put_rows(weight[:, None, None], indices, torch.zeros_like(indices), rows[:, None], keep)


def _embedding_reference(
    input: Tensor, weight: Tensor, padding_idx: Any, max_norm: Any, norm_type: float, *_: Any
) -> tuple[Tensor, ...]:
    if max_norm is None:
        return (look_up(input, weight),)
    weight = weight.clone()
    limit_norms(input, weight, max_norm, norm_type)
    return weight, look_up(input, weight)


def _embedding_samples(make: Make) -> Iterator[dict[str, Any]]:
    yield {"input": integers(make, [3, 0, 3, 6]), "weight": make(7, 577)}
    yield {"input": integers(make, 1), "weight": make(2, 1), "padding_idx": 1}
    yield {"input": integers(make, [[4, 1, 4], [0, 2, 2]], torch.int64), "weight": make(5, 64)}
    yield {"input": integers(make, [1, 1, 0]), "weight": make(4, 8), "max_norm": 1.5}


def _direct(input: Tensor, weight: Tensor, _: Any, max_norm: Any, power: Any, *rest: Any) -> None:
    if max_norm is not None:
        with _torch_probes.without_autocast():
            limit_norms(input, weight, max_norm, power)
    rest[-1].copy_(look_up(input, weight))


def _gradient(grad: Tensor, input: Tensor, weight: Any, padding_idx: Any, *rest: Any) -> Any:
    rows, (by_frequency, is_sparse, _) = weight.shape[0], rest[2:]
    padding = -1 if padding_idx is None else padding_idx % rows
    if is_sparse:
        return torch.ops.aten.embedding_backward(grad, input, rows, padding, by_frequency, True)
    return ops.embedding_backward(grad, input, rows, padding, by_frequency)


def _work(call: Call) -> Work:
    out = stored_bytes(call["out"])
    return Work(0, stored_bytes(call["input"]) + out + min(out, stored_bytes(call["weight"])))


DECLARATIONS = (
    Declaration(
        "embedding",
        "the rows of `weight` at the indices in `input`",
        (
            Parameter("input"),
            Parameter("weight", mutated=True, only_with="max_norm"),
            Parameter("padding_idx", Kind.INTEGER, None),
            Parameter("max_norm", Kind.SETTING, None),
            Parameter("norm_type", Kind.SETTING, 2.0),
            Parameter("scale_grad_by_freq", Kind.FLAG, False),
            Parameter("sparse", Kind.FLAG, False),
            output(),
        ),
        infer=_infer_embedding,
        reference=_embedding_reference,
        sizes=lambda input, weight, *_: {"tokens": bucket(input.numel()), "width": weight.shape[1]},
        accuracy=Accuracy.POINTWISE,
        samples=_embedding_samples,
        details="As in torch, `max_norm` changes `weight`.",
        direct=always(_direct),
        work=_work,
        eager=always(lambda input, weight, *rest: functional.embedding(input, weight, *rest[:-1])),
        short_forms=(
            ShortForm(("input", "weight", "out")),
            ShortForm(("input", "weight", "padding_idx", "scale_grad_by_freq", "sparse", "out")),
        ),
        substitutes=lambda input, weight, *_: {"weight": shortened(weight)},
        valid_values=lambda generator, input, weight, *_: {
            "input": random_indices(generator, len(weight), input)
        },
        gradients={"weight": Gradient(_gradient, ("input",))},
    ),
)
