"""The two FlashAttention forms."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from infini.ops.plugin import Call
from infini_ops_cambricon._fused import pages
from infini_ops_cambricon._fused.common import INT32_MAX, Run, dense_output, vendor

_HEAD_SIZES = (32, 64, 80, 96, 128, 160, 192, 224, 256, 512, 576)
_PREFILL_BLOCK_SIZE = 16
_DECODE_BLOCK_SIZES = (1, 2, 4, 8, 16, 32, 64)
_MOST_DECODE_ROWS = 128  # Queries times the query heads of one KV head.


def _why_not(call: Call, *others: str) -> str | None:
    (_, keys, values), table = call.arguments[:3], call["block_table"]
    for name in ("sinks", "k_descale", "v_descale", *others):
        if call[name] is not None:
            return f"takes no `{name}`"
    # The vendor has ALiBi, but does not say which distances it uses.
    if call["alibi_slopes"] is not None or call["softcap"]:
        return "takes no `alibi_slopes` or `softcap`"
    if keys.shape[-1] not in _HEAD_SIZES or values.shape[-1] not in _HEAD_SIZES:
        return f"takes the head sizes {_HEAD_SIZES}"
    if any(tensor is not None and tensor.numel() == 0 for tensor in (call["q"], keys, table)):
        return "takes no empty tensor"
    if table is not None and table.numel() * keys.shape[1] > INT32_MAX:
        return "`block_table` must address fewer than 2**31 tokens"
    return None


def _window(call: Call) -> tuple[int, int]:
    """With -1 for no limit, and 0 on the right if it is causal."""
    left, right = (n if 0 <= n < INT32_MAX // 2 else -1 for n in call["window_size"])
    return left, 0 if call["causal"] else right


def _scaled(q: Tensor, scale: float | None) -> tuple[Tensor, float]:
    """With a positive scale: a fused kernel may find the maximum before scaling."""
    if scale is None:
        scale = q.shape[-1] ** -0.5
    elif scale <= 0:
        q, scale = (-q, -scale) if scale else (q * 0, 1)
    return q.contiguous(), float(scale)


def _finish(results: Any, is_blind: Tensor, out: Tensor, lse: Tensor | None) -> None:
    """Sets the queries that see no key, for which the vendor promises nothing."""
    out.masked_fill_(is_blind[..., None, None], 0)
    if lse is not None:
        lse.copy_(results[1].masked_fill_(is_blind.unsqueeze(-2), math.inf))


def _offsets(offsets: Tensor, total: int) -> Tensor:
    """Rising, and inside a tensor of `total` rows."""
    return offsets.clamp(0, total).cummax(0).values.int()


def _blind_tokens(q_offsets: Tensor, k_offsets: Tensor, total: int, right: int) -> Tensor:
    """Those in no sequence, in one without keys, or too early for its first key."""
    token = torch.arange(total, dtype=torch.int32, device=q_offsets.device)
    # The index of the token's sequence, plus 1. The two ends stand for none.
    number = torch.searchsorted(q_offsets, token, right=True)
    keys = pad(k_offsets.diff(), (1, 1))[number]
    if right < 0:
        return keys == 0
    return (keys == 0) | (pad(q_offsets, (0, 1))[number] - token - right > keys)


def prepare_prefill(call: Call, variant: str) -> Run | str:
    if reason := _why_not(call, "seqused_k"):
        return reason
    if len(call["cu_seqlens_q"]) < 2:
        return "takes at least one sequence"
    if call["block_table"] is not None:
        view = pages.vendor_view(call["k"], call["v"])
        if view is not pages.by_head or call["k"].shape[1] != _PREFILL_BLOCK_SIZE:
            return f"takes dense HND pages of {_PREFILL_BLOCK_SIZE} tokens; see `kv_cache_layout`"
    left, right = _window(call)
    mask = (True, left, -1) if right == 0 else (False, left, right)

    def run(q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, *rest: Any) -> None:
        _, table, most_q, most_k, _, scale, *_, out, lse = rest[:13]
        cu_q = _offsets(cu_q, len(q))
        if table is None:
            cu_k, room = _offsets(cu_k, len(k)), len(k)
            k, v = k.contiguous(), v.contiguous()
        else:
            table, lengths = pages.existing_blocks(table, cu_k.long().diff(), k)
            cu_k, room = pad(lengths.cumsum(0), (1, 0)).int(), table.shape[1] * k.shape[1]
            k, v = pages.by_head(k), pages.by_head(v)
        q, scale = _scaled(q, scale)
        bounds = max(1, min(most_q, len(q))), max(1, min(most_k, room))
        with dense_output(out) as dense:
            tensors = q, k, v, dense, cu_q, cu_k, None, None
            results = vendor.flash_attention(
                *tensors, *bounds, scale, *mask, torch.float32, lse is not None, table
            )
            _finish(results, _blind_tokens(cu_q, cu_k, len(q), right), dense, lse)

    return run


def _why_not_decode(call: Call, block_size: int) -> str | None:
    if call["rotary_cos"] is not None or call["cache_leftpad"] is not None:
        return "takes no `rotary_cos` or `cache_leftpad`"
    if call["block_table"] is not None and block_size not in _DECODE_BLOCK_SIZES:
        return f"takes HND pages of the sizes {_DECODE_BLOCK_SIZES}"
    _, queries, heads, _ = call["q"].shape
    if queries > 1 and _window(call)[1] != 0:
        return "takes several queries only if they are causal"
    if queries * heads // call["k_cache"].shape[2] > _MOST_DECODE_ROWS:
        return f"takes at most {_MOST_DECODE_ROWS} queries and query heads to a KV head"
    return None


def _slots(table: Tensor, lengths: Tensor, new: int, cache: Tensor) -> Tensor:
    """Where `new` tokens go at the end of each sequence; -1 where that is outside `cache`."""
    blocks, size = cache.shape[:2]
    positions = lengths[:, None] + torch.arange(new, device=table.device)
    inside = positions.clamp(0, table.shape[1] * size - 1)
    block = table.gather(1, inside // size).long()
    is_valid = (inside == positions) & (block >= 0) & (block < blocks)
    return torch.where(is_valid, block * size + inside % size, -1).flatten()


def _is_latent(call: Call) -> bool:
    """Whether the values lie as the first part of each key would, and nothing is appended."""
    keys, values = call["k_cache"], call["v_cache"]
    is_narrower = values.shape[3] < keys.shape[3]
    return is_narrower and values.stride() == keys.stride() and call["k"] is None


def prepare_decode(call: Call, variant: str) -> Run | str:
    if reason := _why_not(call, "tree_mask"):
        return reason
    is_latent = _is_latent(call)
    view = pages.vendor_view(call["k_cache"], call["k_cache" if is_latent else "v_cache"])
    if isinstance(view, str):
        return view
    if reason := _why_not_decode(call, view(call["k_cache"]).shape[2]):
        return reason
    left = _window(call)[0]

    def run(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any, *rest: Any) -> None:
        _, _, known, rows, _, table, _, scale, *_, out, lse = rest[:16]
        (batch, queries), size, device = q.shape[:2], k_cache.shape[1], q.device
        keys, values = view(k_cache), None  # Then it reads the values from the keys.
        if not is_latent:
            values = view(v_cache)
        elif v_cache.data_ptr() != k_cache.data_ptr():
            values = view(v_cache).contiguous()
        if table is None:  # A dense cache has one block to a sequence.
            table = (torch.arange(batch, device=device) if rows is None else rows)[:, None]
        room = table.shape[1] * size
        if not isinstance(known, Tensor):
            known = torch.full((batch,), room if known is None else int(known), device=device)
        lengths = known.long()
        if k is not None and k.numel():
            slots = _slots(table, lengths, k.shape[1], k_cache)
            pages.write(k.flatten(0, 1), v.flatten(0, 1), keys, values, slots)
            lengths = lengths + k.shape[1]
        table, lengths = pages.existing_blocks(table, lengths, k_cache)
        if view is pages.by_token:
            offsets = torch.arange(size, dtype=torch.int32, device=device)
            table = (table[..., None] * size + offsets).flatten(1)
        q, scale = _scaled(q, scale)
        with dense_output(out) as dense:
            # Nothing says that the vendor takes a length of 0.
            tensors = q, keys, values, dense, table, lengths.clamp(min=1), None, None, None
            results = vendor.single_query_cached_kv_attn(
                *tensors, room, left, -1, scale, lse is not None
            )
            needed = torch.arange(queries, 0, -1, device=device)
            _finish(results, lengths[:, None] < needed, dense, lse)

    return run
