"""KV caches that keep heads before tokens, and attention over them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from infini.ops._catalog.common.requirements import require_indices, require_shape
from infini.ops._compat.adapter import Target, require_rank
from infini.ops._errors import ArgumentValueError


def _tokens_first(k_cache: Tensor, v_cache: Tensor) -> tuple[Tensor, Tensor]:
    require_rank("k_cache", k_cache, "blocks", "Hkv", "block_size", "D")
    require_rank("v_cache", v_cache, "blocks", "Hkv", "block_size", "D")
    return k_cache.transpose(1, 2), v_cache.transpose(1, 2)


def _by_run(name: str, scale: Tensor | None, heads: int, runs: int) -> Tensor | None:
    if scale is None or scale.numel() == 1:
        return scale
    if scale.numel() != heads:
        raise ArgumentValueError(f"fp8 needs `{name}`: one value, or one per head")
    return scale.reshape(heads, 1).expand(heads, runs).flatten()


def reshape_and_cache(
    write: Target,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    kv_cache_dtype: str = "auto",
) -> None:
    """Writes to caches of `[blocks, H, D / x, block_size, x]` and `[blocks, H, D, block_size]`."""
    require_rank("key_cache", key_cache, "blocks", "heads", "D / x", "block_size", "x")
    blocks, heads, runs, size, x = key_cache.shape
    require_shape("value_cache", value_cache, blocks, heads, runs * x, size)
    require_shape("key", key, "tokens", heads, runs * x)
    require_shape("value", value, "tokens", heads, runs * x)
    # Each run of `x` elements is written as a head of its own.
    rows = [tensor.unflatten(2, (runs, x)).flatten(1, 2) for tensor in (key, value)]
    caches = [key_cache.movedim(3, 1), value_cache.movedim(3, 1).unflatten(3, (runs, x))]
    scales: list[Tensor | None] = [None, None]
    if kv_cache_dtype != "auto":
        scales = [
            _by_run("k_scale", k_scale, heads, runs),
            _by_run("v_scale", v_scale, heads, runs),
        ]
    if heads == 0 or all(cache.stride(2) == runs * cache.stride(3) for cache in caches):
        views = [cache.view(blocks, size, heads * runs, x) for cache in caches]
        write(*rows, slot_mapping, *scales, kv_cache_dtype, *views)
        return
    for head in range(heads):  # No one view holds them all.
        own = slice(head * runs, (head + 1) * runs)
        write(
            *[tensor[:, own] for tensor in rows],
            slot_mapping,
            *[scale if scale is None or scale.numel() == 1 else scale[own] for scale in scales],
            kv_cache_dtype,
            *[cache[:, :, head] for cache in caches],
        )


def kv_caching_infinilm(
    write: Target, k: Tensor, v: Tensor, past_kv_lengths: Tensor, k_cache: Tensor, v_cache: Tensor
) -> None:
    """Writes `[B, H, S, D]` to caches of `[B, H, L, D]`, from each `past_kv_lengths`."""
    require_rank("k", k, "B", "H", "S", "D")
    batch, heads, new, depth = k.shape
    require_shape("v", v, batch, heads, new, "D")
    require_shape("k_cache", k_cache, batch, heads, "L", depth)
    room = k_cache.shape[2]
    require_shape("v_cache", v_cache, batch, heads, room, v.shape[3])
    require_indices("past_kv_lengths", past_kv_lengths, batch)
    device = past_kv_lengths.device
    positions = past_kv_lengths[:, None] + torch.arange(new, device=device)
    is_inside = (positions >= 0) & (positions < room)
    sequences = torch.arange(batch, device=device)
    # Past its end lies the next sequence, so such a token gets a slot that does not exist.
    slots = positions.add(sequences[:, None], alpha=room).where(is_inside, batch * room)
    rows = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (k, v)]
    write(*rows, slots.flatten(), None, None, "auto", *_tokens_first(k_cache, v_cache))


def paged_caching_infinilm(
    write: Target, k: Tensor, v: Tensor, slot_mapping: Tensor, k_cache: Tensor, v_cache: Tensor
) -> None:
    """Writes `[T, Hkv, D]` to its slots in caches of `[blocks, Hkv, block_size, D]`."""
    write(k, v, slot_mapping, None, None, "auto", *_tokens_first(k_cache, v_cache))


def paged_attention_infinilm(
    attend: Target,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    alibi_slopes: Tensor | None = None,
    scale: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Decodes `[B, H, D]` on caches of `[blocks, Hkv, block_size, D]`."""
    require_rank("q", q, "B", "H", "D")
    require_rank("block_tables", block_tables, "B", "blocks")
    require_rank("seq_lens", seq_lens, "B")
    if out is not None:
        require_rank("out", out, "B", "H", "D")
    result: Tensor = attend(
        q.unsqueeze(1),
        *_tokens_first(k_cache, v_cache),
        cache_seqlens=seq_lens,
        block_table=block_tables,
        alibi_slopes=alibi_slopes,
        softmax_scale=scale,
        out=None if out is None else out.unsqueeze(1),
    )
    return result.squeeze(1) if out is None else out


def paged_attention_prefill_infinilm(
    attend: Target,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    cum_seq_lens_q: Tensor,
    alibi_slopes: Tensor | None = None,
    scale: float | None = None,
    out: Tensor | None = None,
) -> Any:
    """Attends causally from packed `[T, H, D]`, which are the last of each `seq_lens`."""
    require_rank("q", q, "T", "H", "D")
    require_rank("block_tables", block_tables, "B", "blocks")
    keys, values = _tokens_first(k_cache, v_cache)
    return attend(
        *(q, keys, values, cum_seq_lens_q, None, alibi_slopes, block_tables),
        # Bounds, since the true ones would have to be waited for.
        max_seqlen_q=q.shape[0],
        max_seqlen_k=block_tables.shape[1] * keys.shape[1],
        softmax_scale=scale,
        causal=True,
        out=out,
        seqused_k=seq_lens,
    )


TARGETS: dict[Callable[..., Any], str] = {
    reshape_and_cache: "reshape_and_cache_flash",
    kv_caching_infinilm: "reshape_and_cache_flash",
    paged_caching_infinilm: "reshape_and_cache_flash",
    paged_attention_infinilm: "flash_attn_with_kvcache",
    paged_attention_prefill_infinilm: "flash_attn_varlen_func",
}
