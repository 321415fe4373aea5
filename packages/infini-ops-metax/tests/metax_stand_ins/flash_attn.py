"""Stands in for MetaX's `flash_attn`: real results, its limits, and only the keywords seen."""

import torch

calls = []  # The name of each function that ran, mcoplib's and `flash_mla`'s too.


def integers(tensor):
    assert (tensor.dtype, tensor.is_contiguous()) == (torch.int32, True)
    assert tensor.min() >= 0
    return tensor.tolist()


def _keys(cache, table, row, length):
    if table is not None:
        assert cache.shape[1] in (16, 32, 64, 128, 256)
    rows = cache[row] if table is None else cache[integers(table[row])].flatten(0, 1)
    assert 0 <= length <= len(rows)
    return rows[:length]


def attend(q, k, v, row, *, softmax_scale, causal, window_size, alibi_slopes, softcap):
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert (q.shape[-1] % 8, q.stride(-1), k.stride(-1)) == (0, 1, 1)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    assert scale > 0
    k, v = (t.float().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    queries, keys = (torch.arange(len(t), device=q.device) for t in (q, k))
    ahead = keys - (queries[:, None] + len(k) - len(q))
    if alibi_slopes is not None:
        scores -= (alibi_slopes[row] if alibi_slopes.dim() == 2 else alibi_slopes)[
            :, None, None
        ] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = ((left >= 0) & (ahead < -left)) | ((right >= 0) & (ahead > right))
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0)
    return torch.einsum("hqk,khd->qhd", weights, v).to(q.dtype)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table, **options
):
    calls.append("flash_attn_varlen_func")
    assert v.shape[-1] == q.shape[-1] <= 512
    starts_q, starts_k, out = integers(cu_seqlens_q), integers(cu_seqlens_k), torch.empty_like(q)
    assert starts_q[-1] <= len(q)
    for row in range(len(starts_q) - 1):
        own, (first, end) = slice(*starts_q[row : row + 2]), starts_k[row : row + 2]
        if block_table is None:
            keys = [_keys([t[first:]], None, 0, end - first) for t in (k, v)]
        else:
            keys = [_keys(t, block_table, row, end - first) for t in (k, v)]
        out[own] = attend(q[own], *keys, row, **options)
    return out


def flash_attn_with_kvcache(q, k_cache, v_cache, block_table, cache_seqlens, **options):
    calls.append("flash_attn_with_kvcache")
    assert v_cache.shape[-1] == q.shape[-1] <= 512
    assert block_table is not None or len(k_cache) == len(q)
    rows = []
    for row, length in enumerate(integers(cache_seqlens)):
        keys = [_keys(cache, block_table, row, length) for cache in (k_cache, v_cache)]
        rows.append(attend(q[row], *keys, row, **options))
    return torch.stack(rows)
