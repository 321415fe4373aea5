"""The gated delta rule, a token at a time unless its sequences are long.

A program holds some columns of one head's state.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from infini.ops._backends.triton import planning, sequences
from infini.ops._backends.triton.common import store, widen
from infini.ops._backends.triton.deferred import jit
from infini.ops._backends.triton.delta_chunks import (
    CHUNK,
    MATRICES,
    VECTORS,
    scan_chunks,
    solve_chunks,
)
from infini.ops._backends.triton.delta_gates import gates, row_of
from infini.ops._backends.triton.sequences import owned_tokens, sequence_at
from infini.ops.declare import bucket
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch, Launches, Options

if TYPE_CHECKING:
    import triton.language as tl

_Shape = tuple[int, int, int]  # Warps, stages, and the columns of a program.
_MAX_DEPTH, _MAX_CHUNKED_DEPTH = 1024, 128
_TENSORS = ("q", "k", "v", "g", "beta", "state", "out", "A_log", "dt_bias")


@jit
def delta_rule(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    cu_seqlens: tl.tensor,
    state_indices: tl.tensor,
    has_initial_state: tl.tensor,
    places: tl.tuple,
    factor: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    g_strides: tl.tuple,
    beta_strides: tl.tuple,
    state_strides: tl.tuple,
    out_strides: tl.tuple,
    A_log_strides: tl.tuple,
    dt_bias_strides: tl.tuple,
    NORMALIZES: tl.constexpr,
    PADDED_DEPTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    strips = tl.cdiv(width, BLOCK_SIZE).to(tl.int32)
    place, strip = tl.program_id(0) // strips, tl.program_id(0) % strips
    number, head = (place // heads.to(tl.int32)).to(tl.int64), place % heads.to(tl.int32)
    shared, head = (head // group.to(tl.int32)).to(tl.int64), head.to(tl.int64)
    batch, first, end, slot, is_read = sequence_at(
        number, cu_seqlens, state_indices, has_initial_state, places
    )
    dim = tl.arange(0, PADDED_DEPTH).to(tl.int64)
    column = strip * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE).to(tl.int64)
    cells = state + slot * state_strides[3] + head * state_strides[2]
    cells += dim[:, None] * state_strides[1] + column[None, :] * state_strides[0]
    inside = (dim < depth)[:, None] & (column < width)[None, :]
    held = tl.load(cells, inside & (dim < tl.where(is_read, depth, 0))[:, None], 0.0)
    start, stop = owned_tokens(number, first, cu_seqlens, places)
    for token in range(start, stop):
        result = tl.zeros((BLOCK_SIZE,), tl.float32)
        if (token >= first) & (token < end):
            query = row_of(q, q_strides, batch, token, shared) + dim * q_strides[0]
            key = row_of(k, k_strides, batch, token, shared) + dim * k_strides[0]
            value = row_of(v, v_strides, batch, token, head) + column * v_strides[0]
            qs, ks = widen(tl.load(query, dim < depth, 0.0)), widen(tl.load(key, dim < depth, 0.0))
            vs = widen(tl.load(value, column < width, 0.0))
            decay = tl.load(row_of(g, g_strides, batch, token, head))
            share = tl.load(row_of(beta, beta_strides, batch, token, head))
            decay, share = gates(decay, share, head, A_log, A_log_strides, dt_bias, dt_bias_strides)
            if NORMALIZES:
                qs *= tl.rsqrt(tl.sum(qs * qs) + 1e-6)
                ks *= tl.rsqrt(tl.sum(ks * ks) + 1e-6)
            held *= tl.exp(decay)
            held += ks[:, None] * (share * (vs - tl.sum(held * ks[:, None], 0)))[None, :]
            result = factor * tl.sum(tl.where(inside, held, 0.0) * qs[:, None], 0)
        targets = row_of(out, out_strides, batch, token, head) + column * out_strides[0]
        store(targets, result, column < width)
    tl.store(cells, held, inside & (dim < tl.where(first < end, depth, 0))[:, None])


def _takes_chunks(call: Call) -> bool:
    """From rounded sizes, so that the calls of one signature agree."""
    q = call["q"]
    is_long = bucket(q.shape[:2].numel()) >= max(32, 8 * bucket(sequences.count_of(call)))
    return is_long and q.element_size() == 2 and q.shape[3] <= _MAX_CHUNKED_DEPTH


def _launch(call: Call, BLOCK_SIZE: int) -> Launch | Launches:
    (heads, depth, width), scale = call["state"].shape[1:], call["scale"]
    count, (batch, tokens) = sequences.count_of(call), call["q"].shape[:2]
    given = sequences.placing(call, _TENSORS) | {
        "factor": float(depth**-0.5 if scale is None else scale),
        "heads": heads,
        "group": heads // call["q"].shape[2],
        "depth": planning.multiple(depth, planning.lanes(call["q"])),
        "width": planning.multiple(width, planning.lanes(call["v"])),
        "NORMALIZES": call["use_qk_l2norm"],
        "PADDED_DEPTH": bucket(depth),
    }
    grid = (count * heads * planning.blocks(width, BLOCK_SIZE),)
    if not _takes_chunks(call):
        return Launch(grid, **given)

    def without(*names: str) -> dict[str, Any]:
        return {name: given[name] for name in given if name.removesuffix("_strides") not in names}

    is_packed = call["cu_seqlens"] is not None
    chunks = tokens // CHUNK + count if is_packed else batch * planning.blocks(tokens, CHUNK)
    launches = Launches(
        matrices=((chunks, heads, MATRICES, CHUNK, CHUNK), torch.bfloat16),
        vectors=((chunks, heads, VECTORS, CHUNK), torch.float32),
    )
    given |= {name: name for name in launches.scratch} | {"PADDED_DEPTH": max(bucket(depth), 16)}
    solving = without("v", "state", "out", "has_initial_state", "width")
    launches.add(solve_chunks, Launch((chunks * heads,), **solving), Options(4, 1, {}))
    scanning = without("g", "beta", "A_log", "dt_bias", "factor", "NORMALIZES")
    launches.add(scan_chunks, Launch(grid, **scanning, BLOCK_SIZE=BLOCK_SIZE))
    return launches


def _options(by_token: Sequence[_Shape], by_chunk: Sequence[_Shape]) -> planning.Variants:
    return lambda call: [
        Options(warps, stages, {"BLOCK_SIZE": size})
        for warps, stages, size in (by_chunk if _takes_chunks(call) else by_token)
    ]


def _declines(call: Call) -> str | None:
    if call["q"].shape[3] > _MAX_DEPTH:
        return f"it takes heads of up to {_MAX_DEPTH}"
    return planning.declines_dtypes(call, *_TENSORS) or sequences.declines(call)


IMPLEMENTATIONS = [
    planning.implementation(
        "gated_delta_rule",
        delta_rule,
        _launch,
        _options([(4, 1, 32), (1, 1, 8), (2, 1, 16)], [(4, 2, 64), (4, 1, 32)]),
        _options([(1, 1, 32), (4, 1, 64), (8, 1, 128)], [(4, 3, 64), (8, 2, 128)]),
        _declines,
        unmeasured=True,
    )
]
