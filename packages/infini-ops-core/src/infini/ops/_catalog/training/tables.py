"""The gradients of tables from which each token picks: embeddings, and experts' weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import infini.ops as ops
from infini.ops._catalog.common import indexing
from infini.ops._catalog.common.requirements import (
    require_floating,
    require_indices,
    require_one_float_dtype,
    require_shape,
)
from infini.ops._catalog.moe import routes
from infini.ops._errors import ArgumentValueError
from infini.ops.declare import Call, Declaration, Gradient, Kind, Make, Parameter, Result, output
from infini.ops.declare._dtypes import FLOATS, widen, widen_factor
from infini.ops.declare._sizes import bucket


def _infer_embedding(grad: Tensor, input: Tensor, rows: int, *_: Any) -> tuple[Result]:
    require_floating("grad", grad)
    require_indices("input", input)
    require_shape("grad", grad, *input.shape, "width")
    if rows < 0:
        raise ArgumentValueError(f"`rows` must not be negative, but is {rows}")
    return (Result((rows, grad.shape[-1]), grad.dtype),)


def _summed(
    grad: Tensor, input: Tensor, rows: int, padding: int, by_frequency: bool, _: Any
) -> Tensor:
    grad, indices = widen(grad).reshape(input.numel(), grad.shape[-1]), input.flatten().long()
    counts = (indices >= 0) & (indices < rows)
    indexing.require(counts, f"`input` must be from 0 to {rows - 1}")
    counts = counts & (indices != padding)
    indices, grad = indices * counts, grad.where(counts[:, None], 0)
    total = grad.new_zeros(rows, grad.shape[1])
    if rows and by_frequency:
        uses = indices.new_zeros(rows).index_add_(0, indices, counts.long())
        grad = grad / uses[indices, None].clamp(min=1)
    return total.index_add_(0, indices, grad) if rows else total


def _direct_embedding(call: Call) -> Any:
    """It spares a copy of the table."""
    return _summed if call["grad"].itemsize > 2 else None


def _embedding_samples(make: Make) -> Iterator[dict[str, Any]]:
    few = {"input": indexing.integers(make, [3, 0, 3, 6]), "rows": 7}
    yield few | {"grad": make(4, 1032)}
    yield few | {"grad": make(4, 8), "scale_grad_by_freq": True}
    many = indexing.integers(make, [[4, 1, 4], [0, 2, 69]], torch.int64)
    yield {"grad": make(2, 3, 5), "input": many, "rows": 70, "padding_idx": 2}


def _infer_outer(mat_a: Tensor, mat_b: Tensor, offs: Tensor, _: Any) -> tuple[Result]:
    require_one_float_dtype(mat_a=mat_a, mat_b=mat_b)
    require_shape("mat_a", mat_a, "rows", "K")
    require_shape("mat_b", mat_b, mat_a.shape[0], "N")
    require_indices("offs", offs, "groups")
    return (Result((offs.shape[0], mat_a.shape[1], mat_b.shape[1]), mat_a.dtype),)


def _outer(mat_a: Tensor, mat_b: Tensor, offs: Tensor, _: Any) -> tuple[Tensor]:
    starts = routes.group_starts(offs, len(mat_a))
    return (routes.grouped_outer_product(widen_factor(mat_a), widen_factor(mat_b), starts),)


def _outer_samples(make: Make) -> Iterator[dict[str, Any]]:
    for rows, depth, width, ends in (
        (8, 264, 72, [3, 3, 8]),
        (150, 40, 136, [0, 137, 140]),
        (6, 7, 5, [1, 6]),
    ):
        factors = {"mat_a": make(rows, depth), "mat_b": make(rows, width)}
        yield factors | {"offs": indexing.integers(make, ends)}


DECLARATIONS = (
    Declaration(
        "embedding_backward",
        "the gradient of `embedding`'s `weight`, which has so many `rows`",
        (
            *map(Parameter, ("grad", "input")),
            Parameter("rows", Kind.INTEGER),
            Parameter("padding_idx", Kind.INTEGER, -1),
            Parameter("scale_grad_by_freq", Kind.FLAG, False),
            output(),
        ),
        infer=_infer_embedding,
        reference=lambda *arguments: (_summed(*arguments),),
        samples=_embedding_samples,
        dtypes=(*FLOATS, torch.float64),
        details="A negative `padding_idx` is none. Sums are in at least fp32.",
        sizes=lambda grad, input, *_: {"tokens": bucket(input.numel()), "width": grad.shape[-1]},
        direct=_direct_embedding,
        flops=lambda grad, *_: grad.numel(),
        valid_values=lambda generator, grad, input, rows, *_: {
            "input": indexing.random_indices(generator, rows, input)
        },
        differentiates_reference=True,
    ),
    Declaration(
        "grouped_outer",
        "`mat_a[rows].T @ mat_b[rows]` for the rows of each group: `grouped_mm`'s gradient",
        (*map(Parameter, ("mat_a", "mat_b", "offs")), output()),
        infer=_infer_outer,
        reference=_outer,
        samples=_outer_samples,
        dtypes=(*FLOATS, torch.float64),
        details="A group with no rows gives zeros.",
        sizes=lambda mat_a, mat_b, offs, out: {
            "rows": bucket(len(mat_a)),
            "groups": "x".join(map(str, out.shape)),
        },
        flops=lambda mat_a, mat_b, *_: 2 * mat_a.numel() * mat_b.shape[1],
        valid_values=lambda generator, mat_a, mat_b, offs, _: {
            "offs": routes.random_ends(generator, len(mat_a), len(offs))
        },
        gradients={
            "mat_a": Gradient(
                lambda grad, a, b, offs, _: ops.grouped_mm(b, grad.mT, offs), ("mat_b", "offs")
            ),
            "mat_b": Gradient(
                lambda grad, a, b, offs, _: ops.grouped_mm(a, grad, offs), ("mat_a", "offs")
            ),
        },
    ),
)
