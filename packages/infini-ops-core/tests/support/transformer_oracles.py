"""What each transformer operator writes, in fp64 on the CPU, a row or a sequence at a time."""

import math

import numpy
import torch

from infini.ops._registry.operators import DECLARATIONS
from infini.ops.declare._declaration import REQUIRED
from support import EMULATED_LIBRARY
from support.oracles import assert_right, map_tensors


def _softmax(scores, dim=-1):
    if scores.numel() == 0:
        return scores
    powers = (scores - scores.amax(dim, keepdim=True)).exp()
    return powers / powers.sum(dim, keepdim=True)


def _masked_softmax(scores, seen):
    return _softmax(scores.where(seen, -math.inf)).where(seen, 0)


def _gelu(input, approximate, **_):
    cubic = math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)
    shape = cubic.tanh() if approximate == "tanh" else (input / math.sqrt(2)).erf()
    return {"out": input * (1 + shape) / 2}


def _sum_and_norm(input, residual, weight, eps, stored):
    total = (input + residual).to(stored).double()
    norm = total / ((total**2).mean(-1, keepdim=True) + eps).sqrt()
    return norm if weight is None else norm * weight, total


def _causal(input, **_):
    queries, keys = input.shape[-2:]
    seen = torch.arange(keys) <= torch.arange(queries)[:, None] + keys - queries
    return {"out": _masked_softmax(input, seen)}


def _argmax(input, dim, keepdim, **_):
    return {"out": torch.as_tensor(numpy.argmax(input.numpy(), dim, keepdims=keepdim))}


def _embedding(input, weight, max_norm, norm_type, stored, **_):
    if max_norm is None:
        return {"out": weight[input.long()]}
    torch.embedding_renorm_(weight, input.long(), max_norm, norm_type)
    return {"weight": weight, "out": weight[input.long()].to(stored)}


def _turn(heads, cos, sin, interleaved, offset=0):
    """One token's `[heads, D]`, in place, as complex numbers."""
    pairs = torch.arange(len(cos))
    real = offset + (2 * pairs if interleaved else pairs)
    imaginary = real + (1 if interleaved else len(cos))
    turned = torch.complex(heads[:, real], heads[:, imaginary]) * torch.complex(cos, sin)
    heads[:, real], heads[:, imaginary] = turned.real, turned.imag


def _rotary(positions, cos_sin_cache, head_size, is_neox, rope_dim_offset, inverse, **rest):
    written = {name: rest[name].contiguous() for name in ("query", "key") if rest[name] is not None}
    pairs, section = cos_sin_cache.shape[1] // 2, rest["mrope_section"]
    axes = [axis for axis, size in enumerate(section or [pairs]) for _ in range(size)]
    if rest["mrope_interleaved"]:
        axes = [i % 3 if i < 3 * section[i % 3] else 0 for i in range(pairs)]
    positions = positions.reshape(3 if section else 1, -1)
    for tensor in written.values():
        for token, own in enumerate(positions.T.long()):
            cos, sin = cos_sin_cache[own[axes * 2], range(2 * pairs)].chunk(2)
            heads = tensor.view(positions.shape[1], -1, head_size)[token]
            _turn(heads, cos, -sin if inverse else sin, not is_neox, rope_dim_offset)
    return written


def _cache_write(key, value, slot_mapping, key_cache, value_cache, **_):
    for row, slot in enumerate(slot_mapping.tolist()):
        if slot >= 0:
            place = divmod(slot, key_cache.shape[1])
            key_cache[place], value_cache[place] = key[row], value[row]
    return {"key_cache": key_cache, "value_cache": value_cache}


def _dense(query, key, value, attn_mask, is_causal, scale, enable_gqa, **_):
    if enable_gqa:
        group = torch.arange(query.shape[-3]) * key.shape[-3] // query.shape[-3]
        key, value = key[..., group, :, :], value[..., group, :, :]
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool)
    if is_causal:
        seen = seen.tril()
    elif attn_mask is not None and attn_mask.dtype is torch.bool:
        seen = attn_mask
    elif attn_mask is not None:
        scores = scores + attn_mask
    return {"out": _masked_softmax(scores, seen) @ value}


