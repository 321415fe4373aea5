"""`fused_rotary`, a few heads to a program: first those of the queries, then the keys'."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from infini.ops._backends.triton import planning
from infini.ops._backends.triton.common import store, widen
from infini.ops._backends.triton.deferred import jit
from infini.ops.declare import bucket
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch, Options

if TYPE_CHECKING:
    import triton.language as tl

_TENSORS = (
    *("query", "key", "value", "query_out", "key_out", "key_cache", "value_cache"),
    *("query_weight", "key_weight", "cos", "sin"),
)
_MAX_DEPTH = 512


@jit
def _head(
    base: tl.tensor, strides: tl.tuple, token: tl.tensor, tokens: tl.tensor, head: tl.tensor
) -> tl.tensor:
    """`token` counts through a batch, each of that many tokens."""
    return base + token // tokens * strides[3] + token % tokens * strides[2] + head * strides[1]


@jit
def _turned(
    heads: tl.tensor,
    step: tl.tensor,
    weight: tl.tensor,
    weight_strides: tl.tuple,
    cosine: tl.tensor,
    sine: tl.tensor,
    column: tl.tensor,
    partner: tl.tensor,
    mask: tl.tensor,
    turns: tl.tensor,
    depth: tl.tensor,
    eps: tl.tensor,
    WEIGHT_OFFSET: tl.constexpr,
) -> tl.tensor:
    x = widen(tl.load(heads + column * step, mask, 0.0))
    y = widen(tl.load(heads + partner * step, turns, 0.0))
    if weight is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / depth + eps)
        is_inside, weight_step = column < depth, weight_strides[0]
        x *= scale * (widen(tl.load(weight + column * weight_step, is_inside)) + WEIGHT_OFFSET)
        y *= scale * (widen(tl.load(weight + partner * weight_step, is_inside)) + WEIGHT_OFFSET)
    return tl.where(turns, x * cosine + y * sine, x)


@jit
def fused_rotary(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    query_out: tl.tensor,
    key_out: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    slot_mapping: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    query_out_strides: tl.tuple,
    key_out_strides: tl.tuple,
    key_cache_strides: tl.tuple,
    value_cache_strides: tl.tuple,
    query_weight_strides: tl.tuple,
    key_weight_strides: tl.tuple,
    cos_strides: tl.tuple,
    sin_strides: tl.tuple,
    slot_step: tl.tensor,
    slots: tl.tensor,
    block_size: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    query_heads: tl.tensor,
    key_heads: tl.tensor,
    eps: tl.tensor,
    DEPTH: tl.constexpr,
    TURNED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Strides run from the last dimension."""
    block, total = tl.program_id(0).to(tl.int64), batch.to(tl.int64) * tokens
    query_blocks = tl.cdiv(total * query_heads, BLOCK_ROWS)
    is_query = block < query_blocks
    row = tl.where(is_query, block, block - query_blocks) * BLOCK_ROWS
    row += tl.arange(0, BLOCK_ROWS)[:, None]
    count = tl.where(is_query, query_heads, key_heads)
    token, head = row // count, row % count
    column = tl.arange(0, LANES).to(tl.int64)[None, :]
    if INTERLEAVED:
        is_first, reach = column % 2 == 0, 1
    else:
        is_first, reach = column < TURNED // 2, TURNED // 2
    partner = tl.where(column < TURNED, tl.where(is_first, column + reach, column - reach), column)
    mask = (token < total) & (column < DEPTH)
    turns = mask & (column < TURNED)
    # fmt: off
    cosine = widen(tl.load(_head(cos, cos_strides, token, tokens, 0) + column * cos_strides[0],
                           turns, 0.0))
    sine = widen(tl.load(_head(sin, sin_strides, token, tokens, 0) + column * sin_strides[0],
                         turns, 0.0))
    sine = tl.where(is_first, -sine, sine)
    if is_query:
        result = _turned(_head(query, query_strides, token, tokens, head), query_strides[0],
                         query_weight, query_weight_strides, cosine, sine, column, partner,
                         mask, turns, DEPTH, eps, WEIGHT_OFFSET)
        store(_head(query_out, query_out_strides, token, tokens, head)
              + column * query_out_strides[0], result, mask)
    else:
        result = _turned(_head(key, key_strides, token, tokens, head), key_strides[0],
                         key_weight, key_weight_strides, cosine, sine, column, partner,
                         mask, turns, DEPTH, eps, WEIGHT_OFFSET)
        store(_head(key_out, key_out_strides, token, tokens, head)
              + column * key_out_strides[0], result, mask)
        if value is not None:
            slot = tl.load(slot_mapping + token * slot_step, token < total, -1).to(tl.int64)
            is_kept = mask & (slot >= 0) & (slot < slots)
            store(_head(key_cache, key_cache_strides, slot, block_size, head)
                  + column * key_cache_strides[0], result, is_kept)
            values = tl.load(_head(value, value_strides, token, tokens, head)
                             + column * value_strides[0], is_kept)
            tl.store(_head(value_cache, value_cache_strides, slot, block_size, head)
                     + column * value_cache_strides[0], values, is_kept)
    # fmt: on


def _depth(call: Call) -> int:
    return int(call["query"].shape[3])


def _variants(*elements: int) -> planning.Variants:
    return lambda call: [
        Options(4, None, {"BLOCK_ROWS": count // bucket(_depth(call))}) for count in elements
    ]


def _launch(call: Call, BLOCK_ROWS: int) -> Launch:
    (batch, tokens, query_heads, depth), key_heads = call["query"].shape, call["key"].shape[2]
    operands: dict[str, Any] = {"slot_step": None, "slots": None, "block_size": None}
    for name in _TENSORS:
        tensor = call[name]
        if name in ("cos", "sin"):
            tensor = tensor[:, :, None].expand(batch, -1, -1, -1)
        strides = None if tensor is None else planning.strides_of(tensor)
        operands |= {name: name, f"{name}_strides": strides}
    if (cache := call["key_cache"]) is not None:
        operands["slot_step"] = call["slot_mapping"].stride(0)
        operands |= {"slots": cache.shape[:2].numel(), "block_size": max(cache.shape[1], 1)}
    rows = (batch * tokens * heads for heads in (query_heads, key_heads))
    return Launch(
        (sum(planning.blocks(count, BLOCK_ROWS) for count in rows),),
        slot_mapping="slot_mapping",
        batch=batch,
        tokens=tokens,
        query_heads=query_heads,
        key_heads=key_heads,
        eps="eps",
        DEPTH=depth,
        LANES=bucket(depth),
        TURNED=call["cos"].shape[2],
        INTERLEAVED=bool(call["interleaved"]),
        WEIGHT_OFFSET=float(call["weight_offset"]),
        **operands,
    )


def _declines(call: Call) -> str | None:
    if _depth(call) > _MAX_DEPTH:
        return f"it takes heads of up to {_MAX_DEPTH}"
    return planning.declines_dtypes(call, "query")


IMPLEMENTATIONS = [
    planning.implementation(
        "fused_rotary",
        fused_rotary,
        _launch,
        _variants(1024),
        _variants(512, 2048),
        _declines,
        unmeasured=True,
    )
]
