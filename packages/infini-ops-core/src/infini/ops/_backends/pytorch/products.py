"""Slot 8's routes for the matrix operators.

Only `out=` overloads are used: autocast leaves them alone, as it does the other slots.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from infini.ops import _torch_probes
from infini.ops._operators.matrix import TERMS, Terms, has_leaking_tail, padded
from infini.ops.plugin import Call

_HAS_CPU_FP16 = torch.__version__ >= "2.3"


def _multiply(a: Tensor, b: Tensor, c: Tensor | None, alpha: Any, beta: Any, out: Tensor) -> None:
    """`a`, `b` and `out` are all matrices, or all batches of one size."""
    batched = out.dim() == 3
    if alpha == 0 and out.is_floating_point():  # Torch's bf16 batches would be left unwritten.
        out.zero_() if c is None or beta == 0 else out.copy_(c * beta)
        return
    if c is None or beta == 0:
        if alpha == 1:
            (torch.bmm if batched else torch.mm)(a, b, out=out)
            return
        c, beta = out, 0
    (torch.baddbmm if batched else torch.addmm)(c, a, b, beta=beta, alpha=alpha, out=out)


def _flatten_and_multiply(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: Any, beta: Any, out: Tensor
) -> None:
    is_bias = c is not None and c.dim() == 1 and b.dim() == 2
    if c is not None and not is_bias:
        c = c.expand(out.shape)
    if b.dim() == 1:
        b = b.unsqueeze(1)
    depth, columns = b.shape[-2:]
    if b.dim() == 2:
        shape: tuple[int, ...] = (math.prod(a.shape[:-1]), columns)
    else:
        batch = out.shape[: -2 if a.dim() > 1 else -1]
        rows = a.shape[-2] if a.dim() > 1 else 1
        shape = (math.prod(batch), rows, columns)
        a = a.expand(*batch, rows, depth)
        b = b.expand(*batch, depth, columns).reshape(shape[0], depth, columns)
    if c is not None and not is_bias:
        c = c.reshape(shape)
    target = out.view(-1).view(shape) if out.is_contiguous() else out.new_empty(shape)
    _multiply(a.reshape(*shape[:-1], depth), b, c, alpha, beta, target)
    if not out.is_contiguous():
        out.copy_(target.view(out.shape))


def _pad_and_multiply(terms_of: Callable[..., Terms], *arguments: Any) -> None:
    terms = terms_of(*arguments[:-1])
    _flatten_and_multiply(*padded(*terms.factors()), *terms[2:5], arguments[-1])


def _linear_of_matrices(input: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(input, weight.t(), out=out)
    else:
        torch.addmm(bias, input, weight.t(), out=out)


def _route(call: Call) -> Callable[..., Any] | None:
    if call._on_cpu and not _HAS_CPU_FP16 and call._results[0].dtype is torch.float16:
        return None
    # Beside a bias, torch takes the output for row-major, even in a dimension of size 1. It also
    # mishandles some strided batches.
    out = call.arguments[-1]
    dense = out.is_contiguous() and out.stride()[-2:] == (*out.shape[-1:], 1)
    terms_of = TERMS[call.operator]
    if call._on_cpu and _torch_probes.has_amx:
        terms = terms_of(*call.arguments[:-1])
        if has_leaking_tail(terms.a, terms.shapes()[0][-1]):
            return functools.partial(_pad_and_multiply, terms_of)
    if call.operator == "linear" and dense:
        input, weight, _, _ = call.arguments
        if input.dim() == weight.dim() == 2:
            return _linear_of_matrices
    a, b, c, *_ = terms_of(*call.arguments[:-1])
    direct = (a.dim() == b.dim() == 2 and (dense or c is None)) or (
        a.dim() == b.dim() == 3 and dense and a.shape[0] == b.shape[0]
    )
    if direct and call.operator in ("mm", "bmm", "matmul"):
        product = torch.mm if a.dim() == 2 else torch.bmm
        return lambda a, b, out: product(a, b, out=out)
    multiply = _multiply if direct else _flatten_and_multiply

    def run(*arguments: Any) -> None:
        terms = terms_of(*arguments[:-1])
        multiply(*terms.factors(), terms.c, terms.alpha, terms.beta, arguments[-1])

    return run


ROUTES: dict[str, Callable[[Call], Callable[..., Any] | None]] = dict.fromkeys(TERMS, _route)
