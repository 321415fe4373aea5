"""`flash_attn_with_kvcache`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from infini.ops import _torch_probes
from infini.ops._catalog.attention import gradients, measures, options, ragged
from infini.ops._catalog.common import indexing
from infini.ops._catalog.common.requirements import (
    require_floating,
    require_indices,
    require_one_float_dtype,
    require_shape,
)
from infini.ops._catalog.common.shorthand import added, always
from infini.ops._catalog.kv_cache import quantized
from infini.ops._catalog.rotary import rotate
from infini.ops._errors import ArgumentTypeError, ArgumentValueError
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
from infini.ops.declare._dtypes import FP8, widen_factor
from infini.ops.declare._sizes import bucket


def _optional(*names: str) -> Iterator[Parameter]:
    return (Parameter(name, default=None) for name in names)


_PARAMETERS = (
    Parameter("q"),
    Parameter("k_cache", mutated=True, is_paged=True, only_with="k"),
    Parameter("v_cache", mutated=True, is_paged=True, only_with="k"),
    *_optional("k", "v", "rotary_cos", "rotary_sin"),
    Parameter("cache_seqlens", Kind.OPERAND, None),
    *_optional("cache_batch_idx", "cache_leftpad", "block_table", "alibi_slopes"),
    *options.SCORING,
    Parameter("rotary_interleaved", Kind.FLAG, True),
    Parameter("num_splits", Kind.INTEGER, 0),
    Parameter("return_softmax_lse", Kind.FLAG, False),
    output(),
    output("softmax_lse", only_with="return_softmax_lse"),
    *options.SINKS_AND_SCALES,
    added("tree_mask"),
)
# The first of each needs the second.
_NEEDS = (
    ("k", "v"),
    ("v", "k"),
    ("k", "cache_seqlens"),
    ("rotary_cos", "rotary_sin"),
    ("rotary_sin", "rotary_cos"),
    ("rotary_cos", "k"),
)


def _check_sequences(a: Any, batch: int) -> None:
    if isinstance(a.cache_seqlens, float | complex):
        raise ArgumentTypeError("`cache_seqlens` must be an integer, or a tensor of them")
    for name in ("cache_seqlens", "cache_batch_idx", "cache_leftpad"):
        if isinstance(getattr(a, name), Tensor):
            require_indices(name, getattr(a, name), batch)
    if a.block_table is not None:
        require_indices("block_table", a.block_table, batch, "blocks")
        if a.cache_batch_idx is not None:
            raise ArgumentValueError("pass `block_table` or `cache_batch_idx`, not both")
    elif a.cache_batch_idx is None and a.k_cache.shape[0] < batch:
        raise ArgumentValueError(f"`k_cache` holds fewer sequences than the {batch} of `q`")


def _infer(*values: Any) -> tuple[Result, ...]:
    a = named(_PARAMETERS, values)
    for name, needed in _NEEDS:
        if getattr(a, name) is not None and getattr(a, needed) is None:
            raise ArgumentValueError(f"`{name}` needs `{needed}`")
    require_one_float_dtype(q=a.q, k=a.k, v=a.v)
    require_shape("q", a.q, "B", "S", "heads", "D")
    batch, queries, heads, depth = a.q.shape
    require_shape("k_cache", a.k_cache, "B or blocks", "length", "kv_heads", depth)
    options.check_keys(a.q, k_cache=a.k_cache, v_cache=a.v_cache)
    if a.k is not None:
        require_shape("k", a.k, batch, "new", *a.k_cache.shape[2:])
        require_shape("v", a.v, *a.k.shape[:3], a.v_cache.shape[3])
    if a.rotary_cos is not None:
        require_floating("rotary_cos", a.rotary_cos)
        require_floating("rotary_sin", a.rotary_sin)
        require_shape("rotary_cos", a.rotary_cos, "positions", "rot_dim / 2")
        require_shape("rotary_sin", a.rotary_sin, *a.rotary_cos.shape)
        if 2 * a.rotary_cos.shape[1] > depth:
            raise ArgumentValueError(f"`rotary_cos` is wider than half a head of {depth}")
    if a.num_splits < 0:
        raise ArgumentValueError(f"`num_splits` must be 0 or positive, not {a.num_splits}")
    _check_sequences(a, batch)
    options.check_scoring(a, batch, a.k_cache.shape[2])
    if a.tree_mask is not None:
        if a.tree_mask.dtype is not torch.bool:
            raise ArgumentTypeError(f"`tree_mask` must be bool, not {a.tree_mask.dtype}")
        leading = [batch] if a.tree_mask.dim() > 2 else []
        require_shape("tree_mask", a.tree_mask, *leading, queries, queries)
    out = Result((batch, queries, heads, a.v_cache.shape[3]), a.q.dtype)
    return (out, Result((batch, heads, queries), torch.float32)) if a.return_softmax_lse else (out,)


def _pages(a: Any, order: Tensor) -> ragged.Pages:
    starts = torch.zeros_like(order) if a.cache_leftpad is None else a.cache_leftpad.long()
    table, source = a.block_table, "block_table"
    if table is None:
        table = (order if a.cache_batch_idx is None else a.cache_batch_idx)[:, None]
        source = "cache_batch_idx"
    problem = f"`cache_seqlens`, `cache_leftpad` or `{source}` points outside the caches"
    return ragged.Pages(a.k_cache, a.v_cache, table, starts, problem)


def _used_pages(*values: Any) -> Tensor:
    """Of a call that appends."""
    a = named(_PARAMETERS, values)
    table = _pages(a, torch.arange(len(a.q), device=a.q.device)).table
    lengths = torch.as_tensor(a.cache_seqlens, device=table.device).reshape(-1, 1) + a.k.shape[1]
    starts = torch.arange(table.shape[1], device=table.device) * a.k_cache.shape[1]
    return table[(starts < lengths).expand_as(table)]


def _rotated(a: Any, heads: Tensor, positions: Tensor) -> Tensor:
    cos, is_valid = indexing.take_rows(a.rotary_cos, positions, "cache_seqlens")
    sin, _ = indexing.take_rows(a.rotary_sin, positions, "cache_seqlens")
    return indexing.where_valid(is_valid, rotate(heads, cos, sin, a.rotary_interleaved), heads)


def _append(a: Any, pages: ragged.Pages, lengths: Tensor) -> None:
    positions = lengths[:, None] + torch.arange(a.k.shape[1], device=lengths.device)
    k = a.k if a.rotary_cos is None else _rotated(a, a.k, positions).to(a.k.dtype)
    place = pages.locate(slice(None), positions, torch.ones_like(positions, dtype=torch.bool))
    blocks, offsets, found = (part.flatten() for part in place)
    for cache, rows, descale in ((pages.keys, k, a.k_descale), (pages.values, a.v, a.v_descale)):
        if cache.dtype in FP8:
            scale = 1 if descale is None else torch.atleast_2d(descale)[:, None, :, None].float()
            rows, cache = quantized(rows, scale, cache.dtype), cache.view(torch.uint8)
        indexing.put_rows(cache, blocks, offsets, rows.flatten(0, 1), found)


def append_and_attend(*values: Any) -> tuple[Tensor, ...]:
    """Changes the caches, and returns the outputs."""
    a = named(_PARAMETERS, values)
    batch, queries, heads, _ = a.q.shape
    order = torch.arange(batch, device=a.q.device)
    pages, q = _pages(a, order), widen_factor(a.q)
    known = pages.capacity if a.cache_seqlens is None else a.cache_seqlens
    lengths = known.long() if isinstance(known, Tensor) else torch.full_like(order, known)
    new = 0 if a.k is None else a.k.shape[1]
    is_inside = (lengths >= 0) & (lengths + new <= pages.capacity) & (pages.starts >= 0)
    indexing.require(is_inside, pages.problem)
    if a.rotary_cos is not None:
        # Queries that all see every key share the first new position.
        is_ordered = a.causal or max(a.window_size) >= 0
        steps = torch.arange(queries, device=q.device) * is_ordered
        q = _rotated(a, q, lengths[:, None] + steps)
    q_lengths, k_lengths = torch.full_like(order, queries), lengths + new - pages.starts
    if a.k is not None:
        ragged.require_keys(a, pages, queries, k_lengths)
        _append(a, pages, lengths)
    bounds = queries, pages.capacity if isinstance(known, Tensor) else known + new
    out, lse = ragged.attend(
        a, q.flatten(0, 1), order * queries, q_lengths, pages, k_lengths, bounds
    )
    out, lse = out.unflatten(0, (batch, queries)), lse.reshape(batch, queries, heads).mT
    return (out, lse) if a.return_softmax_lse else (out,)


def _reference(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, *rest: Any) -> Any:
    if k is None:
        return append_and_attend(q, k_cache, v_cache, k, *rest)
    caches = k_cache.clone(), v_cache.clone()
    return *caches, *append_and_attend(q, *caches, k, *rest)


def _capacity(a: Any) -> int:
    return int(a.k_cache.shape[1] * (1 if a.block_table is None else a.block_table.shape[1]))


def _sizes(*values: Any) -> dict[str, object]:
    a = named(_PARAMETERS, values)
    return {
        "batch": bucket(len(a.q)),
        "queries": bucket(a.q.shape[1]),
        "keys": bucket(_capacity(a)),
        **options.head_sizes(*values[:3]),
    } | ({} if a.block_table is None else {"block": a.k_cache.shape[1]})


def _substitutes(*values: Any) -> dict[str, Tensor] | None:
    a = named(_PARAMETERS, values)
    batch, new = len(a.q), 0 if a.k is None else a.k.shape[1]
    own_blocks = batch * -(-new // max(a.k_cache.shape[1], 1))
    places = a.cache_batch_idx if a.block_table is None else a.block_table
    if new and (len(a.k_cache) < own_blocks or (places is not None and 0 in places.stride())):
        return None  # Sequences would append to one place.
    k_cache = a.k_cache[:batch]
    if a.block_table is not None:
        k_cache = indexing.shortened(a.k_cache, own_blocks)[: a.block_table.numel()]
    return {"k_cache": k_cache, "v_cache": a.v_cache[: len(k_cache)]}


def _valid_values(generator: torch.Generator, *values: Any) -> dict[str, Any]:
    """Lengths from half of what the caches hold to all of it, whatever the caller's are."""
    a = named(_PARAMETERS, values)
    batch, room = len(a.q), _capacity(a)
    valid: dict[str, Any] = dict(options.VALID_VALUES)
    if a.block_table is not None:
        valid["block_table"], room = ragged.distinct_blocks(generator, a.block_table, a.k_cache)
    room -= 0 if a.k is None else a.k.shape[1]
    if a.rotary_cos is not None:
        room = min(room, len(a.rotary_cos) - max(a.q.shape[1], a.k.shape[1]))
        valid |= {"rotary_cos": 0.6, "rotary_sin": 0.8}
    order = torch.arange(batch, device="cpu")
    return valid | {
        "cache_seqlens": room - room * order // (2 * batch),
        "cache_batch_idx": order.flip(0) % max(len(a.k_cache), 1),
        "cache_leftpad": (order % 4).clamp(max=room // 2),
    }


def _samples(make: Make) -> Iterator[dict[str, Any]]:
    def operands(queries: int, cache: tuple[int, ...], new: int = 0) -> dict[str, Any]:
        appended = {name: make(3, new, *cache[2:]) for name in ("k", "v") if new}
        caches = {"k_cache": make(*cache), "v_cache": make(*cache)}
        return {"q": make(3, queries, 4, cache[-1]), **caches, **appended}

    def integers(*values: object) -> Tensor:
        return indexing.integers(make, values)

    yield operands(1, (3, 20, 2, 64))
    yield operands(20, (3, 20, 2, 64)) | {"causal": True}
    yield operands(2, (4, 9, 4, 5), 2) | {"cache_seqlens": 7, "causal": True}
    yield operands(1, (4, 16, 1, 128)) | {
        "cache_seqlens": integers(0, 1, 17),
        "block_table": integers([-1, 99], [2, -1], [3, 0]),
        "return_softmax_lse": True,
    }
    yield operands(3, (7, 3, 2, 16), 3) | {
        "rotary_cos": make(9, 4),
        "rotary_sin": make(9, 4),
        "cache_seqlens": integers(2, 0, 5),
        "block_table": integers([5, 1, 0], [6, 0, 0], [2, 4, 3]),
        "window_size": (4, 0),
        "rotary_interleaved": False,
    }
    yield operands(2, (5, 12, 2, 8), 1) | {
        "rotary_cos": make(12, 4),
        "rotary_sin": make(12, 4),
        "cache_seqlens": integers(11, 4, 6),
        "cache_batch_idx": integers(4, 0, 2),
        "cache_leftpad": integers(3, 0, 6),
        "alibi_slopes": make(4).float().abs(),
        "softmax_scale": 0.2,
        "softcap": 3.0,
    }
    yield operands(5, (3, 70, 2, 64), 5) | {
        "cache_seqlens": integers(0, 65, 30),
        "tree_mask": make(3, 5, 5) > 0,
        "sinks": make(4),
        "return_softmax_lse": True,
    }
    latents = make(4, 16, 1, 576)
    yield operands(1, (4, 16, 1, 576)) | {
        "k_cache": latents,
        "v_cache": latents[..., :512],
        "cache_seqlens": integers(0, 1, 17),
        "block_table": integers([-1, 99], [2, -1], [3, 0]),
    }
    for dtype, new in zip(FP8, (0, 1), strict=True):
        caches = {name: make(3, 20, 2, 64, dtype=dtype) for name in ("k_cache", "v_cache")}
        scales = {"k_descale": make(3, 2).float().abs(), "v_descale": make(1).float().abs()}
        yield operands(1, (3, 20, 2, 64), new) | caches | scales | {"cache_seqlens": 19}


def _direct(*arguments: Any) -> None:
    with _torch_probes.without_autocast():
        results = append_and_attend(*arguments)
    a = named(_PARAMETERS, arguments)
    for tensor, result in zip((a.out, a.softmax_lse), results, strict=False):
        tensor.copy_(result)


def _key_lengths(call: Call) -> list[int]:
    """Of each sequence, with what it appends."""
    known, table, new, pad = map(
        call.__getitem__, ("cache_seqlens", "block_table", "k", "cache_leftpad")
    )
    if known is None:
        known = call["k_cache"].shape[1] * (1 if table is None else table.shape[1])
    lengths = torch.as_tensor(known).cpu().expand(len(call["q"]))
    lengths = lengths + (0 if new is None else new.shape[1]) - (0 if pad is None else pad.cpu())
    return list(lengths.tolist())


def _eager(call: Call) -> Run | None:
    """Torch has neither pages nor lengths, so it gets a dense cache with as many keys in all."""
    q, batch = call["q"], len(call["q"])
    if call["k"] is not None:
        return None
    keys, caches = sum(_key_lengths(call)) // batch, call.arguments[1:3]
    if call["block_table"] is None:
        return measures.eager_flash(call, q, *(cache[:batch, :keys] for cache in caches))
    rows = (cache.flatten(0, 1)[: batch * keys].unflatten(0, (batch, keys)) for cache in caches)
    return measures.eager_flash(call, q, *rows)


def _work(call: Call) -> Work:
    return measures.flash_work(call, [(call["q"].shape[1], keys) for keys in _key_lengths(call)])


DECLARATION = Declaration(
    "flash_attn_with_kvcache",
    "attention over a dense or paged KV cache, after appending `k` and `v` to it",
    _PARAMETERS,
    infer=_infer,
    reference=_reference,
    sizes=_sizes,
    flops=lambda q, *rest: 4 * q.numel() * _capacity(named(_PARAMETERS, (q, *rest))),
    accuracy=Accuracy.ATTENTION,
    samples=_samples,
    details=(
        "`q` is `[B, S, H, D]`, and a dense cache is `[B, L, Hkv, D]`. They are appended at "
        "`cache_seqlens`, an int or `[B]`. `softmax_lse` is fp32 `[B, H, S]`."
    ),
    direct=always(_direct),
    work=_work,
    eager=_eager,
    short_forms=(ShortForm(("q", "k_cache", "v_cache", "out")),),
    substitutes=_substitutes,
    valid_values=_valid_values,
    pages=_used_pages,
    gradients=gradients.of_flash_attention(_PARAMETERS),
    gradient_excludes=(
        *("k", "cache_seqlens", "cache_batch_idx", "cache_leftpad", "block_table"),
        *("k_descale", "v_descale", "tree_mask"),
    ),
    gradient_flag="return_softmax_lse",
    allowances=options.ALLOWANCES,
)
