"""Rotary embedding, a few heads to a program: first those of the queries, then the keys'."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from infini.ops._backends.triton import indexed, planning
from infini.ops._backends.triton.common import locate, store, widen
from infini.ops._backends.triton.deferred import jit
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch

if TYPE_CHECKING:
    import triton.language as tl


@jit
def _turn(
    block: tl.tensor,
    heads: tl.tensor,
    count: tl.tensor,
    strides: tl.tuple,
    positions: tl.tensor,
    tokens: tl.tensor,
    sizes: tl.tuple,
    position_strides: tl.tuple,
    cache: tl.tensor,
    cache_rows: tl.tensor,
    cache_strides: tl.tuple,
    pairs: tl.tensor,
    offset: tl.tensor,
    axes: tl.tuple,
    MIXES_AXES: tl.constexpr,
    IS_NEOX: tl.constexpr,
    INVERSE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """`strides` are along a head, from head to head, and then of the tokens.

    `axes` is the step between a token's three positions, and the sizes of their sections.
    """
    row = block.to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    token = row // count
    positions += locate(token, sizes, position_strides)
    position = tl.load(positions, token < tokens, -1)
    if axes is not None:
        second = tl.load(positions + axes[0], token < tokens, -1).to(tl.int64)
        third = tl.load(positions + 2 * axes[0], token < tokens, -1).to(tl.int64)
        exist = (tl.minimum(second, third) >= 0) & (tl.maximum(second, third) < cache_rows)
        position = tl.where(exist, position, -1)
    head = heads + locate(token, sizes, strides, 2) + row % count * strides[1] + offset * strides[0]
    angles = cache + position.to(tl.int64) * cache_strides[1]
    for start in range(0, pairs, BLOCK_SIZE):
        pair = start + tl.arange(0, BLOCK_SIZE).to(tl.int64)[None, :]
        mask = (position >= 0) & (position < cache_rows) & (pair < pairs)
        own = angles
        if axes is not None:
            if MIXES_AXES:
                is_second = (pair % 3 == 1) & (pair < 3 * axes[2])
                is_third = (pair % 3 == 2) & (pair < 3 * axes[3])
            else:
                is_second, is_third = pair >= axes[1], pair >= axes[1] + axes[2]
            followed = tl.where(is_third, third, tl.where(is_second, second, position))
            own = cache + followed * cache_strides[1]
        cosine = widen(tl.load(own + pair * cache_strides[0], mask))
        sine = widen(tl.load(own + (pairs + pair) * cache_strides[0], mask))
        if INVERSE:
            sine = -sine
        xs = head + (pair if IS_NEOX else 2 * pair) * strides[0]
        ys = xs + (pairs if IS_NEOX else 1) * strides[0]
        x, y = widen(tl.load(xs, mask)), widen(tl.load(ys, mask))
        tl.debug_barrier()  # In place, every thread's load must come before any store.
        store(xs, x * cosine - y * sine, mask)
        store(ys, y * cosine + x * sine, mask)


@jit
def rotary(
    positions: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    cache: tl.tensor,
    tokens: tl.tensor,
    sizes: tl.tuple,
    position_strides: tl.tuple,
    query_heads: tl.tensor,
    query_strides: tl.tuple,
    key_heads: tl.tensor,
    key_strides: tl.tuple,
    cache_rows: tl.tensor,
    cache_strides: tl.tuple,
    pairs: tl.tensor,
    offset: tl.tensor,
    axes: tl.tuple,
    MIXES_AXES: tl.constexpr,
    IS_NEOX: tl.constexpr,
    INVERSE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    block, query_blocks = tl.program_id(0), tl.cdiv(tokens * query_heads, BLOCK_ROWS)
    # fmt: off
    if block < query_blocks:
        _turn(block, query, query_heads, query_strides,
              positions, tokens, sizes, position_strides, cache, cache_rows, cache_strides,
              pairs, offset, axes, MIXES_AXES, IS_NEOX, INVERSE, BLOCK_ROWS, BLOCK_SIZE)
    elif key is not None:
        _turn(block - query_blocks, key, key_heads, key_strides,
              positions, tokens, sizes, position_strides, cache, cache_rows, cache_strides,
              pairs, offset, axes, MIXES_AXES, IS_NEOX, INVERSE, BLOCK_ROWS, BLOCK_SIZE)
    # fmt: on


def _width(call: Call) -> int:
    return int(call["cos_sin_cache"].shape[1] // 2)


def _launch(call: Call, BLOCK_ROWS: int, BLOCK_SIZE: int) -> Launch:
    positions, cache, count = (
        call["positions"],
        call["cos_sin_cache"],
        planning.lanes(call["query"]),
    )
    operands: dict[str, Any] = {"key_heads": None, "key_strides": None}
    blocks, axes = 0, None
    if call["mrope_section"] is not None:
        axes, positions = [positions.stride(0), *call["mrope_section"]], positions[0]
    for name in ("query", "key"):
        if (heads := call[name]) is None:
            continue
        if heads.dim() == positions.dim() + 1:
            heads = heads.unflatten(-1, (heads.shape[-1] // call["head_size"], call["head_size"]))
        operands |= {
            f"{name}_heads": heads.shape[-2],
            f"{name}_strides": planning.strides_of(heads),
        }
        blocks += planning.blocks(heads.shape[:-1].numel(), BLOCK_ROWS)
    return Launch(
        (blocks,),
        positions="positions",
        query="query",
        key="key",
        cache="cos_sin_cache",
        tokens=positions.numel(),
        sizes=list(positions.shape[1:]),
        position_strides=positions.stride()[::-1],
        cache_rows=len(cache),
        cache_strides=planning.strides_of(cache),
        pairs=planning.multiple(_width(call), count) if _width(call) else 0,
        offset=planning.multiple(call["rope_dim_offset"], count),
        axes=axes,
        MIXES_AXES=bool(call["mrope_interleaved"]),
        IS_NEOX=bool(call["is_neox"]),
        INVERSE=bool(call["inverse"]),
        **operands,
    )


def _declines(call: Call) -> str | None:
    return planning.declines_dtypes(call, "query", "cos_sin_cache")


IMPLEMENTATIONS = [
    planning.implementation(
        "rotary_embedding",
        rotary,
        _launch,
        *indexed.variants(_width),
        _declines,
        unmeasured=True,
        schema_version=2,
    )
]