def _blind(q, v, sinks):
    """The results of queries that see no key."""
    lse = q.new_full(q.shape[1::-1], math.inf)
    if sinks is not None:
        lse[:] = sinks.where(sinks > -math.inf, math.inf)[:, None]
    return q.new_zeros(*q.shape[:2], v.shape[-1]), lse


def _descales(row, batch, cache, cache_dtype, k_descale, v_descale, **_):
    """Each `[kv_heads, 1]`."""
    given = (k_descale, v_descale) if cache_dtype.itemsize == 1 else (None, None)
    return [1 if t is None else t.expand(batch, cache.shape[-2])[row, :, None] for t in given]


def _sequence(q, length, caches, place, row, batch, window_size, sinks, tree_mask=None, **rest):
    """`q` is `[Q, heads, D]`, and `place` finds a position in the caches."""
    (out, lse), (left, right) = _blind(q, caches[1], sinks), window_size
    causal, softcap, alibi_slopes = rest["causal"], rest["softcap"], rest["alibi_slopes"]
    first = 0 if left < 0 else max(length - len(q) - left, 0)
    if first >= length or len(q) == 0:
        return out, lse
    all_keys, all_values = (
        torch.stack([cache[place(j)] * descale for j in range(first, length)], 1)
        for cache, descale in zip(caches, _descales(row, batch, caches[0], **rest), strict=True)
    )
    for i, heads in enumerate(q):
        own = i + length - len(q)
        last = own if causal else length if right < 0 else own + right
        seen = range(0 if left < 0 else max(own - left, 0), min(last + 1, length))
        if tree_mask is not None:
            ancestors, root = tree_mask.expand(batch, -1, -1)[row, i].tolist(), length - len(q)
            seen = [j for j in seen if j < root or ancestors[j - root]]
        if not seen:
            continue
        keys, values = (t[:, torch.tensor(seen) - first] for t in (all_keys, all_values))
        scores = (heads.unflatten(0, (len(keys), -1)) @ keys.mT).flatten(0, 1)
        scores *= rest["softmax_scale"] or q.shape[-1] ** -0.5
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        if alibi_slopes is not None:
            slopes = alibi_slopes[row] if alibi_slopes.dim() == 2 else alibi_slopes
            scores -= slopes[:, None] * (torch.tensor(seen) - own).abs()
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None]], 1)
        weights = _softmax(scores)[:, : len(seen)]
        out[i] = (weights.unflatten(0, (len(keys), -1)) @ values).flatten(0, 1)
        lse[:, i] = scores.logsumexp(-1)
    return out, lse


