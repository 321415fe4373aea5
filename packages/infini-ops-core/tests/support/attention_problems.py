"""Random calls of both FlashAttention forms."""

from typing import NamedTuple

import torch

from support import FLOATS

VARLEN, KVCACHE = "flash_attn_varlen_func", "flash_attn_with_kvcache"


class Choices(NamedTuple):
    dtypes: tuple = FLOATS
    depths: tuple = (2, 8, 33, 64)
    groups: tuple = (1, 2, 3)
    lengths: tuple = (0, 1, 2, 5, 17)
    queries: tuple = (1, 2, 3, 4, 5)
    windows: tuple = ((2, 0), [0, 3], (-1, 1), (2**70, 2**31))
    widths: tuple = ()  # Of the values. With these come the other options of schema version 2.
    batches: tuple = (1, 2, 3, 4)


# Several tiles and splits of the kernels.
LARGE = Choices(
    FLOATS[1:],
    (64, 128, 128, 256),
    (1, 2, 4, 7),
    (0, 1, 17, 128, 300, 577),
    (1, 1, 1, 3, 40, 129, 260),
    ((2, 0), (150, 0), (70, 200), (-1, 1), (2**70, 2**31)),
)


def with_later_options(keywords, target, rng, widths):
    names = ("k", "v") if "max_seqlen_q" in keywords else ("k_cache", "v_cache")
    (k, v), q = map(keywords.get, names), keywords["q"]
    batch = len(q) if q.dim() == 4 else len(keywords["cu_seqlens_q"]) - 1
    given = dict.fromkeys(("sinks", "k_descale", "v_descale"))
    if rng.random() < 0.5:
        given["sinks"] = 2 * target.randn(q.shape[-2], dtype=rng.choice([q.dtype, torch.float32]))
    for name in ("k_descale", "v_descale"):
        if shape := rng.choice([None, [1], [k.shape[-2]], [batch, k.shape[-2]]]):
            given[name] = target.randn(*shape).sigmoid() + 0.25
    if "rotary_cos" not in keywords and rng.random() < 0.4:  # Rounding twice would hide errors.
        fp8 = rng.choice([torch.float8_e4m3fn, torch.float8_e5m2])
        k, v = k.to(fp8), v.to(fp8)
    width = min(rng.choice(widths), k.shape[-1])
    is_appended = q.dim() == 4 and "k" in keywords
    given |= {"v": keywords["v"][..., :width]} if is_appended else {}
    v = v if is_appended or rng.random() < 0.7 else k
    if q.dim() == 4 and rng.random() < 0.5:
        given["tree_mask"] = target.randn(*rng.choice([[], [batch]]), q.shape[1], q.shape[1]) > 0
    if q.dim() == 3 and rng.random() < 0.5:
        lengths = keywords["cu_seqlens_k"].diff()
        given["seqused_k"] = lengths - lengths // 3
        given |= {"cu_seqlens_k": None} if "block_table" in keywords else {}
    return keywords | given | dict(zip(names, (k, v[..., :width]), strict=True))


def random_problem(name, target, rng, choices):
    keywords = plain_problem(name, target, rng, choices)
    return with_later_options(keywords, target, rng, choices.widths) if choices.widths else keywords


def plain_problem(name, target, rng, choices):
    """Slots and table entries that no sequence uses hold NaN and nonsense."""
    dtype, batch, depth = map(rng.choice, (choices.dtypes, choices.batches, choices.depths))
    kv_heads, size = rng.randint(1, 2), rng.choice([None, 1, 3, 16])
    heads, room = kv_heads * rng.choice(choices.groups), max(choices.lengths) + 3
    lengths = [rng.choice(choices.lengths) for _ in range(batch)]
    queries, new = rng.choice(choices.queries), rng.choice([0, 0, 1, 3]) * (name == KVCACHE)
    takes_rare_options = target.maker == "torch"

    def make(*shape):
        return target.randn(*shape, dtype=dtype)

    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=target.device)

    given = {
        "causal": rng.random() < 0.5,
        "window_size": rng.choice([(-1, -1), (-1, -1), *choices.windows]),
        "softcap": rng.choice([0, 0, 1.5]),
        "softmax_scale": rng.choice([None, 0.2, -0.1]),
    }
    if takes_rare_options:
        slopes = [None, target.randn(heads).abs(), target.randn(batch, heads)]
        given["alibi_slopes"] = rng.choice(slopes)
    block, each = size or room, -(-room // (size or room))
    blocks = rng.sample(range(batch * each), batch * each)
    table = [blocks[row * each : (row + 1) * each] for row in range(batch)]
    caches = make(2, batch * each, block, kv_heads, depth)
    for row, length in enumerate(lengths):
        unused = torch.arange(length, each * block)
        caches[:, torch.tensor(table[row])[unused // block], unused % block] = torch.nan
        needed = -(-(length + new) // block)
        table[row][needed:] = [rng.choice([-1, 10**6])] * (each - needed)
    if size:
        given["block_table"] = integers(table)
    if name == VARLEN:
        counts = [rng.choice([0, *choices.queries]) for _ in range(batch)]
        k, v = caches if size else make(2, sum(lengths), kv_heads, depth)
        return given | {
            "q": make(sum(counts) + rng.randint(0, 1), heads, depth),
            "k": k,
            "v": v,
            "cu_seqlens_q": integers([0, *counts]).cumsum(0).int(),
            "cu_seqlens_k": integers([0, *lengths]).cumsum(0).int(),
            "max_seqlen_q": max(counts) + rng.randint(0, 2),
            "max_seqlen_k": rng.choice([max(lengths), 10**6]),
            "return_attn_probs": True,
        }
    if not size:
        given["cache_batch_idx"] = integers(blocks)
    if not size and takes_rare_options:
        given["cache_leftpad"] = integers([rng.randint(0, length) for length in lengths])
    if new:
        given |= {key: make(batch, new, kv_heads, depth) for key in ("k", "v")}
    if new and takes_rare_options and rng.random() < 0.5:
        angles = target.randn(room + queries, rng.randint(1, depth // 2))
        given |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    return given | {
        "q": make(batch, queries, heads, depth),
        "k_cache": caches[0],
        "v_cache": caches[1],
        "cache_seqlens": integers(lengths),
        "rotary_interleaved": rng.random() < 0.5,
        "return_softmax_lse": True,
    }
