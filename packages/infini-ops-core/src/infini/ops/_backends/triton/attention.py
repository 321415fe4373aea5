"""Attention over packed, dense or paged keys.

A program takes a tile of rows, each a query and one of the heads that share its keys. Strides run
from the last dimension of `[batch or blocks, tokens, heads, depth]`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from infini.ops._backends.triton import planning
from infini.ops._backends.triton.common import LOWEST, store, widen
from infini.ops._backends.triton.deferred import INTERPRETED, constexpr, jit
from infini.ops.declare import bucket
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch, Options, Specialized

if TYPE_CHECKING:
    import triton.language as tl

_LOG2_E = constexpr(1.4426950408889634)
# Lengths are clamped to this, so that positions fit 32 bits.
_MAX_LENGTH = constexpr(1 << 28)
_MAX_DEPTH = 256
# `cache_seqlens` as a number reaches the kernel in fp32.
_MAX_SIZE = 1 << 24
_NO_WINDOW = 1 << 29
_FEW_ROWS = 16
_RARE_OPTIONS = ("rotary_cos", "cache_leftpad")


@jit
def _clamp(value: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(value.to(tl.int64), most), least).to(tl.int32)


@jit
def _heads(
    base: tl.tensor,
    strides: tl.tuple,
    batch: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    dim: tl.tensor,
) -> tl.tensor:
    rows = batch.to(tl.int64) * strides[3] + token.to(tl.int64) * strides[2]
    rows += head.to(tl.int64) * strides[1]
    return base + rows[:, None] + dim[None, :] * strides[0]


@jit
def _run_start(
    offsets: tl.tensor, step: tl.tensor, run: tl.tensor, batch: tl.tensor, queries: tl.tensor
) -> tl.tensor:
    """Packed queries are runs: those before the first sequence, each sequence, and the rest."""
    start = tl.load(offsets + (run - 1) * step, (run > 0) & (run <= batch + 1), 0)
    return _clamp(tl.where(run > batch + 1, queries, start), 0, queries)


@jit
def _locate(
    position: tl.tensor,
    wanted: tl.tensor,
    sequence: tl.tensor,
    table: tl.tensor,
    table_strides: tl.tuple,
    blocks: tl.tensor,
    capacity: tl.tensor,
    PAGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The block and token of each position, and which exist. With no `PAGE`, there is one block."""
    found = wanted & (position >= 0) & (position < capacity)
    block, token = sequence + 0 * position, position
    if table is not None:
        entries = table + block * table_strides[1]
        if PAGE is not None:
            entries += position // PAGE * table_strides[0]
            token = position % PAGE
        entry = tl.load(entries, found, -1)
        found &= (entry >= 0) & (entry < blocks)
        block = entry.to(tl.int32)
    return block, token, found


@jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        a, b = widen(a), widen(b)
    return tl.dot(
        a.to(b.dtype), b, total, input_precision="ieee" if b.dtype == tl.float32 else None
    )