def _paged(table, size):
    return lambda j: (int(table[j // size]), j % size)


def _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, return_attn_probs, **rest):
    (out, lse), batch = _blind(q, v, rest["sinks"]), len(cu_seqlens_q) - 1
    lengths = cu_seqlens_k.diff() if rest["seqused_k"] is None else rest["seqused_k"]
    for row, length in enumerate(lengths.tolist()):
        rows = slice(*cu_seqlens_q[row : row + 2])
        if block_table is None:
            place = int(cu_seqlens_k[row]).__add__
        else:
            place = _paged(block_table[row], k.shape[1])
        out[rows], lse[:, rows] = _sequence(q[rows], length, (k, v), place, row, batch, **rest)
    extras = {"softmax_lse": lse, "s_dmask": q.new_empty(0)} if return_attn_probs else {}
    return {"out": out, **extras}


def _kvcache(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, **rest):
    table, index, pads = rest["block_table"], rest["cache_batch_idx"], rest["cache_leftpad"]
    size, results = k_cache.shape[1], []
    if cache_seqlens is None:
        cache_seqlens = size * (1 if table is None else table.shape[1])
    for row, length in enumerate(torch.as_tensor(cache_seqlens).expand(len(q)).tolist()):
        own = [row if index is None else index[row]]
        place, pad = (
            _paged(own if table is None else table[row], size),
            0 if pads is None else int(pads[row]),
        )
        new = 0 if k is None else k.shape[1]
        if rotary_cos is not None:
            step = rest["causal"] or tuple(rest["window_size"]) != (-1, -1)
            turns = [(q[row, i], length + i * step) for i in range(q.shape[1])]
            for heads, at in turns + [(k[row, i], length + i) for i in range(new)]:
                _turn(heads, rotary_cos[at], rotary_sin[at], rest["rotary_interleaved"])
        caches, descales = (k_cache, v_cache), _descales(row, len(q), k_cache, **rest)
        for cache, rows, descale in zip(caches, (k, v), descales, strict=True):
            for i in range(new):
                limit = torch.finfo(rest["cache_dtype"]).max
                scaled = (rows[row, i].to(rest["stored"]).double() / descale).clamp(-limit, limit)
                cache[place(length + i)] = scaled.to(rest["cache_dtype"]).double()
        past_pad = lambda j, at=place, pad=pad: at(j + pad)  # noqa: E731
        results.append(_sequence(q[row], length + new - pad, caches, past_pad, row, len(q), **rest))
    out, lse = map(torch.stack, zip(*results, strict=True))
    caches = {} if k is None else {"k_cache": k_cache, "v_cache": v_cache}
    return caches | {"out": out} | ({"softmax_lse": lse} if rest["return_softmax_lse"] else {})


def philox_words(counter, key):
    (a, b, c, d), (first, second) = counter, key
    for _ in range(10):
        (high_a, low_a), (high_c, low_c) = (
            divmod(a * 0xD2511F53, 2**32),
            divmod(c * 0xCD9E8D57, 2**32),
        )
        a, b, c, d = high_c ^ b ^ first, low_c, high_a ^ d ^ second, low_a
        first, second = (first + 0x9E3779B9) % 2**32, (second + 0xBB67AE85) % 2**32
    return a, b, c, d


def kept_probabilities(logits, top_k, top_p, order="top_k_first", temperature=1, min_p=0):
    """Of one row, with zeros for the tokens that are dropped."""
    probabilities = _softmax(logits.double() / temperature)
    values, which, counts = probabilities.unique(return_inverse=True, return_counts=True)

    def above(amounts):
        return (amounts.flip(0).cumsum(0).flip(0) - amounts)[which]

    in_top_k = above(counts) < (top_k if top_k > 0 else math.inf)
    total = 1 if order == "joint" else probabilities[in_top_k].sum()
    kept = probabilities * (in_top_k & (above(values * counts) < top_p * total))
    kept *= probabilities >= min_p * probabilities.max()
    return kept / kept.sum()


def _sample(logits, indices, filter_apply_order, **rest):
    tokens = []
    for draw, row in enumerate(range(len(logits)) if indices is None else indices.tolist()):
        top_k, top_p, *shaping, seed, offset = (
            rest[name][row].item() if torch.is_tensor(rest[name]) else rest[name] or 0
            for name in ("top_k", "top_p", "temperature", "min_p", "seed", "offset")
        )
        chances = kept_probabilities(logits[row], top_k, top_p, filter_apply_order, *shaping)
        key, rest_of_counter = (
            divmod(seed % 2**64, 2**32)[::-1],
            (0 if rest["batch_invariant"] else draw, offset % 2**32, offset >> 32),
        )
        waits = {}
        for token in chances.nonzero().flatten().tolist():
            word = philox_words((token // 4, *rest_of_counter), key)[token % 4]
            waits[token] = -math.log(((word >> 9) + 0.5) / 2**23) / chances[token]
        tokens.append(min(waits, key=waits.get))
    return {"out": torch.tensor(tokens)}


ORACLES = {
    "relu": lambda input, **_: {"out": input.clamp(min=0)},
    "sigmoid": lambda input, **_: {"out": 1 / (1 + (-input).exp())},
    "silu": lambda input, **_: {"out": input / (1 + (-input).exp())},
    "gelu": _gelu,
    "swiglu": lambda input, gate, **_: {"out": input * gate / (1 + (-gate).exp())},
    "add_rms_norm": lambda input, residual, weight, eps, stored, **_: dict(
        zip(
            ("out", "residual_out"),
            _sum_and_norm(input, residual, weight, eps, stored),
            strict=True,
        )
    ),
    "fused_add_rms_norm": lambda input, residual, weight, epsilon, stored: dict(
        zip(
            ("input", "residual"),
            _sum_and_norm(input, residual, weight, epsilon, stored),
            strict=True,
        )
    ),
    "softmax": lambda input, dim, **_: {"out": _softmax(input, dim)},
    "scaled_softmax": lambda input, scale, **_: {"out": _softmax(input * scale)},
    "causal_softmax": _causal,
    "argmax": _argmax,
    "embedding": _embedding,
    "rotary_embedding": _rotary,
    "reshape_and_cache_flash": _cache_write,
    "scaled_dot_product_attention": _dense,
    "flash_attn_varlen_func": _varlen,
    "flash_attn_with_kvcache": _kvcache,
    "top_k_top_p_sampling_from_logits": _sample,
}


class Wanted(dict):
    """By parameter, in order."""

    slack = None  # What each element of `out` may be off by, before the usual tolerance.


def expected(name, keywords):
    wanted = Wanted(_apply_oracle(name, keywords))
    values = [key for key in ("v", "v_cache", "value") if keywords.get(key) is not None]
    if values and name != "reshape_and_cache_flash":
        model = keywords.get("q", keywords[values[0]])
        if (model.is_cuda or EMULATED_LIBRARY) and model.element_size() == 2:
            # Tensor cores take the weights in 16 bits, each off by up to half a unit.
            sizes = {key: keywords[key].float().abs().to(keywords[key].dtype) for key in values}
            sizes = _apply_oracle(name, keywords | sizes)
            wanted.slack = torch.finfo(model.dtype).eps / 2 * sizes["out"]
    return wanted


def _apply_oracle(name, keywords):
    defaults = {
        p.name: p.default for p in DECLARATIONS[name].parameters if p.default is not REQUIRED
    }
    ordered = map(keywords.get, DECLARATIONS[name].positions)
    floats = [v.dtype for v in ordered if torch.is_tensor(v) and v.is_floating_point()]

    def copy(tensor):
        return tensor.to("cpu", torch.float64 if tensor.is_floating_point() else None, copy=True)

    dtypes = {"stored": floats[0]} | ({"cache_dtype": floats[1]} if "flash_attn" in name else {})
    return ORACLES[name](**defaults | map_tensors(copy, keywords), **dtypes)


def written(name, keywords, returned, wanted):
    """What a call left in each parameter that `wanted` lists."""
    outputs = [p.name for p in DECLARATIONS[name].parameters if p.is_output and p.name in wanted]
    assert (returned is None, isinstance(returned, tuple)) == (not outputs, len(outputs) > 1)
    made = returned if len(outputs) > 1 else [returned][: len(outputs)]
    tensors = keywords | dict(zip(outputs, made, strict=True))
    return {key: tensors[key] for key in wanted}


def assert_written(name, actual, wanted):
    for key, values in wanted.items():
        assert actual[key].shape == values.shape, key
        if actual[key].is_floating_point() and actual[key].itemsize == 1:
            got = actual[key].cpu().double()
            torch.testing.assert_close(got, values, rtol=0, atol=0, equal_nan=True)
        elif actual[key].is_floating_point():
            is_exact = name == "reshape_and_cache_flash"
            slack = wanted.slack if key == "out" else None
            assert_right("copy" if is_exact else name, actual[key], values, slack)
        else:
            assert actual[key].tolist() == values.tolist(), key


def run_and_check(call, name, keywords):
    """On the tensors given. `call` takes the name and the keywords."""
    wanted, before = expected(name, keywords), map_tensors(torch.clone, keywords)
    actual = written(name, keywords, call(name, **keywords), wanted)
    assert_written(name, actual, wanted)
    for key, value in keywords.items():
        if torch.is_tensor(value) and not any(value is tensor for tensor in actual.values()):
            torch.testing.assert_close(value, before[key], rtol=0, atol=0, equal_nan=True)
    return actual


def check_guarded(call, name, keywords, outputs, wanted, layout):
    """With every tensor in `layout`, and outputs like `outputs` given and poisoned."""
    poisoned = {key: torch.full_like(outputs[key], 77) for key in outputs if key not in keywords}
    guarded = map_tensors(layout, keywords | poisoned)
    given = {key: getattr(value, "tensor", value) for key, value in guarded.items()}
    actual = written(name, given, call(name, **given), wanted)
    assert_written(name, actual, wanted)
    for key in wanted:
        assert actual[key] is given[key]
        guarded[key].assert_guards_intact()


def run_guarded(call, name, keywords, layout):
    made = run_and_check(call, name, map_tensors(torch.clone, keywords))
    check_guarded(call, name, keywords, made, expected(name, keywords), layout)
