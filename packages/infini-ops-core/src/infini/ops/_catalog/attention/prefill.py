"""`flash_attn_varlen_func`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infini.ops import _torch_probes
from infini.ops._catalog.attention import dense, gradients, measures, options, ragged
from infini.ops._catalog.common import indexing
from infini.ops._catalog.common.requirements import require_indices, require_shape
from infini.ops._catalog.common.shorthand import added
from infini.ops._errors import ArgumentValueError, UnsupportedError
from infini.ops.declare import (
    Accuracy,
    Call,
    Declaration,
    Kind,
    Make,
    Parameter,
    Result,
    Run,
    ShortForm,
    Work,
    output,
)
from infini.ops.declare._declaration import named
from infini.ops.declare._dtypes import widen_factor
from infini.ops.declare._sizes import bucket

_PARAMETERS = (
    *map(Parameter, ("q", "k", "v", "cu_seqlens_q")),
    Parameter("cu_seqlens_k", nullable=True, nullable_since=2),
    Parameter("alibi_slopes", default=None),
    Parameter("block_table", default=None),
    Parameter("max_seqlen_q", Kind.COUNT),
    Parameter("max_seqlen_k", Kind.COUNT),
    Parameter("dropout_p", Kind.SETTING, 0),
    *options.SCORING,
    Parameter("deterministic", Kind.FLAG, False),
    Parameter("return_attn_probs", Kind.FLAG, False),
    output(),
    output("softmax_lse", only_with="return_attn_probs"),
    output("s_dmask", only_with="return_attn_probs"),
    *options.SINKS_AND_SCALES,
    added("seqused_k"),
)


def _infer(*values: Any) -> tuple[Result, ...]:
    a = named(_PARAMETERS, values)
    require_shape("q", a.q, "total_q", "heads", "D")
    require_indices("cu_seqlens_q", a.cu_seqlens_q, "B + 1")
    batch = a.cu_seqlens_q.shape[0] - 1
    if batch < 0:
        raise ArgumentValueError("`cu_seqlens_q` must start with 0, but is empty")
    if a.cu_seqlens_k is not None:
        require_indices("cu_seqlens_k", a.cu_seqlens_k, batch + 1)
    elif a.seqused_k is None or a.block_table is None:
        raise ArgumentValueError("pass `cu_seqlens_k`, or both `seqused_k` and `block_table`")
    if a.seqused_k is not None:
        require_indices("seqused_k", a.seqused_k, batch)
    if a.block_table is None:
        require_shape("k", a.k, "total_k", "kv_heads", a.q.shape[2])
    else:
        require_shape("k", a.k, "blocks", "block_size", "kv_heads", a.q.shape[2])
        require_indices("block_table", a.block_table, batch, "blocks")
    options.check_keys(a.q, k=a.k, v=a.v)
    options.check_scoring(a, batch, a.k.shape[-2])
    if a.dropout_p != 0:
        raise UnsupportedError("`dropout_p` must be 0; `scaled_dot_product_attention` has dropout")
    out = Result((*a.q.shape[:2], a.v.shape[-1]), a.q.dtype)
    if not a.return_attn_probs:
        return (out,)
    return out, Result((a.q.shape[1], a.q.shape[0]), torch.float32), Result((0,), a.q.dtype)


def _lengths(side: str, offsets: Tensor, most: int, used: Tensor | None = None) -> Tensor:
    lengths = offsets.long().diff() if used is None else used.long()
    if indexing.is_readable(lengths) and not ((lengths >= 0) & (lengths <= most)).all():
        rule = (
            f"`cu_seqlens_{side}` must rise in steps of"
            if used is None
            else "`seqused_k` must be from"
        )
        raise ValueError(f"{rule} 0 to `max_seqlen_{side}`")
    return lengths


def _sequences(a: Any) -> tuple[Tensor, Tensor, ragged.Pages, Tensor]:
    """Where the queries start and how many they are, and likewise the keys."""
    q_lengths = _lengths("q", a.cu_seqlens_q, a.max_seqlen_q)
    k_lengths = _lengths("k", a.cu_seqlens_k, a.max_seqlen_k, a.seqused_k)
    source = "`cu_seqlens_k`" if a.seqused_k is None else "`seqused_k`"
    is_inside = (a.cu_seqlens_q >= 0) & (a.cu_seqlens_q <= len(a.q))
    indexing.require(is_inside, "`cu_seqlens_q` points outside `q`")
    zeros = torch.zeros_like(k_lengths)
    if a.block_table is None:
        starts, problem = a.cu_seqlens_k[:-1].long(), f"{source} points outside `k`"
        pages = ragged.Pages(a.k[None], a.v[None], zeros[:, None], starts, problem)
    else:
        problem = f"{source} or `block_table` points outside `k`"
        pages = ragged.Pages(a.k, a.v, a.block_table, zeros, problem)
    indexing.require(k_lengths <= pages.capacity, problem)
    return a.cu_seqlens_q[:-1].long(), q_lengths, pages, k_lengths


def _reference(*values: Any) -> tuple[Tensor, ...]:
    a = named(_PARAMETERS, values)
    bounds = a.max_seqlen_q, a.max_seqlen_k
    out, lse = ragged.attend(a, widen_factor(a.q), *_sequences(a), bounds)
    return (out, lse.T, out.new_empty(0)) if a.return_attn_probs else (out,)


def _attend_fused(*values: Any) -> None:
    """A sequence at a time, on torch's kernel for the CPU."""
    a = named(_PARAMETERS, values)
    q_starts, q_lengths, pages, k_lengths = _sequences(a)
    (left, right), ends = ragged.window(a), a.cu_seqlens_q.tolist()
    sizes = zip(q_starts.tolist(), q_lengths.tolist(), k_lengths.tolist(), strict=True)
    a.out[: ends[0]], a.out[ends[-1] :] = 0, 0
    for row, (start, queries, keys) in enumerate(sizes):
        q, out = dense.widen_16_bits(a.q[start : start + queries]), a.out[start : start + queries]
        if not (queries and keys):
            out.zero_()
            continue
        first, origin = max(keys - queries - left, 0), int(pages.starts[row])
        column = torch.arange(first, keys, device=q.device)
        if a.block_table is None and a.k.dtype is a.q.dtype and 0 <= origin <= len(a.k) - keys:
            k, v = (t[None, origin + first : origin + keys].to(q.dtype) for t in (a.k, a.v))
        else:
            k, v, _ = pages.read(a, slice(row, row + 1), column, column >= 0, q.dtype)
        is_causal, mask = (queries, right) == (keys, 0) and left >= keys, None
        if not is_causal and (left < keys or right < queries - 1):
            own = torch.arange(keys - queries, keys, device=q.device)[:, None]
            mask = (column >= own - left) & (column <= own + right)
        heads = (tensor.transpose(1, 2) for tensor in (q[None], k, v))
        with _torch_probes.without_autocast():
            scoring = mask, 0, is_causal, a.softmax_scale, True, None
            out.copy_(dense.attend_fused(lambda t: t, *heads, *scoring)[0].transpose(0, 1))


