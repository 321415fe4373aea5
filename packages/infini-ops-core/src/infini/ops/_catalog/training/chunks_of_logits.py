"""A linear and its cross entropy, some rows at a time, so that all the logits are never held."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import infini.ops as ops
from infini.ops import _torch_probes
from infini.ops._catalog.common import indexing
from infini.ops._catalog.common.requirements import require_one_float_dtype, require_shape
from infini.ops._catalog.common.shorthand import always
from infini.ops._catalog.training import rows_of_logits
from infini.ops.declare import Declaration, Kind, Make, Parameter, Result, output
from infini.ops.declare._declaration import named
from infini.ops.declare._dtypes import FLOATS, compute_dtype, widen, widen_factor
from infini.ops.declare._sizes import bucket

# Slot 8 makes several fp32 copies of a chunk's logits, and only a GPU needs so many rows.
_CHUNK_BYTES, _HOST_CHUNK_BYTES = 7 << 28, 1 << 26
# Up to so many chunks sum a bf16 gradient in bf16, which errs by under twice one rounding.
_NARROW_SUMS = 4
_ENOUGH_ROWS, _TILE_ROWS = 2048, 128
# The reference holds all the logits. With more than these, only the steps are checked and tuned.
_CHECKED = 1 << 26
_FACTORS = ("input", "linear_weight", "linear_bias")
_PARAMETERS = (
    *map(Parameter, _FACTORS[:2]),
    Parameter("linear_bias", nullable=True),
    *rows_of_logits.PARAMETERS[1:-2],
    *(Parameter(f"of_{name}", Kind.FLAG, False) for name in _FACTORS),
    output("losses"),
    *(output(f"{name}_grad", only_with=f"of_{name}") for name in _FACTORS),
)


def _infer(*values: Any) -> tuple[Result, ...]:
    a = named(_PARAMETERS, values)
    require_one_float_dtype(**{name: getattr(a, name) for name in _FACTORS})
    require_shape("input", a.input, "rows", "hidden")
    require_shape("linear_weight", a.linear_weight, "classes", a.input.shape[1])
    if a.linear_bias is not None:
        require_shape("linear_bias", a.linear_bias, a.linear_weight.shape[0])
    rows_of_logits.check_targets(a, a.input.shape[0], a.linear_weight.shape[0])
    shapes = a.input.shape, a.linear_weight.shape, a.linear_weight.shape[:1]
    wanted = [s for s, name in zip(shapes, _FACTORS, strict=True) if getattr(a, f"of_{name}")]
    losses = Result(a.input.shape[:1], compute_dtype(a.input.dtype))
    return losses, *(Result(shape, a.input.dtype) for shape in wanted)


def _grad_of_losses(a: Any) -> Tensor | None:
    if not any(getattr(a, f"of_{name}") for name in _FACTORS):
        return None
    return a.input.new_ones(()).expand(len(a.input)) if a.grad is None else a.grad  # type: ignore[no-any-return]


def _reference(*values: Any) -> tuple[Tensor, ...]:
    a = named(_PARAMETERS, values)
    input, matrix, dtype = widen_factor(a.input), widen_factor(a.linear_weight), a.input.dtype
    bias = None if a.linear_bias is None else widen(a.linear_bias)
    a.logits, a.grad = functional.linear(input, matrix, bias).to(dtype), _grad_of_losses(a)
    losses, *slopes = rows_of_logits.losses_and_slopes(a)
    if not slopes:
        return (losses,)
    rounded = widen(slopes[0].to(dtype))
    grads = zip((rounded @ matrix, rounded.T @ input, rounded.sum(0)), _FACTORS, strict=True)
    return losses, *(grad for grad, name in grads if getattr(a, f"of_{name}"))


def _chunks(input: Tensor, classes: int) -> list[slice]:
    budget = _HOST_CHUNK_BYTES if input.is_cpu else _CHUNK_BYTES
    most = max(1, budget // (classes * input.itemsize))
    count = max(1, -(-len(input) // most), min(len(input) // _ENOUGH_ROWS, _NARROW_SUMS))
    rows = min(most, max(-(-len(input) // (_TILE_ROWS * count)), 1) * _TILE_ROWS)
    return [slice(first, first + rows) for first in range(0, max(len(input), 1), rows)]


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    if total.dtype is not left.dtype:
        step = max(1, _HOST_CHUNK_BYTES // (total.itemsize * max(*right.shape, 1)))
        for part, rows in zip(total.split(step), left.split(step), strict=True):
            (part.copy_ if is_first else part.add_)(ops.mm(rows, right))
    elif is_first:
        ops.mm(left, right, out=total)
    else:
        ops.addmm(total, left, right, out=total)


def _in_chunks(*values: Any) -> None:
    a = named(_PARAMETERS, values)
    input, matrix, grad = a.input, a.linear_weight, _grad_of_losses(a)
    chunks, wide = _chunks(input, len(matrix)), compute_dtype(input.dtype)
    is_narrow = len(chunks) <= (_NARROW_SUMS if input.dtype is torch.bfloat16 else 1)
    of_matrix = a.linear_weight_grad
    if of_matrix is not None and not (is_narrow or input.dtype is wide):
        of_matrix = matrix.new_empty(matrix.shape, dtype=wide)
    of_bias = matrix.new_zeros(len(matrix), dtype=wide) if a.of_linear_bias else None
    room = input.new_empty(len(input[chunks[0]]), len(matrix))
    settings = a.weight, a.ignore_index, a.label_smoothing, a.softcap
    # On CUDA, torch fuses only a dense bias into the product. Another may cost a second rounding.
    bias = None if a.linear_bias is None else a.linear_bias.contiguous()
    for rows in chunks:
        some = input[rows]
        logits = ops.linear(some, matrix, bias, out=room[: len(some)])
        given, slopes = (None, None) if grad is None else (grad[rows], logits)
        ops.cross_entropy_rows(logits, a.target[rows], given, *settings, a.losses[rows], slopes)
        if a.input_grad is not None:
            ops.mm(logits, matrix, out=a.input_grad[rows])
        if of_matrix is not None:
            _add_product(of_matrix, logits.T, some, rows is chunks[0])
        if of_bias is not None:
            of_bias += logits.sum(0, dtype=wide)
    for total, result in ((of_matrix, a.linear_weight_grad), (of_bias, a.linear_bias_grad)):
        if total is not result:
            result.copy_(total)


def _direct(*values: Any) -> None:
    with _torch_probes.without_autocast():
        _in_chunks(*values)


def _samples(make: Make) -> Iterator[dict[str, Any]]:
    given = {"input": make(3, 16) / 4, "linear_weight": make(40, 16), "linear_bias": None}
    given["target"] = indexing.integers(make, [39, -100, 0], torch.int64)
    yield given
    yield given | {"of_linear_weight": True, "softcap": 2.0}
    every = {f"of_{name}": True for name in _FACTORS}
    yield given | every | {"linear_bias": make(40), "grad": make(3).float(), "label_smoothing": 0.1}


DECLARATION = Declaration(
    "linear_cross_entropy_rows",
    "`cross_entropy_rows` of a linear's logits, and the gradients that its flags ask for",
    _PARAMETERS,
    infer=_infer,
    reference=_reference,
    samples=_samples,
    dtypes=(*FLOATS, torch.float64),
    details="This is all the work of `linear_cross_entropy`. Without `grad`, each loss's is 1.",
    rounds_midway=True,
    sizes=lambda input, matrix, *_: {
        "rows": bucket(len(input)),
        "weight": "x".join(map(str, matrix.shape)),
    },
    direct=always(_direct),
    flops=lambda input, matrix, *rest: 2 * input.numel() * len(matrix) * (1 + sum(rest[7:9])),
    substitutes=lambda input, matrix, *_: {} if len(input) * len(matrix) <= _CHECKED else None,
    valid_values=lambda generator, input, matrix, bias, target, *_: {
        "target": indexing.random_indices(generator, len(matrix), target)
    },
)
