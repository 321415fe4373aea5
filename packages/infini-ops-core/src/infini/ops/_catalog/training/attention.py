"""The backward pass of both FlashAttention forms."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infini.ops import _torch_probes
from infini.ops._catalog.attention import options, ragged
from infini.ops._catalog.common import indexing
from infini.ops._catalog.common.requirements import (
    require_alike,
    require_dtype,
    require_indices,
    require_one_float_dtype,
    require_shape,
)
from infini.ops._catalog.common.shorthand import always
from infini.ops._errors import ArgumentValueError
from infini.ops.declare import Accuracy, Declaration, Kind, Make, Parameter, Result, output
from infini.ops.declare._declaration import named
from infini.ops.declare._dtypes import FLOATS, widen_factor
from infini.ops.declare._sizes import bucket

_PARAMETERS = (
    *map(Parameter, ("grad", "q", "k", "v", "result", "softmax_lse")),
    *(Parameter(name, default=None) for name in ("cu_seqlens_q", "cu_seqlens_k")),
    *(Parameter(name, Kind.COUNT, 0) for name in ("max_seqlen_q", "max_seqlen_k")),
    Parameter("alibi_slopes", default=None),
    *options.SCORING,
    Parameter("deterministic", Kind.FLAG, False),
    Parameter("lse_grad", default=None),
    *map(output, ("q_grad", "k_grad", "v_grad")),
)


def _named(values: Any) -> Any:
    arguments = named(_PARAMETERS, values)
    arguments.sinks = arguments.k_descale = arguments.v_descale = None
    return arguments


def _batch(a: Any) -> Any:
    return a.q.shape[0] if a.cu_seqlens_q is None else a.cu_seqlens_q.shape[0] - 1


def _infer(*values: Any) -> tuple[Result, ...]:
    a = _named(values)
    require_one_float_dtype(q=a.q, k=a.k, v=a.v, result=a.result)
    if (a.cu_seqlens_q is None) != (a.cu_seqlens_k is None):
        raise ArgumentValueError("pass both `cu_seqlens_q` and `cu_seqlens_k`, or neither")
    if a.cu_seqlens_q is None:
        require_shape("q", a.q, "B", "S", "heads", "D")
    else:
        require_shape("q", a.q, "total_q", "heads", "D")
        require_indices("cu_seqlens_q", a.cu_seqlens_q, "B + 1")
        require_indices("cu_seqlens_k", a.cu_seqlens_k, *a.cu_seqlens_q.shape)
        if _batch(a) < 0:
            raise ArgumentValueError("`cu_seqlens_q` must start with 0, but is empty")
    *batch, tokens, heads, depth = a.q.shape
    require_shape("k", a.k, *batch, "keys", "kv_heads", depth)
    require_shape("v", a.v, *a.k.shape[:-1], "Dv")
    require_shape("result", a.result, *a.q.shape[:-1], a.v.shape[-1])
    require_alike(result=a.result, grad=a.grad)
    require_shape("softmax_lse", a.softmax_lse, *batch, heads, tokens)
    require_dtype("softmax_lse", a.softmax_lse, torch.float32, torch.float64)
    require_alike(softmax_lse=a.softmax_lse, lse_grad=a.lse_grad)
    options.check_scoring(a, _batch(a), a.k.shape[-2])
    return tuple(Result(tensor.shape, tensor.dtype) for tensor in (a.q, a.k, a.v))


def _packed(a: Any) -> tuple[Any, ...]:
    """Where the queries start and how many they are, likewise the keys, and bounds of both."""
    offsets, bounds = (a.cu_seqlens_q, a.cu_seqlens_k), (a.max_seqlen_q, a.max_seqlen_k)
    if a.cu_seqlens_q is None:
        bounds, steps = (a.q.shape[1], a.k.shape[1]), torch.arange(len(a.q) + 1, device=a.q.device)
        offsets = steps * bounds[0], steps * bounds[1]
    queries, keys = (offset.long() for offset in offsets)
    k, v = (tensor.flatten(0, -3)[None] for tensor in (a.k, a.v))
    table = keys.new_zeros(len(keys) - 1, 1)
    pages = ragged.Pages(k, v, table, keys[:-1], "`cu_seqlens_k` points outside `k`")
    return queries[:-1], queries.diff(), pages, keys.diff(), bounds


def _gradients(rounds: bool, *values: Any) -> tuple[Tensor, ...]:
    """If it `rounds`, then where fused kernels do: each product's factors, and each head's sums."""
    a = _named(values)

    def rounded(tensor: Tensor) -> Tensor:
        return tensor.to(a.q.dtype).to(tensor.dtype) if rounds else tensor

    def by_token(tensor: Tensor, rank: int = 3, padding: float = 0) -> Tensor:
        """With a last row for the places that no query has."""
        rows = widen_factor(tensor).flatten(0, -rank)
        return functional.pad(rows, (0, 0) * (rank - 1) + (0, 1), value=padding)

    q, grad, lse = by_token(a.q), by_token(a.grad), by_token(a.softmax_lse.mT, 2, math.inf)
    means = (grad * by_token(a.result)).sum(2)
    means = means if a.lse_grad is None else means - by_token(a.lse_grad.mT, 2)
    q_starts, q_lengths, pages, *rest = _packed(a)
    (heads, kv_heads), spare = (q.shape[1], a.k.shape[-2]), pages.keys.shape[1]
    of_q = torch.zeros_like(q)
    of_k, of_v = (q.new_zeros(spare + 1, heads, tensor.shape[-1]) for tensor in (a.k, a.v))

    def in_groups(tensor: Tensor) -> Tensor:
        """`[B, heads, ...]` as `[B, kv_heads, heads of each, ...]`."""
        return torch.unflatten(tensor, 1, (kv_heads, heads // kv_heads))

    for rows, token, ahead, scores, k, v, used in ragged.blocks(
        a, q[:-1], q_starts, q_lengths, pages, *rest
    ):
        scores = scores.where((token < len(q) - 1)[:, None, :, None], -math.inf)
        weights, given = (scores - lse[token].mT[..., None]).exp_(), grad[token].transpose(1, 2)
        slopes = (in_groups(given) @ v.mT[:, :, None]).flatten(1, 2)
        slopes = slopes.sub_(means[token].mT[..., None]).mul_(weights)
        if a.softcap:
            capped = scores + ragged.alibi(a, ahead, rows, scores.dtype)
            slopes *= 1 - (capped / a.softcap).clamp_(-1, 1).square_()
        slopes, keys = rounded(slopes), k.mT.where(used[:, None, :, None], 0)
        of_q[token] = (in_groups(slopes) @ keys[:, :, None]).flatten(1, 2).transpose(1, 2)
        places = pages.starts[rows, None] + torch.arange(used.shape[1], device=q.device)
        products = slopes.mT @ q[token].transpose(1, 2), rounded(weights).mT @ given
        for total, part in zip((of_k, of_v), products, strict=True):
            total.index_add_(
                0, places.where(used, spare).flatten(), part.transpose(1, 2).flatten(0, 1)
            )
    scale = ragged.scale_of(a)
    of_k, of_v = (in_groups(rounded(total[:-1])).sum(2) for total in (of_k * scale, of_v))
    return (of_q[:-1] * scale).view(a.q.shape), of_k.view(a.k.shape), of_v.view(a.v.shape)


def _direct(*values: Any) -> tuple[Tensor, ...]:
    with _torch_probes.without_autocast():
        return _gradients(False, *values)


def _extent(a: Any) -> tuple[int, int]:
    """The queries and the keys of a typical sequence."""
    parts = max(_batch(a), 1)
    return -(-a.q.shape[:-2].numel() // parts), -(-a.k.shape[:-2].numel() // parts)


def _sizes(*values: Any) -> dict[str, object]:
    a = _named(values)
    sizes = zip(("batch", "queries", "keys"), map(bucket, (_batch(a), *_extent(a))), strict=True)
    return dict(sizes) | options.head_sizes(a.q, a.k, a.v)


def _valid_values(generator: torch.Generator, *values: Any) -> dict[str, Any]:
    """The formula holds for any `result`, and any `softmax_lse` that is about large enough."""
    a = _named(values)
    (queries, keys), batch = _extent(a), _batch(a)
    steps = torch.arange(batch + 1, device="cpu")
    spread = torch.rand(a.softmax_lse.shape, generator=generator, device="cpu")
    return {
        "softmax_lse": spread + 1 + math.log(max(keys, 1)),
        "cu_seqlens_q": steps * len(a.q) // max(batch, 1),
        "cu_seqlens_k": steps * len(a.k) // max(batch, 1),
        "max_seqlen_q": queries,
        "max_seqlen_k": keys,
        "alibi_slopes": 0.01,
    }


def _samples(make: Make) -> Iterator[dict[str, Any]]:
    def operands(*batch: int, queries: int, keys: int, heads: int = 2, depth: int = 64) -> Any:
        given = {name: make(*batch, queries, 4, depth) for name in ("grad", "q", "result")}
        given |= {name: make(*batch, keys, heads, depth) for name in "kv"}
        return given | {"softmax_lse": make(*batch, 4, queries).float().abs() + 4}

    def packed(q: list[int], k: list[int], spare: int = 0, **sizes: int) -> Any:
        given = operands(queries=sum(q) + spare, keys=sum(k) + spare, **sizes)
        for side, lengths in (("q", q), ("k", k)):
            offsets = [sum(lengths[:i]) for i in range(len(lengths) + 1)]
            given[f"cu_seqlens_{side}"] = indexing.integers(make, offsets)
            given[f"max_seqlen_{side}"] = max(lengths)
        return given

    yield operands(2, queries=70, keys=70, depth=128) | {"causal": True}
    # The kit tries a scale of 1 too, for which this `softmax_lse` must still be large enough.
    yield operands(1, queries=9, keys=20, heads=4) | {
        "q": make(1, 9, 4, 64) / 8,
        "softmax_scale": -0.5,
    }
    yield operands(1, queries=9, keys=20) | {"causal": True, "window_size": (4, 0)}
    yield packed([5, 0, 3, 2], [1, 4, 9, 0], spare=2) | {"causal": True}
    yield packed([17, 9], [4, 11], heads=1, depth=40) | {"window_size": (3, 12)}
    rare = {"alibi_slopes": make(2, 4).float().abs(), "softcap": 2.5, "deterministic": True}
    yield packed([6, 9], [11, 4], depth=7) | rare | {"lse_grad": make(4, 15).float()}


DECLARATION = Declaration(
    "flash_attn_backward",
    "the gradients of `q`, `k` and `v`, from an attention's `result` and `softmax_lse`",
    _PARAMETERS,
    infer=_infer,
    reference=functools.partial(_gradients, True),
    samples=_samples,
    dtypes=(*FLOATS, torch.float64),
    details=(
        "Tensors are packed as `flash_attn_varlen_func`'s, or without `cu_seqlens_q` dense, as "
        "`flash_attn_with_kvcache`'s. Rows that belong to no sequence get zeros."
    ),
    accuracy=Accuracy.ATTENTION,
    rounds_midway=True,
    sizes=_sizes,
    direct=always(_direct),
    flops=lambda *values: 10 * values[1].numel() * _extent(_named(values))[1],
    valid_values=_valid_values,
)
