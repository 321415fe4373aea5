"""The write to a paged KV cache, a few heads to a program."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from infini.ops._backends.triton import indexed, planning
from infini.ops._backends.triton.deferred import jit
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch

if TYPE_CHECKING:
    import triton.language as tl


@jit
def _copy(
    sources: tl.tensor,
    source_strides: tl.tuple,
    cache: tl.tensor,
    cache_strides: tl.tuple,
    depth: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    slot: tl.tensor,
    block_size: tl.tensor,
    is_kept: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    sources += token * source_strides[2] + head * source_strides[1]
    cache += slot // block_size * cache_strides[3] + slot % block_size * cache_strides[2]
    cache += head * cache_strides[1]
    for start in range(0, depth, BLOCK_SIZE):
        column = start + tl.arange(0, BLOCK_SIZE).to(tl.int64)[None, :]
        mask = is_kept & (column < depth)
        values = tl.load(sources + column * source_strides[0], mask)
        tl.store(cache + column * cache_strides[0], values, mask)


@jit
def cache_write(
    key: tl.tensor,
    value: tl.tensor,
    slot_mapping: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    slots: tl.tensor,
    block_size: tl.tensor,
    slot_step: tl.tensor,
    key_depth: tl.tensor,
    value_depth: tl.tensor,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    key_cache_strides: tl.tuple,
    value_cache_strides: tl.tuple,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Strides run from the last dimension."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    token, head = row // heads, row % heads
    slot = tl.load(slot_mapping + token * slot_step, token < tokens, -1).to(tl.int64)
    is_kept = (slot >= 0) & (slot < slots)
    # fmt: off
    _copy(key, key_strides, key_cache, key_cache_strides, key_depth,
          token, head, slot, block_size, is_kept, BLOCK_SIZE)
    _copy(value, value_strides, value_cache, value_cache_strides, value_depth,
          token, head, slot, block_size, is_kept, BLOCK_SIZE)
    # fmt: on


def _width(call: Call) -> int:
    return int(call["key"].shape[2])


def _launch(call: Call, BLOCK_ROWS: int, BLOCK_SIZE: int) -> Launch:
    slots, (blocks, block_size, heads, _) = call["slot_mapping"], call["key_cache"].shape
    operands: dict[str, Any] = {}
    for name in ("key", "value", "key_cache", "value_cache"):
        operands |= {name: name, f"{name}_strides": planning.strides_of(call[name])}
    for name in ("key", "value"):
        depth = call[name].shape[2]
        operands[f"{name}_depth"] = depth and planning.multiple(depth, planning.lanes(call[name]))
    return Launch(
        (max(1, planning.blocks(len(slots) * heads, BLOCK_ROWS)),),
        slot_mapping="slot_mapping",
        tokens=len(slots),
        heads=heads,
        slots=blocks * block_size,
        block_size=block_size,
        slot_step=slots.stride(0),
        **operands,
    )


def _declines(call: Call) -> str | None:
    if call["kv_cache_dtype"] != "auto":
        return "it takes no fp8 cache"
    return planning.declines_dtypes(call, "key")


IMPLEMENTATIONS = [
    planning.implementation(
        "reshape_and_cache_flash",
        cache_write,
        _launch,
        *indexed.variants(_width),
        _declines,
        unmeasured=True,
    )
]
