"""Stands in for MetaX's `flash_mla`. It gives NaN to a query that sees no key."""

import torch
from flash_attn import attend, calls, integers


def get_mla_metadata(cache_seqlens, num_heads_per_head_k, num_heads_k, /):
    return (integers(cache_seqlens), num_heads_per_head_k, num_heads_k), None


def flash_mla_with_kvcache(
    q, k_cache, table, lengths, head_dim_v, metadata, splits, /, *, softmax_scale, causal
):
    calls.append("flash_mla_with_kvcache")
    _, size, kv_heads, depth = k_cache.shape
    assert (size & (size - 1), depth, head_dim_v) == (0, 576, 512)
    assert metadata == (integers(lengths), q.shape[1] * q.shape[2] // kv_heads, kv_heads)
    plain = {"window_size": (-1, -1), "alibi_slopes": None, "softcap": 0}
    out = q.new_empty(*q.shape[:3], head_dim_v)
    for row, length in enumerate(integers(lengths)):
        keys = k_cache[integers(table[row])].flatten(0, 1)[:length]
        assert len(keys) == length
        values = keys[..., :head_dim_v]
        out[row] = attend(
            q[row], keys, values, row, softmax_scale=softmax_scale, causal=causal, **plain
        )
        out[row, : max(q.shape[1] - length, 0) if causal or not length else 0] = torch.nan
    return out, None
