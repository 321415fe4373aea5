"""Attention over packed, dense or paged keys.

A program takes a tile of rows, each a query and one of the heads that share its keys. Strides run
from the last dimension of `[batch or blocks, tokens, heads, depth]`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from infini.ops._backends.triton.common import LOWEST, store, widen
from infini.ops._backends.triton.deferred import INTERPRETED, constexpr, jit
from infini.ops._backends.triton.fp8 import as_bytes, decode, encode

if TYPE_CHECKING:
    import triton.language as tl

_LOG2_E = constexpr(1.4426950408889634)
# Lengths are clamped to this, so that positions fit 32 bits.
_MAX_LENGTH = constexpr(1 << 28)
_LEAST_SPLIT_KEYS = constexpr(128)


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
    tail_scores: tl.tensor,
    is_seen: tl.tensor,
    ahead: tl.tensor,
    slopes: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the running softmax, in base 2."""
    peak, total, mixed = state
    if tail_scores is None:
        tail_scores = tl.zeros((q.shape[0], k.shape[0]), tl.float32)
    scores, v = _dot(q, tl.trans(decode(k, q)), tail_scores), decode(v, q)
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
def _descale(
    scales: tl.tensor, strides: tl.tuple, sequence: tl.tensor, head: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    scale = 1.0
    if scales is not None:
        scale = widen(tl.load(scales + sequence * strides[1] + head * strides[0], exists, 1.0))
    return scale


@jit
def _append(places: tl.tensor, rows: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Returns them as the cache holds them."""
    if places.dtype.element_ty.is_fp8():
        codes = encode(widen(rows), scale, places.dtype.element_ty == tl.float8e5)
        tl.store(as_bytes(places), codes, mask)
        rows = codes.to(places.dtype.element_ty, bitcast=True)
    else:
        tl.store(places, rows, mask)
    return rows


@jit
def _in_tree(
    is_seen: tl.tensor, nodes: tl.tensor, strides: tl.tuple, node: tl.tensor, is_row: tl.tensor
) -> tl.tensor:
    """`node` is each key's place among the queries, and is negative for those before them."""
    if nodes is not None:
        is_asked = is_seen & is_row & (node >= 0)[None, :]
        is_seen &= tl.load(nodes + node[None, :] * strides[0], is_asked, 1) != 0
    return is_seen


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
    sinks: tl.tensor,
    k_scales: tl.tensor,
    v_scales: tl.tensor,
    tree: tl.tensor,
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
    k_scales_strides: tl.tuple,
    v_scales_strides: tl.tuple,
    tree_strides: tl.tuple,
    sinks_step: tl.tensor,
    q_offsets_step: tl.tensor,
    k_offsets_step: tl.tensor,
    lengths_step: tl.tensor,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    PADDED_DEPTH: tl.constexpr,
    TAIL: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SKIPS_MASKS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """With no `lengths_step`, `lengths` is a number or absent. `SKIPS_MASKS` needs no `left`.

    A key is `PADDED_DEPTH` elements and then `TAIL` more, and a value is `WIDTH`. With `SPLITS`,
    a fifth stride of `out` and `lse` leads to each one's part.
    """
    split = tl.program_id(1) if SPLITS > 1 else 0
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
        if k_offsets is not None:
            start = tl.load(k_offsets + sequence * k_offsets_step, is_sequence, 0).to(tl.int64)
        if lengths is None:
            stop = tl.load(k_offsets + (sequence + 1) * k_offsets_step, is_sequence, 0)
            length = _clamp(stop - start, 0, capacity)
        else:
            length = _clamp(tl.load(lengths + sequence * lengths_step, is_sequence, 0), 0, capacity)
        known = length
        first_position = _clamp(start, -_MAX_LENGTH, _MAX_LENGTH) if table is None else 0

    row, dim = tile * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, PADDED_DEPTH)
    query, head = row // GROUP, kv_head * GROUP + row % GROUP
    is_row, in_depth = (query < count)[:, None], dim[None, :] < DEPTH
    mask = is_row & in_depth
    rows = tl.load(_heads(q, q_strides, sequence, first_token + query, head, dim), mask, 0.0)
    if TAIL > 0:
        tail = PADDED_DEPTH + tl.arange(0, TAIL)
        in_tail = tail[None, :] < DEPTH
        places = _heads(q, q_strides, sequence, first_token + query, head, tail)
        row_tails = tl.load(places, is_row & in_tail, 0.0)
    column = tl.arange(0, PADDED_WIDTH)
    in_width = column[None, :] < WIDTH
    k_scale = _descale(k_scales, k_scales_strides, sequence, kv_head, length > 0)
    v_scale = _descale(v_scales, v_scales_strides, sequence, kv_head, length > 0)
    if k_scales is not None:
        scale *= k_scale
    if tree is not None:
        tree += sequence * tree_strides[2] + query[:, None] * tree_strides[1]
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
    if SPLITS > 1:
        share = tl.maximum(tl.cdiv(tl.maximum(end - begin, 0), SPLITS), _LEAST_SPLIT_KEYS)
        share = tl.cdiv(share, BLOCK_N) * BLOCK_N
        begin += split * share
        end = tl.minimum(end, begin + share)
    all_see = tl.maximum(tl.minimum(end, first_own + right + 1), 0) // BLOCK_N * BLOCK_N
    if SPLITS > 1:
        all_see = tl.maximum(all_see, begin)
    state = (
        tl.full((BLOCK_M,), LOWEST, tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
        tl.zeros((BLOCK_M, PADDED_WIDTH), tl.float32),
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
            is_read = found[:, None] & in_width
            values = tl.load(_heads(v, v_strides, block, token, kv_head, column), is_read, 0.0)
            ahead, is_seen, more = key[None, :] - own, None, None
            if TAIL > 0:
                is_read = found[:, None] & in_tail
                tails = tl.load(_heads(k, k_strides, block, token, kv_head, tail), is_read, 0.0)
                more = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
                more = _dot(row_tails, tl.trans(decode(tails, rows)), more)
            if is_masked:
                is_seen = (key < end)[None, :] & (ahead >= -left) & (ahead <= right)
                is_seen = _in_tree(is_seen, tree, tree_strides, key - (length - count), is_row)
            state = _absorb(state, rows, keys, values, more, is_seen, ahead, slopes, scale, SOFTCAP)
        if not is_masked:
            begin = all_see

    # No program reads the new tokens from the cache, so the first tile's may write them meanwhile.
    if new_k is not None:
        for base in range(0, tl.where(split == 0, length - known, 0), BLOCK_N):
            new = base + tl.arange(0, BLOCK_N)
            is_new = known + new < length
            block, token, found = _locate(
                known + new, is_new, sequence, table, table_strides, blocks, capacity, PAGE
            )
            is_key, is_value = found[:, None] & in_depth, found[:, None] & in_width
            keys = tl.load(_heads(new_k, new_k_strides, sequence, new, kv_head, dim), is_key, 0.0)
            values = tl.load(
                _heads(new_v, new_v_strides, sequence, new, kv_head, column), is_value, 0.0
            )
            writes = tl.full((1, 1), tile, tl.int32) == 0
            keys = _append(
                _heads(k, k_strides, block, token, kv_head, dim), keys, k_scale, is_key & writes
            )
            values = _append(
                _heads(v, v_strides, block, token, kv_head, column),
                values,
                v_scale,
                is_value & writes,
            )
            ahead = (known + new)[None, :] - own
            is_seen = found[None, :] & (ahead >= -left) & (ahead <= right)
            is_seen = _in_tree(is_seen, tree, tree_strides, known + new - (length - count), is_row)
            state = _absorb(state, rows, keys, values, None, is_seen, ahead, slopes, scale, SOFTCAP)

    peak, total, mixed = state
    if v_scales is not None:
        mixed *= v_scale
    if sinks is not None:
        sink = widen(tl.load(sinks + head * sinks_step)) * _LOG2_E
        sink = tl.where(split == 0, sink, -float("inf"))
        highest = tl.maximum(peak, sink)
        decay = tl.exp2(peak - highest)
        peak, total = highest, total * decay + tl.exp2(sink - highest)
        mixed *= decay[:, None]
    if SPLITS > 1:
        out, lse = out + split * out_strides[4], lse + split * lse_strides[4]
    result = tl.where(total[:, None] == 0, 0.0, mixed * (1 / total)[:, None])
    store(
        _heads(out, out_strides, sequence, first_token + query, head, column),
        result,
        is_row & in_width,
    )
    if lse is not None:
        logs = tl.where(total == 0, float("inf"), (peak + tl.log2(total)) / _LOG2_E)
        cells = _heads(lse, lse_strides, sequence, first_token + query, head, tl.arange(0, 1))
        tl.store(cells, logs[:, None], is_row)
