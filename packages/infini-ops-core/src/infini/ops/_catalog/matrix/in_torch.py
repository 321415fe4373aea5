"""The matrix operators as calls of torch's.

Only `out=` overloads are used: autocast leaves them alone, as it does the other slots.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from infini.ops import _torch_probes
from infini.ops.declare import Call, Run, Terms

_AMX_DEPTH = 32
_FEW_ROWS, _WIDENED_ELEMENTS = 16, 1 << 20
_HAS_CPU_FP16 = torch.__version__ >= "2.3"


def has_leaking_tail(a: Tensor, depth: int) -> bool:
    """AMX reads a factor past the last of its inner size, and a NaN there spoils the sum."""
    if not (_torch_probes.has_amx and a.is_cpu and depth % _AMX_DEPTH):
        return False
    return a.dtype in (torch.bfloat16, torch.float16) or (
        a.dtype is torch.float32 and bool(_torch_probes.cpu_precision())
    )


def padded(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The factors with zeros in place of such a tail."""
    extra = -a.shape[-1] % _AMX_DEPTH
    return pad(a, (0, extra)), pad(b, (0, 0, 0, extra) if b.dim() > 1 else (0, extra))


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


def _multiply_in_fp32(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: Any, beta: Any, out: Tensor
) -> None:
    """Matrices. Some columns at a time, so that no copy of a large weight is held."""
    wide, step = a.float(), max(_WIDENED_ELEMENTS // max(len(b), 1), 256)
    for first in range(0, b.shape[1], step):
        columns = slice(first, first + step)
        part = wide.new_empty(out[:, columns].shape)
        added = None if c is None else c.expand(out.shape)[:, columns].float()
        _multiply(wide, b[:, columns].float(), added, alpha, beta, part)
        out[:, columns] = part


def _flatten_and_multiply(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    alpha: Any,
    beta: Any,
    out: Tensor,
    multiply: Callable[..., None] = _multiply,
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
    multiply(a.reshape(*shape[:-1], depth), b, c, alpha, beta, target)
    if not out.is_contiguous():
        out.copy_(target.view(out.shape))


def _pad_and_multiply(terms_of: Callable[..., Terms], *arguments: Any) -> None:
    terms = terms_of(*arguments[:-1])
    _flatten_and_multiply(*padded(*terms.factors()), *terms[2:5], arguments[-1])


def _widen_and_multiply(terms_of: Callable[..., Terms], *arguments: Any) -> None:
    terms = terms_of(*arguments[:-1])
    _flatten_and_multiply(*terms.factors(), *terms[2:5], arguments[-1], _multiply_in_fp32)


def _linear_of_matrices(input: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(input, weight.t(), out=out)
    else:
        torch.addmm(bias, input, weight.t(), out=out)


def direct(call: Call) -> Run | None:
    if call._on_cpu and not _HAS_CPU_FP16 and call.results[0].dtype is torch.float16:
        return None
    # Beside a bias, torch takes the output for row-major, even in a dimension of size 1. It also
    # mishandles some strided batches.
    out = call.arguments[-1]
    dense = out.is_contiguous() and out.stride()[-2:] == (*out.shape[-1:], 1)
    terms_of = call.declaration.as_product
    assert terms_of is not None
    if call._on_cpu and _torch_probes.has_amx:
        terms = terms_of(*call.arguments[:-1])
        if has_leaking_tail(terms.a, terms.shapes()[0][-1]):
            return functools.partial(_pad_and_multiply, terms_of)
    if call._on_cpu and _torch_probes.lacks_cpu_products(out.dtype):
        left, right = terms_of(*call.arguments[:-1]).shapes()
        if len(right) == 2 and math.prod(left[:-1]) > _FEW_ROWS:
            return functools.partial(_widen_and_multiply, terms_of)
    if call.operator == "linear" and dense:
        input, weight, _, _ = call.arguments
        if input.dim() == weight.dim() == 2:
            return _linear_of_matrices
    a, b, c, *_ = terms_of(*call.arguments[:-1])
    is_plain = (a.dim() == b.dim() == 2 and (dense or c is None)) or (
        a.dim() == b.dim() == 3 and dense and a.shape[0] == b.shape[0]
    )
    if is_plain and call.operator in ("mm", "bmm", "matmul"):
        product = torch.mm if a.dim() == 2 else torch.bmm
        return lambda a, b, out: product(a, b, out=out)
    multiply = _multiply if is_plain else _flatten_and_multiply

    def run(*arguments: Any) -> None:
        terms = terms_of(*arguments[:-1])
        multiply(*terms.factors(), terms.c, terms.alpha, terms.beta, arguments[-1])

    return run


def eager(call: Call) -> Run:
    assert call.declaration.as_product is not None
    terms, out = call.declaration.as_product(*call.arguments[:-1]), call.arguments[-1]
    if call.operator == "linear":
        return lambda input, weight, bias, out: torch.nn.functional.linear(input, weight, bias)
    (a, b), c, alpha, beta = terms.factors(), terms.c, terms.alpha, terms.beta
    if alpha == 1 and (c is None or beta == 0):
        product = {"mm": torch.mm, "bmm": torch.bmm}.get(call.operator, torch.matmul)
        return lambda *_: product(a, b, out=out)
    if c is None:
        c, beta = out, 0
    function = torch.addmm if out.dim() == 2 else torch.baddbmm
    return lambda *_: function(c, a, b, alpha=alpha, beta=beta, out=out)
