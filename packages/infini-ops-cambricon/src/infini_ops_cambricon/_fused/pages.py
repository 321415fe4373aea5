"""KV caches as the vendor addresses them: `[blocks, heads, block_size, D]`, by int32 indices.

It checks no index, so those that are out of range are removed on the device first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from infini.ops.plugin import Call
from infini_ops_cambricon._fused.common import INT32_MAX, Run, vendor


def by_head(cache: Tensor) -> Tensor:
    return cache.transpose(1, 2)


def by_token(cache: Tensor) -> Tensor:
    """An NHD cache is an HND one whose blocks hold one token. Slots keep their numbers."""
    return cache.view(-1, cache.shape[2], 1, cache.shape[3])


def vendor_view(keys: Tensor, values: Tensor) -> Callable[[Tensor], Tensor] | str:
    """What gives the vendor both caches without a copy, or why nothing does."""
    if keys.shape != values.shape or keys.numel() == 0 or keys.shape[:2].numel() > INT32_MAX:
        return "the caches must have one shape, with 1 to 2**31 - 1 slots"
    if by_head(keys).is_contiguous() and by_head(values).is_contiguous():
        return by_head
    if keys.is_contiguous() and values.is_contiguous():
        return by_token
    return "the caches must be dense; see `kv_cache_layout`"


def write(key: Tensor, value: Any, keys: Tensor, values: Any, slots: Tensor) -> None:
    """To caches in the vendor's view. A slot outside them is skipped. Latents have no values."""
    is_inside = (slots >= 0) & (slots < keys.shape[0] * keys.shape[2])
    slots = torch.where(is_inside, slots, -1).int().contiguous()
    value = None if value is None else value.contiguous()
    vendor.reshape_paged_cache(key.contiguous(), value, keys, values, slots)


def existing_blocks(table: Tensor, lengths: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    """The table and lengths, as int32, without the keys that lie outside `cache`."""
    blocks, size = cache.shape[:2]
    inside = table.clamp(0, blocks - 1)
    is_missing = inside != table
    starts = torch.arange(0, table.shape[1] * size, size, device=table.device)
    counts = (lengths[:, None] - starts).clamp_(0, size).masked_fill_(is_missing, 0)
    order = is_missing.int().argsort(dim=1, stable=True)
    return inside.gather(1, order).int().contiguous(), counts.sum(1).int()


def _view_to_write(call: Call, keys: Tensor, values: Tensor) -> Callable[[Tensor], Tensor] | str:
    if call["kv_cache_dtype"] != "auto":
        return "takes no fp8 cache"
    if len(call["slot_mapping"]) == 0:
        return "takes at least one token"
    return vendor_view(keys, values)


def prepare_write(call: Call, variant: str) -> Run | str:
    view = _view_to_write(call, call["key_cache"], call["value_cache"])
    if isinstance(view, str):
        return view

    def run(key: Tensor, value: Tensor, slots: Tensor, *rest: Any) -> None:
        write(key[: len(slots)], value[: len(slots)], view(rest[-2]), view(rest[-1]), slots)

    return run


def prepare_latent_write(call: Call, variant: str) -> Run | str:
    view = _view_to_write(call, *[call["kv_cache"][:, :, None]] * 2)
    if isinstance(view, str):
        return view

    def run(kv_c: Tensor, k_pe: Tensor, cache: Tensor, slots: Tensor, *_: Any) -> None:
        key = torch.cat([kv_c, k_pe], 1)[: len(slots), None]
        write(key, None, view(cache[:, :, None]), None, slots)

    return run
