"""A stand-in for `torch_mlu_ops`, written from its documented formulas and limits.

It refuses what they do not cover, and gives NaN where they promise nothing. Most parameters are
positional, since their names differ between releases.
"""

import functools
import math

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, silu
from torch_mlu import host_memory

__version__ = "0.0.2+stand.in"

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_HEAD_SIZES = (32, 64, 80, 96, 128, 160, 192, 224, 256, 512, 576)

last_queue = None
calls = []  # The name of each function that ran.


def _require(condition, rule):
    if not condition:
        raise RuntimeError(f"torch_mlu_ops: {rule}")


def _kernel(function):
    def lower(value):
        if not isinstance(value, Tensor):
            return value
        _require(value.device.type == "mlu", "tensors must be on the MLU")
        _require(value.is_contiguous() and value.numel(), "tensors must be dense and not empty")
        _require(value.dtype in (*_FLOATS, torch.int32, torch.int8), f"takes no {value.dtype}")
        return host_memory.on_host(value)

    @functools.wraps(function)
    def launch(*arguments, **keywords):
        global last_queue
        _require(torch.mlu.current_device() == 0, "the tensors' device must be current")
        last_queue = torch.mlu.current_stream().mlu_stream
        calls.append(function.__name__)
        results = function(*map(lower, arguments), **{k: lower(v) for k, v in keywords.items()})
        if isinstance(results, tuple):
            return tuple(map(host_memory.on_device, results))
        return host_memory.on_device(results)

    return launch


def _one_float_dtype(*tensors):
    dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
    _require(len(dtypes) == 1 and dtypes <= set(_FLOATS), "tensors must share a float dtype")


def _int32(tensor, *shape):
    _require(tensor.dtype == torch.int32 and tensor.shape == shape, f"needs int32 of {shape}")
    return tensor.tolist()


def _not_given(*values):
    _require(all(value is None for value in values), "the stand-in lacks this option")


@_kernel
def fused_rms_norm(x, residual, gamma, beta, bias, eps, keeps_sum, quant_scale=None, out=None, /):
    _not_given(beta, bias, quant_scale)
    _one_float_dtype(x, residual, gamma, out)
    _require(gamma is None or gamma.shape == x.shape[-1:], "`gamma` must match a row")
    _require(all(t is None or t.shape == x.shape for t in (residual, out)), "shapes must match")
    out = torch.empty_like(x) if out is None else out
    _require(residual is None or residual.data_ptr() != out.data_ptr(), "`out` is the residual")
    total = x.float() + (0 if residual is None else residual.float())
    normed = total / (total.square().mean(-1, keepdim=True) + eps).sqrt()
    out.copy_(normed if gamma is None else normed * gamma)
    return (out, total.to(x.dtype)) if keeps_sum else out


@_kernel
def fused_layer_norm(x, residual, gamma, beta, bias, eps, keeps_sum, /):
    _not_given(residual, bias, keeps_sum or None)
    _one_float_dtype(x, gamma, beta)
    _require(gamma.shape == beta.shape == x.shape[-1:], "`gamma` and `beta` must match a row")
    return layer_norm(x.float(), gamma.shape, gamma.float(), beta.float(), eps).to(x.dtype)


@_kernel
def active(x, mode, is_gated, coefficient=1.0, high_precision=False, gelu_approximate="none", /):
    _one_float_dtype(x)
    _require(mode in ("silu", "gelu"), "the stand-in lacks this activation")
    _require(not is_gated or x.shape[-1] % 2 == 0, "a gated row must be even")
    first, second = x.float().chunk(2, -1) if is_gated else (x.float(), 1)
    activated = silu(first) if mode == "silu" else gelu(first, approximate=gelu_approximate)
    return (activated * second).to(x.dtype)