@jit
def _absorb(
    state: tl.tuple,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    is_seen: tl.tensor,
    ahead: tl.tensor,
    slopes: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the running softmax, in base 2."""
    peak, total, mixed = state
    scores = _dot(q, tl.trans(k), tl.zeros((q.shape[0], k.shape[0]), tl.float32))
    if SOFTCAP > 0:
        scores = (1 - 2 / (tl.exp(scores * (2 * scale / SOFTCAP)) + 1)) * (SOFTCAP * _LOG2_E)
    else:
        scores *= scale * _LOG2_E
    if slopes is not None:
        scores -= slopes * tl.abs(ahead).to(tl.float32)
    if is_seen is not None:
        scores = tl.where(is_seen, scores, -float("inf"))
    else:  # Fused with the subtraction, a huge score would miss its own maximum and overflow.
        scores = tl.maximum(scores, LOWEST, propagate_nan=tl.PropagateNan.ALL)
    highest = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - highest[:, None]), tl.exp2(peak - highest)
    return highest, total * decay + tl.sum(weights, 1), _dot(weights, v, mixed * decay[:, None])


@jit
def attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    new_k: tl.tensor,
    new_v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    q_offsets: tl.tensor,
    k_offsets: tl.tensor,
    lengths: tl.tensor,
    table: tl.tensor,
    alibi: tl.tensor,
    scale: tl.tensor,
    batch: tl.tensor,
    queries: tl.tensor,
    kv_heads: tl.tensor,
    blocks: tl.tensor,
    capacity: tl.tensor,
    appended: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    new_k_strides: tl.tuple,
    new_v_strides: tl.tuple,
    out_strides: tl.tuple,
    lse_strides: tl.tuple,
    table_strides: tl.tuple,
    alibi_strides: tl.tuple,
    q_offsets_step: tl.tensor,
    k_offsets_step: tl.tensor,
    lengths_step: tl.tensor,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    PADDED_DEPTH: tl.constexpr,
    PAGE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SKIPS_MASKS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """With no `lengths_step`, `lengths` is a number or absent. `SKIPS_MASKS` needs no `left`."""
    # The last tiles come first, since a causal mask makes them the longest.
    item = tl.num_programs(0) - 1 - tl.program_id(0)
    number, kv_head = item // kv_heads.to(tl.int32), item % kv_heads.to(tl.int32)
    capacity, left, right = capacity.to(tl.int32), left.to(tl.int32), right.to(tl.int32)
    if q_offsets is None:
        count = queries.to(tl.int32)
        each = tl.cdiv(count * GROUP, BLOCK_M)
        sequence, tile, first_token, first_position = number // each, number % each, 0, 0
        if lengths_step is not None:
            known = _clamp(tl.load(lengths + sequence * lengths_step), -_MAX_LENGTH, _MAX_LENGTH)
        elif lengths is not None:
            known = tl.clamp(tl.full((), lengths, tl.float32), -1e8, 1e8).to(tl.int32)
        else:
            known = capacity
        length = known + appended.to(tl.int32)
    else:
        # Run `r` has its tiles from `start * GROUP // BLOCK_M + r`, so no length sets the grid.
        run, last = 0 * number, batch.to(tl.int32) + 1
        while run < last:
            middle = (run + last + 1) // 2
            begins = (
                _run_start(q_offsets, q_offsets_step, middle, batch, queries) * GROUP // BLOCK_M
            )
            is_reached = begins + middle <= number
            run, last = tl.where(is_reached, middle, run), tl.where(is_reached, last, middle - 1)
        first_token = _run_start(q_offsets, q_offsets_step, run, batch, queries)
        count = _run_start(q_offsets, q_offsets_step, run + 1, batch, queries) - first_token
        tile = number - first_token * GROUP // BLOCK_M - run
        is_sequence = (run > 0) & (run <= batch)
        sequence = tl.where(is_sequence, run - 1, 0)
        start = tl.load(k_offsets + sequence * k_offsets_step, is_sequence, 0).to(tl.int64)
        stop = tl.load(k_offsets + (sequence + 1) * k_offsets_step, is_sequence, 0)
        length = _clamp(stop - start, 0, capacity)
        known = length
        first_position = _clamp(start, -_MAX_LENGTH, _MAX_LENGTH) if table is None else 0

    row, dim = tile * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, PADDED_DEPTH)
    query, head = row // GROUP, kv_head * GROUP + row % GROUP
    in_depth = dim[None, :] < DEPTH
    mask = (query < count)[:, None] & in_depth
    rows = tl.load(_heads(q, q_strides, sequence, first_token + query, head, dim), mask, 0.0)
    own = (query + length - count)[:, None]
    slopes = None
    if alibi is not None:
        alibi += sequence * alibi_strides[1] + head * alibi_strides[0]
        slopes = (
            widen(tl.load(alibi, query < tl.where(length > 0, count, 0), 0.0))[:, None] * _LOG2_E
        )
    first_own = tile * BLOCK_M // GROUP + length - count
    last_own = tl.minimum((tile * BLOCK_M + BLOCK_M - 1) // GROUP, count - 1) + length - count
    begin = tl.maximum(first_own - left, 0)
    end = tl.minimum(tl.minimum(known, capacity), last_own + right + 1)
    end = tl.where(tile * BLOCK_M < count * GROUP, end, 0)
    all_see = tl.maximum(tl.minimum(end, first_own + right + 1), 0) // BLOCK_N * BLOCK_N
    state = (
        tl.full((BLOCK_M,), LOWEST, tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
        tl.zeros((BLOCK_M, PADDED_DEPTH), tl.float32),
    )
    for is_masked in tl.static_range(1 - SKIPS_MASKS, 2):
        for base in range(begin, end if is_masked else all_see, BLOCK_N):
            key = base + tl.arange(0, BLOCK_N)
            block, token, found = _locate(
                first_position + key,
                key < end,
                sequence,
                table,
                table_strides,
                blocks,
                capacity,
                PAGE,
            )
            is_read = found[:, None] & in_depth
            keys = tl.load(_heads(k, k_strides, block, token, kv_head, dim), is_read, 0.0)
            values = tl.load(_heads(v, v_strides, block, token, kv_head, dim), is_read, 0.0)
            ahead = key[None, :] - own
            if is_masked:
                is_seen = (key < end)[None, :] & (ahead >= -left) & (ahead <= right)
                state = _absorb(state, rows, keys, values, is_seen, ahead, slopes, scale, SOFTCAP)
            else:
                state = _absorb(state, rows, keys, values, None, ahead, slopes, scale, SOFTCAP)
        if not is_masked:
            begin = all_see

    # No program reads the new tokens from the cache, so the first tile's may write them meanwhile.
    if new_k is not None:
        for base in range(0, length - known, BLOCK_N):
            new = base + tl.arange(0, BLOCK_N)
            is_new = known + new < length
            block, token, found = _locate(
                known + new, is_new, sequence, table, table_strides, blocks, capacity, PAGE
            )
            is_read = found[:, None] & in_depth
            keys = tl.load(_heads(new_k, new_k_strides, sequence, new, kv_head, dim), is_read, 0.0)
            values = tl.load(
                _heads(new_v, new_v_strides, sequence, new, kv_head, dim), is_read, 0.0
            )
            is_written = is_read & (tl.full((1, 1), tile, tl.int32) == 0)
            tl.store(_heads(k, k_strides, block, token, kv_head, dim), keys, is_written)
            tl.store(_heads(v, v_strides, block, token, kv_head, dim), values, is_written)
            ahead = (known + new)[None, :] - own
            is_seen = found[None, :] & (ahead >= -left) & (ahead <= right)
            state = _absorb(state, rows, keys, values, is_seen, ahead, slopes, scale, SOFTCAP)

    peak, total, mixed = state
    result = tl.where(total[:, None] == 0, 0.0, mixed * (1 / total)[:, None])
    store(_heads(out, out_strides, sequence, first_token + query, head, dim), result, mask)
    if lse is not None:
        logs = tl.where(total == 0, float("inf"), (peak + tl.log2(total)) / _LOG2_E)
        places = _heads(lse, lse_strides, sequence, first_token + query, head, tl.arange(0, 1))
        tl.store(places, logs[:, None], (query < count)[:, None])


def _options(*tiles: tuple[int, int, int, int]) -> list[Options]:
    return [Options(warps, stages, {"BLOCK_M": m, "BLOCK_N": n}) for m, n, warps, stages in tiles]


# The second of each needs less shared memory, for smaller devices.
_DECODE = _options((16, 64, 4, 3), (16, 32, 4, 2))
_PREFILL = _options((128, 64, 8, 3), (64, 32, 4, 2))
_FP32 = _options((16, 16, 4, 1))
_EXTRA = _options((16, 128, 8, 3), (64, 64, 4, 3), (128, 128, 8, 2), (128, 128, 8, 3))


def _given(call: Call, name: str) -> Any:
    return call[name] if name in call.declaration.positions else None


def _has_few_rows(call: Call) -> bool:
    q, k = call.arguments[:2]
    return bool(bucket(q.shape[-3]) * q.shape[-2] <= _FEW_ROWS * k.shape[-2])


def _variants(call: Call) -> list[Options]:
    if call["q"].dtype is torch.float32:
        return _FP32
    return _DECODE if _has_few_rows(call) else _PREFILL


def _extra_variants(call: Call) -> list[Options]:
    return [] if call["q"].dtype is torch.float32 else _EXTRA


def _head_operands(call: Call, **names: str | None) -> dict[str, Any]:
    """Each tensor and its four strides. A packed one is the same for every sequence."""
    operands: dict[str, Any] = {}
    for role, name in names.items():
        tensor = None if name is None else call[name]
        strides = None if tensor is None else [*planning.strides_of(tensor), Specialized(0)][:4]
        operands |= {role: name, f"{role}_strides": strides}
    return operands


def _indices(call: Call, **names: str) -> dict[str, Any]:
    operands: dict[str, Any] = {}
    for role, name in names.items():
        value = _given(call, name)
        step = value.stride(0) if isinstance(value, Tensor) else None
        operands |= {role: None if value is None else name, f"{role}_step": step}
    return operands


def _capacity(call: Call) -> int:
    k, table = call.arguments[1], call["block_table"]
    return int(len(k) and k.shape[-3] * (1 if table is None else table.shape[1]))


def _launch(call: Call, BLOCK_M: int, BLOCK_N: int) -> Launch:
    q, k = call.arguments[:2]
    (queries, heads, depth), kv_heads, is_packed = q.shape[-3:], k.shape[-2], q.dim() == 3
    batch = len(call["cu_seqlens_q"]) - 1 if is_packed else len(q)
    tiles = planning.blocks(queries * heads // kv_heads, BLOCK_M)
    if is_packed:
        operands = _head_operands(call, k="k", v="v", new_k=None, new_v=None)
    else:
        operands = _head_operands(call, k="k_cache", v="v_cache", new_k="k", new_v="v")
    table_name = "block_table" if _given(call, "cache_batch_idx") is None else "cache_batch_idx"
    table, lse, slopes = call[table_name], call["softmax_lse"], call["alibi_slopes"]
    left, right = (_NO_WINDOW if n < 0 else min(n, _NO_WINDOW) for n in call["window_size"])
    return Launch(
        ((tiles + batch + 1 if is_packed else tiles * batch) * kv_heads,),
        **operands,
        **_head_operands(call, q="q", out="out"),
        **_indices(
            call, q_offsets="cu_seqlens_q", k_offsets="cu_seqlens_k", lengths="cache_seqlens"
        ),
        lse="softmax_lse",
        lse_strides=None
        if lse is None
        else [0, *lse.stride()[-2:], 0 if is_packed else lse.stride(0)],
        table=table_name,
        table_strides=None if table is None else [table.stride(-1), table.stride(0)],
        alibi="alibi_slopes",
        alibi_strides=None if slopes is None else [*slopes.stride()[::-1], 0][:2],
        scale=depth**-0.5 if call["softmax_scale"] is None else "softmax_scale",
        batch=batch,
        queries=queries,
        kv_heads=kv_heads,
        blocks=len(k),
        capacity=_capacity(call),
        appended=0 if is_packed or call["k"] is None else call["k"].shape[1],
        left=left,
        right=0 if call["causal"] else right,
        GROUP=heads // kv_heads,
        DEPTH=depth,
        PADDED_DEPTH=max(16, bucket(depth)),
        PAGE=None if call["block_table"] is None else max(k.shape[1], 1),
        SOFTCAP=float(call["softcap"]),
        SKIPS_MASKS=int(left == _NO_WINDOW and BLOCK_M > _FEW_ROWS),
    )


def _declines(call: Call) -> str | None:
    q = call["q"]
    for name in _RARE_OPTIONS:
        if _given(call, name) is not None:
            return f"it takes no `{name}`"
    if q.numel() == 0:
        return "it takes no empty `q`"
    if q.shape[-1] > _MAX_DEPTH or max(q.shape[-3:-1].numel(), _capacity(call)) > _MAX_SIZE:
        return f"it takes heads of up to {_MAX_DEPTH}, and up to {_MAX_SIZE} keys or query heads"
    return planning.declines_dtypes(call, "q", "alibi_slopes")


IMPLEMENTATIONS = [
    planning.implementation(
        name, attention, _launch, _variants, _extra_variants, _declines, unmeasured=True
    )
    for name in ("flash_attn_varlen_func", "flash_attn_with_kvcache")
]
