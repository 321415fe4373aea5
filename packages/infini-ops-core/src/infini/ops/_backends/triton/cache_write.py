"""The writes to a paged KV cache, a few heads to a program."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from infini.ops._backends.triton import indexed, planning
from infini.ops._backends.triton.common import widen
from infini.ops._backends.triton.deferred import jit
from infini.ops._backends.triton.fp8 import as_bytes, encode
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
    scales: tl.tensor,
    scale_step: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    slot: tl.tensor,
    block_size: tl.tensor,
    is_kept: tl.tensor,
    IS_E5M2: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    sources += token * source_strides[2] + head * source_strides[1]
    cache += slot // block_size * cache_strides[3] + slot % block_size * cache_strides[2]
    cache += head * cache_strides[1]
    for start in range(0, depth, BLOCK_SIZE):
        column = start + tl.arange(0, BLOCK_SIZE).to(tl.int64)[None, :]
        mask = is_kept & (column < depth)
        values = tl.load(sources + column * source_strides[0], mask)
        if scales is None:
            tl.store(cache + column * cache_strides[0], values, mask)
        else:
            codes = encode(widen(values), widen(tl.load(scales + head * scale_step)), IS_E5M2)
            tl.store(as_bytes(cache + column * cache_strides[0]), codes, mask)


@jit
def cache_write(
    key: tl.tensor,
    value: tl.tensor,
    slot_mapping: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    slots: tl.tensor,
    block_size: tl.tensor,
    slot_step: tl.tensor,
    key_depth: tl.tensor,
    value_depth: tl.tensor,
    key_scale_step: tl.tensor,
    value_scale_step: tl.tensor,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    key_cache_strides: tl.tuple,
    value_cache_strides: tl.tuple,
    IS_JOINED: tl.constexpr,
    IS_E5M2: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Strides run from the last dimension. In a joined cache, the values follow the keys."""
    if IS_JOINED:
        value_cache += key_depth * key_cache_strides[0]
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    token, head = row // heads, row % heads
    slot = tl.load(slot_mapping + token * slot_step, token < tokens, -1).to(tl.int64)
    is_kept = (slot >= 0) & (slot < slots)
    # fmt: off
    _copy(key, key_strides, key_cache, key_cache_strides, key_depth, key_scales, key_scale_step,
          token, head, slot, block_size, is_kept, IS_E5M2, BLOCK_SIZE)
    _copy(value, value_strides, value_cache, value_cache_strides, value_depth, value_scales,
          value_scale_step, token, head, slot, block_size, is_kept, IS_E5M2, BLOCK_SIZE)
    # fmt: on


# Each operator's names for the rows, the cache and the scale of the keys, and of the values.
_NAMES = {
    "reshape_and_cache_flash": (
        ("key", "key_cache", "k_scale"),
        ("value", "value_cache", "v_scale"),
    ),
    "concat_and_cache_mla": (("kv_c", "kv_cache", "scale"), ("k_pe", "kv_cache", "scale")),
}


def _width(call: Call) -> int:
    return int(call.arguments[0].shape[-1])


def _scale(call: Call, name: str) -> Tensor | None:
    return None if call["kv_cache_dtype"] == "auto" else call[name].squeeze()


def _launch(call: Call, BLOCK_ROWS: int, BLOCK_SIZE: int) -> Launch:
    slots, is_joined = call["slot_mapping"], call.operator == "concat_and_cache_mla"
    operands: dict[str, Any] = {}
    for role, names in zip(("key", "value"), _NAMES[call.operator], strict=True):
        rows, cache = (call[name].unsqueeze(-2) if is_joined else call[name] for name in names[:2])
        depth, scale = rows.shape[2], _scale(call, names[2])
        operands |= {
            role: names[0],
            f"{role}_strides": planning.strides_of(rows),
            f"{role}_cache": names[1],
            f"{role}_cache_strides": planning.strides_of(cache),
            f"{role}_depth": depth and planning.multiple(depth, planning.lanes(rows)),
            f"{role}_scales": None if scale is None else names[2],
            f"{role}_scale_step": None if scale is None else sum(scale.stride()),
        }
    blocks, block_size, heads, _ = cache.shape
    return Launch(
        (max(1, planning.blocks(len(slots) * heads, BLOCK_ROWS)),),
        slot_mapping="slot_mapping",
        tokens=len(slots),
        heads=heads,
        slots=blocks * block_size,
        block_size=block_size,
        slot_step=slots.stride(0),
        IS_JOINED=is_joined,
        IS_E5M2=call["kv_cache_dtype"] == "fp8_e5m2",
        **operands,
    )


def _declines(call: Call) -> str | None:
    floats = [_NAMES[call.operator][0][0]]
    for *_, name in _NAMES[call.operator]:
        if (scale := _scale(call, name)) is not None:
            if scale.dim() > 1 or scale.device != call.device:
                return f"it takes no `{name}` on the host, or of several dimensions"
            floats.append(name)
    return planning.declines_dtypes(call, *floats)


IMPLEMENTATIONS = [
    planning.implementation(
        name, cache_write, _launch, *indexed.variants(_width), _declines, unmeasured=True
    )
    for name in _NAMES
]