@_kernel
def apply_rotary(x, sin, cos, positions, offsets, interleaved, discrete, dynamic_ntk, longest, /):
    _not_given(positions, offsets, discrete or None, dynamic_ntk or None)
    _one_float_dtype(x, sin, cos)
    (batch, tokens, _, size), (count, width) = x.shape, sin.shape
    _require(2 <= width <= size <= 256 and width % 2 == 0, "heads hold 2 to 256 values, in pairs")
    _require(batch <= 10240 and longest == tokens <= count, "sequences must fit the tables")
    _require(cos.shape == sin.shape, "the tables must match")
    part = x[..., :width].float()
    if interleaved:
        partner = torch.stack((-part[..., 1::2], part[..., ::2]), -1).flatten(-2)
    else:
        partner = torch.cat((-part[..., width // 2 :], part[..., : width // 2]), -1)
    x[..., :width] = partner * sin[:tokens, None] + part * cos[:tokens, None]
    return x


@_kernel
def reshape_paged_cache(k, v, k_cache, v_cache, slots, /):
    _one_float_dtype(k, v, k_cache, v_cache)
    blocks, heads, size, depth = k_cache.shape
    if v is None and v_cache is None:
        v, v_cache = k, k_cache
    _require(v_cache.shape == k_cache.shape, "the caches must match")
    _require(k.shape == v.shape == (len(k), heads, depth), "rows must match the caches")
    for token, slot in enumerate(_int32(slots, len(k))):
        _require(slot < blocks * size, "a slot is outside the caches")
        if slot >= 0:
            k_cache[slot // size, :, slot % size] = k[token]
            v_cache[slot // size, :, slot % size] = v[token]
    return k_cache, v_cache


def _paged(cache, row, length):
    """A sequence's `[length, heads, D]`."""
    used = -(-length // cache.shape[2])
    _require(0 <= used <= len(row), "a length is outside the table")
    _require(all(0 <= block < len(cache) for block in row[:used]), "a block is outside the cache")
    return cache[row[:used]].transpose(1, 2).flatten(0, 1)[:length]


def _attend(q, k, v, scale, left, right):
    """Of one sequence, aligned bottom-right. Gives `[Q, heads, D]` and `[heads, Q]`."""
    _require({q.shape[2], v.shape[2]} <= set(_HEAD_SIZES), "unsupported head size")
    _require(k.shape[:2] == v.shape[:2], "each key needs a value")
    _require(scale > 0 and q.shape[1] % k.shape[1] == 0, "bad scale or head counts")
    _require(-1 <= min(left, right) <= max(left, right) < 2**31, "a window must fit int32")
    k, v = (t.float().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * scale
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    is_hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    scores.masked_fill_(is_hidden, -math.inf)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)
    return out if len(k) else out + math.nan, scores.logsumexp(-1)


@_kernel
def flash_attention(q, k, v, out, cu_q, cu_k, alibi, bias, most_q, most_k, scale, causal, /, *rest):
    left, right, compute_dtype, returns_lse, table = rest
    _not_given(alibi, bias)
    _one_float_dtype(q, k, v, out)
    _require(q.dim() == 3 and out.shape[:2] == q.shape[:2], "the stand-in takes packed queries")
    _require(compute_dtype == torch.float32, "the stand-in computes in float32")
    q_ends, k_ends = _int32(cu_q, len(cu_q)), _int32(cu_k, len(cu_q))
    if table is not None:
        _require(k.dim() == 4 and k.shape[2] == 16, "pages must hold 16 tokens")
        table = _int32(table, len(cu_q) - 1, table.shape[1])
    lse = torch.full((q.shape[1], len(q)), math.nan)
    out.fill_(math.nan)
    for i in range(len(cu_q) - 1):
        (first, last), (start, stop) = q_ends[i : i + 2], k_ends[i : i + 2]
        _require(0 <= first <= last <= len(q) and 0 <= start <= stop, "offsets must rise inside")
        _require(last - first <= most_q and stop - start <= most_k, "a sequence is too long")
        _require(table is not None or stop <= len(k), "an offset is outside the keys")
        pair = (
            t[start:stop] if table is None else _paged(t, table[i], stop - start) for t in (k, v)
        )
        results = _attend(q[first:last], *pair, scale, left, 0 if causal else right)
        out[first:last], lse[:, first:last] = results
    return (out, lse) if returns_lse else out


@_kernel
def single_query_cached_kv_attn(q, k_cache, v_cache, out, table, lengths, /, *rest):
    k_scale, v_scale, alibi, longest, left, right, scale, returns_lse = rest
    _not_given(k_scale, v_scale, alibi)
    _one_float_dtype(q, k_cache, v_cache, out)
    (batch, queries, heads, _), (_, kv_heads, size, _) = q.shape, k_cache.shape
    v_cache = k_cache[..., : out.shape[3]] if v_cache is None else v_cache
    _require(right == -1 and out.shape[:3] == q.shape[:3], "the right window is reserved")
    _require(size in (1, 2, 4, 8, 16, 32, 64) or table.shape[1] == 1, "unsupported block size")
    _require(queries * heads // kv_heads <= 128, "too many queries for a KV head")
    rows, lse = _int32(table, batch, table.shape[1]), torch.empty(batch, heads, queries)
    for i, length in enumerate(_int32(lengths, batch)):
        _require(0 < length <= longest, "a length is outside 1 to `max_context_len`")
        pair = (_paged(cache, rows[i], length) for cache in (k_cache, v_cache))
        out[i], lse[i] = _attend(q[i], *pair, scale, left, 0)
    return (out, lse) if returns_lse else out


def _best(keys, count):
    """`torch.topk` is documented, whose order of ties is open."""
    return keys.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _route(logits, score, topk, normalize, groups, kept, bias):
    _one_float_dtype(logits, bias)
    _require(logits.isfinite().all(), "nothing is said of NaN or infinity")
    scores = score(logits.double()).float()
    keys = scores if bias is None else scores + bias
    if groups > 1:
        keys = keys.unflatten(1, (groups, -1))
        chosen = _best(keys.topk(1 if bias is None else 2).values.sum(2), kept)
        is_dropped = torch.ones(keys.shape[:2], dtype=torch.bool).scatter_(1, chosen, False)
        keys = keys.masked_fill(is_dropped[..., None], -math.inf).flatten(1)
    ids = _best(keys, topk)
    weights = scores.gather(1, ids)
    return weights / weights.sum(1, keepdim=True) if normalize else weights, ids.int()


@_kernel
def moe_softmax_topk(logits, topk, normalize, groups, kept, /, *, score_bias=None):
    _require(groups <= 1, "the stand-in lacks this option")
    return _route(logits, lambda x: x.softmax(1), topk, normalize, groups, kept, score_bias)


@_kernel
def moe_sigmoid_topk(logits, topk, normalize, groups, kept, /, *, score_bias=None):
    return _route(logits, torch.sigmoid, topk, normalize, groups, kept, score_bias)


@_kernel
def moe_gen_idx(ids, experts, /):
    _require(ids.dtype == torch.int32 and ids.dim() == 2, "needs int32 of `[tokens, topk]`")
    _require(0 <= ids.min() <= ids.max() < experts, "an id is outside the experts")
    routes, sizes = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=experts)
    starts = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    return tuple(t.int() for t in (routes // ids.shape[1], routes.argsort(), sizes, starts))


@_kernel
def moe_expand_input(x, tokens, starts, first, count, /):
    _require(first == 0, "the stand-in starts from expert 0")
    used = _int32(tokens, len(tokens))[: _int32(starts, len(starts))[count]]
    out = x.new_full((len(tokens), x.shape[1]), math.nan)
    out[: len(used)] = x[used]
    return out


@_kernel
def group_gemm(a, b, sizes, gather, c, alpha, beta, most, /):
    _not_given(gather, c, alpha, beta)
    _one_float_dtype(a, b)
    sizes, out = _int32(sizes, len(b)), a.new_full((len(a), b.shape[1]), math.nan)
    _require(0 <= min(sizes) <= max(sizes) <= most and sum(sizes) <= len(a), "bad group sizes")
    parts = zip(a[: sum(sizes)].float().split(sizes), b.float(), strict=True)
    out[: sum(sizes)] = torch.cat([rows @ weight.T for rows, weight in parts])
    return out


@_kernel
def moe_combine_result(x, weights, places, residual, starts, first, count, /):
    _one_float_dtype(x, residual)
    _require(weights.dtype == torch.float32 and first == 0, "needs float32 weights")
    _int32(places, weights.numel())
    shares = x[places] * (weights.flatten() * (places < starts[count]))[:, None]
    total = shares.view(*weights.shape, -1).sum(1)
    return (total if residual is None else total + residual).to(x.dtype)


@_kernel
def scaled_matmul(a, b, a_scale, b_scale, dtype, bias, /):
    _require(b.dtype == torch.int8 and dtype in _FLOATS[1:], "needs int8, for a 16-bit result")
    _require(a.dtype == (dtype if a_scale is None else torch.int8), "`a` must suit its scale")
    _require(bias is None or (bias.dtype, bias.shape) == (dtype, b.shape[:1]), "bad `bias`")
    _require(b_scale.dtype == (a.dtype if b_scale.dim() == 2 else torch.float32), "bad `b_scale`")
    _require(len(b_scale) == len(b) and a.dim() == 2, "each row of `b` needs a scale")
    scales = b_scale.double().view(len(b), -1, 1)
    result = a.double() @ (b.view(len(b), scales.shape[1], -1) * scales).flatten(1).T
    if a_scale is not None:
        _require((a_scale.dtype, a_scale.shape) == (torch.float32, a.shape[:1]), "bad `a_scale`")
        result *= a_scale[:, None]
    return (result if bias is None else result + bias).to(dtype)
