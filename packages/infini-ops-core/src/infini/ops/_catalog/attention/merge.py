"""`merge_attn_states`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from infini.ops._catalog.common.requirements import require_one_float_dtype, require_shape
from infini.ops.declare import Accuracy, Declaration, Make, Parameter, Result, bucket, output
from infini.ops.declare._dtypes import FLOATS, widen


def _infer(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, *_: Any) -> tuple[Result, ...]:
    require_one_float_dtype(a=a, b=b)
    require_one_float_dtype(a_lse=a_lse, b_lse=b_lse)
    require_shape("a", a, "tokens", "heads", "D")
    require_shape("b", b, *a.shape)
    for name, lse in (("a_lse", a_lse), ("b_lse", b_lse)):
        require_shape(name, lse, a.shape[1], a.shape[0])
    return Result(a.shape, a.dtype), Result(a_lse.shape, a_lse.dtype)


def _reference(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, *_: Any) -> tuple[Tensor, ...]:
    logs = widen(torch.stack([a_lse, b_lse]))
    is_empty = logs.isinf()
    logs = logs.masked_fill(is_empty, -math.inf)
    parts = widen(torch.stack([a, b])) * logs.softmax(0).mT[..., None]
    out = parts.masked_fill_(is_empty.mT[..., None], 0).sum(0)
    return out, logs.logsumexp(0).masked_fill_(is_empty.all(0), math.inf)


def _samples(make: Make) -> Iterator[dict[str, Any]]:
    for tokens, heads, depth in ((1, 4, 128), (37, 3, 5), (5, 2, 520)):
        logs = 4 * make(2, heads, tokens).float()
        logs[0, 0], logs[1, :, 1:2] = math.inf, -math.inf
        a, b = make(2, tokens, heads, depth)
        yield {"a": a, "a_lse": logs[0], "b": b, "b_lse": logs[1]}


DECLARATION = Declaration(
    "merge_attn_states",
    "attention over two sets of keys, and its log-sum-exp, from those over each",
    (
        *(Parameter("a", in_place=True), Parameter("a_lse")),
        *(Parameter("b", in_place=True), Parameter("b_lse")),
        *(output(), output("lse")),
    ),
    infer=_infer,
    reference=_reference,
    samples=_samples,
    dtypes=FLOATS,
    details=(
        "They are `[T, H, D]` and `[H, T]`, as `flash_attn_varlen_func` returns them. Either "
        "infinity marks a part that saw no key."
    ),
    accuracy=Accuracy.POINTWISE,
    sizes=lambda a, *_: {"rows": bucket(a.shape[:2].numel()), "d": a.shape[2]},
    flops=lambda a, *_: 3 * a.numel(),
)