def _direct(call: Call) -> Run | None:
    a = named(_PARAMETERS, call.arguments)
    is_plain = a.alibi_slopes is None and a.sinks is None and not (a.softcap or a.return_attn_probs)
    is_fused = dense.has_fused_kernel(a.q[None], a.q[None], a.q[None], None)
    return _attend_fused if is_plain and is_fused and indexing.is_readable(a.q) else None


class _Extent(NamedTuple):
    batch: int
    keys: int  # Of a typical sequence.


def _extent(a: Any) -> _Extent:
    batch = len(a.cu_seqlens_q) - 1
    if a.block_table is None:
        return _Extent(batch, -(-len(a.k) // max(batch, 1)))
    return _Extent(batch, a.block_table.shape[1] * a.k.shape[1])


def _sizes(*values: Any) -> dict[str, object]:
    a = named(_PARAMETERS, values)
    batch, keys = _extent(a)
    return {
        "batch": bucket(batch),
        "tokens": bucket(len(a.q)),
        "keys": bucket(keys),
        **options.head_sizes(*values[:3]),
    } | ({} if a.block_table is None else {"block": a.k.shape[1]})


def _substitutes(*values: Any) -> dict[str, Tensor]:
    a = named(_PARAMETERS, values)
    if a.block_table is None:
        return {}
    k = indexing.shortened(a.k)[: a.block_table.numel()]
    return {"k": k, "v": a.v[: len(k)]}


def _valid_values(generator: torch.Generator, *values: Any) -> dict[str, Any]:
    """Lengths that fill the tensors. On pages, one prompt is as long as the call says."""
    a = named(_PARAMETERS, values)
    batch, keys = _extent(a)
    steps, parts = torch.arange(batch + 1, device="cpu"), max(batch, 1)
    valid: dict[str, Any] = {"cu_seqlens_k": steps * len(a.k) // parts, **options.VALID_VALUES}
    tokens = len(a.q)
    starts, longest = steps * tokens // parts, -(-tokens // parts)
    if a.block_table is not None:
        valid["block_table"], keys = ragged.distinct_blocks(generator, a.block_table, a.k)
        valid["cu_seqlens_k"] = steps * (keys - (keys > 1))
        if batch > 1 and isinstance(a.max_seqlen_q, int):  # As a chunk is among decodes.
            longest = max(longest, min(a.max_seqlen_q, tokens - batch + 1))
            starts[1:] = longest + steps[:-1] * (tokens - longest) // (batch - 1)
    return valid | {
        "cu_seqlens_q": starts,
        "max_seqlen_q": longest,
        "max_seqlen_k": keys,
        "seqused_k": valid["cu_seqlens_k"].diff(),
    }


def _samples(make: Make) -> Iterator[dict[str, Any]]:
    def operands(q: list[int], k: list[int], cache: tuple[int, ...]) -> dict[str, Any]:
        return {
            "q": make(sum(q), 4, cache[-1]),
            "k": make(*cache),
            "v": make(*cache),
            "cu_seqlens_q": indexing.integers(make, [sum(q[:i]) for i in range(len(q) + 1)]),
            "cu_seqlens_k": indexing.integers(make, [sum(k[:i]) for i in range(len(k) + 1)]),
            "max_seqlen_q": max(q),
            "max_seqlen_k": max(k),
        }

    yield operands([17, 1, 30], [17, 1, 30], (48, 2, 64)) | {"causal": True}
    yield operands([5, 0, 3, 2], [2, 4, 9, 0], (15, 4, 7)) | {
        "causal": True,
        "return_attn_probs": True,
    }
    yield operands([6, 9], [11, 4], (15, 1, 16)) | {
        "alibi_slopes": make(2, 4).float().abs(),
        "softmax_scale": 0.4,
        "window_size": (3, 1),
        "softcap": 2.5,
    }
    yield operands([4, 2], [8, 2], (5, 3, 2, 128)) | {
        "block_table": indexing.integers(make, [[4, 0, 2], [1, -1, 99]]),
        "causal": True,
    }
    yield operands([9, 0, 3], [12, 4, 7], (23, 4, 192)) | {
        "v": make(23, 4, 128),
        "seqused_k": indexing.integers(make, [9, 2, 0]),
        "sinks": make(4).float(),
        "causal": True,
        "return_attn_probs": True,
    }
    caches = {name: make(5, 3, 2, 64, dtype=torch.float8_e4m3fn) for name in "kv"}
    yield (
        operands([4, 1], [8, 2], (5, 3, 2, 64))
        | caches
        | {
            "cu_seqlens_k": None,
            "seqused_k": indexing.integers(make, [8, 2]),
            "block_table": indexing.integers(make, [[4, 0, 2], [1, -1, 99]]),
            "k_descale": make(2).float().abs(),
            "v_descale": make(2, 2).float().abs(),
        }
    )


def _eager(call: Call) -> Run | None:
    if call["block_table"] is not None:
        return None
    batch = len(call["cu_seqlens_q"]) - 1
    return measures.eager_flash(
        call, *(tensor.unflatten(0, (batch, -1)) for tensor in call.arguments[:3])
    )


def _work(call: Call) -> Work:
    keys = call["cu_seqlens_k"].diff() if call["seqused_k"] is None else call["seqused_k"]
    queries = call["cu_seqlens_q"].diff()
    return measures.flash_work(call, zip(queries.tolist(), keys.tolist(), strict=True))


DECLARATION = Declaration(
    "flash_attn_varlen_func",
    "attention over sequences that are packed end to end, or whose keys are paged",
    _PARAMETERS,
    infer=_infer,
    reference=_reference,
    sizes=_sizes,
    flops=lambda q, *rest: 4 * q.numel() * _extent(named(_PARAMETERS, (q, *rest))).keys,
    accuracy=Accuracy.ATTENTION,
    samples=_samples,
    details=(
        "`q` is `[total_q, H, D]`. `softmax_lse` is fp32 `[H, total_q]`, and `s_dmask` is empty. "
        "`dropout_p` must be 0."
    ),
    direct=_direct,
    work=_work,
    eager=_eager,
    short_forms=(
        ShortForm(
            ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "out")
        ),
    ),
    substitutes=_substitutes,
    valid_values=_valid_values,
    gradients=gradients.of_flash_attention(_PARAMETERS),
    gradient_excludes=("block_table", "seqused_k", "k_descale", "v_descale"),
    gradient_flag="return_attn_probs",
    allowances=options.ALLOWANCES,
)
