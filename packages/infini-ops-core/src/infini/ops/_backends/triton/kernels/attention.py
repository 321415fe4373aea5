"""Attention over packed, dense or paged keys.

A program takes a tile of rows, each a query and one of the heads that share its keys. Strides run
from the last dimension of `[batch or blocks, tokens, heads, depth]`.
"""

import triton
import triton.language as tl

from infini.ops._backends.triton.kernels.common import INTERPRETED, LOWEST, store, widen

_LOG2_E = tl.constexpr(1.4426950408889634)
# Lengths are clamped to this, so that positions fit 32 bits.
_MAX_LENGTH = tl.constexpr(1 << 28)


@triton.jit
def _clamp(value: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(value.to(tl.int64), most), least).to(tl.int32)


@triton.jit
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


@triton.jit
def _run_start(
    offsets: tl.tensor, step: tl.tensor, run: tl.tensor, batch: tl.tensor, queries: tl.tensor
) -> tl.tensor:
    """Packed queries are runs: those before the first sequence, each sequence, and the rest."""
    start = tl.load(offsets + (run - 1) * step, (run > 0) & (run <= batch + 1), 0)
    return _clamp(tl.where(run > batch + 1, queries, start), 0, queries)


@triton.jit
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


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        a, b = widen(a), widen(b)
    return tl.dot(
        a.to(b.dtype), b, total, input_precision="ieee" if b.dtype == tl.float32 else None
    )


@triton.jit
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


@triton.jit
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
