"""Slot 1: torch_npu's fused attention. It takes lengths as host lists, so they are read back."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from infini.ops.plugin import Call
from infini_ops_ascend._admission import HALVES, OutsideLimitsError, Run, implementation
from infini_ops_ascend._fused import write_cache
from infini_ops_ascend._system import torch_npu

BLOCK_SIZE = 128  # The smallest that suits both prefill and decode.

# The values of `sparse_mode`.
_UNMASKED, _TOP_LEFT, _BOTTOM_RIGHT = 0, 2, 3
_MASK_SIZE = 2048
_MAX_HEADS = 256
_MAX_TOKENS = 1_000_000
_LATENTS, _ROTATED = 512, 64
_SCALES = ("sinks", "k_descale", "v_descale")


@functools.cache
def _triangle(device: torch.device) -> Tensor:
    """It stands for a causal mask of any size. The copy blocks, so any stream may read it."""
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool, device="cpu").triu_(1).to(device)


def _operands(q: Tensor, scale: float | None, mode: int) -> tuple[Tensor, dict[str, Any]]:
    """The query, and the keywords that both operators share."""
    if scale is None:
        scale = q.shape[-1] ** -0.5
    elif scale <= 0:  # Fused kernels may find the maximum before scaling.
        q, scale = (-q, -scale) if scale else (q * 0, 1)
    mask = None if mode == _UNMASKED else _triangle(q.device)
    return q.contiguous(), {"scale": float(scale), "sparse_mode": mode, "atten_mask": mask}


def _why_not(call: Call, heads: int, max_depth: int, *unsupported: str) -> str | None:
    q, k, v = call.arguments[:3]
    if q.dtype not in HALVES or k.dtype is not q.dtype:
        return "takes float16 and bfloat16 only"
    for name in unsupported:
        value = call[name]
        if isinstance(value, Tensor) or (max(value) >= 0 if name == "window_size" else value):
            return f"takes no `{name}`"
    if q.numel() == 0 or k.numel() == 0 or k.shape[:-1] != v.shape[:-1]:
        return "takes no empty tensor, and a value for each key"
    if not 0 < v.shape[-1] <= k.shape[-1]:
        return "takes no values that are wider than the keys"
    if heads > _MAX_HEADS or q.shape[-1] > max_depth:
        return f"takes at most {_MAX_HEADS} heads of size {max_depth}"
    return None


def _attend(
    q: Tensor, k: Tensor, v: Tensor, layout: str, scale: Any, mode: int, **ends: list[int]
) -> Tensor:
    q, options = _operands(q, scale, mode)
    k, v = k.contiguous(), v.contiguous()
    attend = torch_npu().npu_fusion_attention
    out: Tensor = attend(q, k, v, q.shape[1], layout, **options, **ends)[0]
    return out


def _dense(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
    _, _, is_causal, scale, _, out = rest
    out.copy_(_attend(q, k, v, "BNSD", scale, _TOP_LEFT if is_causal else _UNMASKED))


def _prepare_dense(call: Call) -> Run | str:
    q, k = call["query"], call["key"]
    if q.dim() != 4 or k.dim() != 4 or len(q) != len(k) or q.shape[1] < k.shape[1]:
        return "takes four dimensions, and broadcasts neither the batch nor the query's heads"
    if max(len(q), q.shape[2], k.shape[2]) > _MAX_TOKENS:
        return "takes at most a million sequences of a million tokens"
    return _why_not(call, q.shape[1], 768, "attn_mask", "dropout_p") or _dense


def _lengths(offsets: list[int], total: int) -> list[int]:
    lengths = [end - start for start, end in itertools.pairwise(offsets)]
    if offsets[0] != 0 or offsets[-1] != total or min(lengths) < 1:
        raise OutsideLimitsError
    return lengths


def _prepare_packed(call: Call) -> Run | str:
    unsupported = ("block_table", "alibi_slopes", "window_size", "softcap", "return_attn_probs")
    if reason := _why_not(call, call["q"].shape[1], 768, *unsupported, *_SCALES, "seqused_k"):
        return reason
    tokens = max(len(call["q"]), len(call["k"]))
    if not 1 <= len(call["cu_seqlens_q"]) - 1 <= 1000 or tokens > _MAX_TOKENS:
        return "takes 1 to 1000 sequences, of at most a million tokens in all"
    mode = _BOTTOM_RIGHT if call["causal"] else _UNMASKED

    def run(q: Tensor, k: Tensor, v: Tensor, q_offsets: Any, k_offsets: Any, *rest: Any) -> None:
        scale, out = rest[5], rest[11]
        q_offsets, k_offsets = q_offsets.tolist(), k_offsets.tolist()
        pairs = zip(_lengths(q_offsets, len(q)), _lengths(k_offsets, len(k)), strict=True)
        if mode != _UNMASKED and any(queries > keys for queries, keys in pairs):
            raise OutsideLimitsError  # A query would see no key.
        ends = {"actual_seq_qlen": q_offsets[1:], "actual_seq_kvlen": k_offsets[1:]}
        out.copy_(_attend(q, k, v, "TND", scale, mode, **ends))

    return run


def _blocks_in_use(table: Tensor, lengths: list[int], cache: Tensor) -> list[list[int]]:
    """The operator does not check them, and needs the cache to have as many in all."""
    count, size = cache.shape[:2]
    used = [row[: -(-length // size)] for row, length in zip(table.tolist(), lengths, strict=True)]
    if sum(map(len, used)) > count or any(min(row) < 0 or max(row) >= count for row in used):
        raise OutsideLimitsError
    return used


def _latent_operands(q: Tensor, cache: Tensor, blocks: list[list[int]]) -> tuple[Any, ...]:
    """The operator needs the latents and the rotated parts apart, so the used blocks are copied.

    Returns the query's and the keys' latents, their rotated parts as keywords, and the new blocks.
    """
    used = cache.index_select(0, torch.tensor([b for row in blocks for b in row], device=q.device))
    (q, query_rope), (keys, key_rope) = (
        [part.contiguous() for part in tensor.split([_LATENTS, _ROTATED], -1)]
        for tensor in (q, used.flatten(2))
    )
    numbers = itertools.count()
    renumbered = [[next(numbers) for _ in row] for row in blocks]
    return q, keys, {"query_rope": query_rope, "key_rope": key_rope}, renumbered


def _cached(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any, *rest: Any) -> None:
    known, table, scale, causal, out = (rest[i] for i in (2, 5, 7, 8, 14))
    is_latent = v_cache.shape != k_cache.shape
    if is_latent and v_cache.data_ptr() != k_cache.data_ptr():
        raise OutsideLimitsError
    batch, queries, heads, _ = q.shape
    _, size, kv_heads, _ = k_cache.shape
    capacity, new = size * (1 if table is None else table.shape[1]), 0 if k is None else k.shape[1]
    known = capacity if known is None else known
    starts = known.tolist() if isinstance(known, Tensor) else [int(known)] * batch
    lengths = [start + new for start in starts]
    if min(starts) < 0 or max(lengths) > capacity or min(lengths) < (queries if causal else 1):
        raise OutsideLimitsError

    q, options = _operands(q, scale, _BOTTOM_RIGHT if causal and queries > 1 else _UNMASKED)
    if table is None:
        blocks = [[sequence] for sequence in range(batch)]
        keys, values = k_cache[:batch], v_cache[:batch]
    else:
        blocks = _blocks_in_use(table, lengths, k_cache)
        keys, values = k_cache.flatten(2), v_cache.flatten(2)
        if is_latent:
            q, keys, rotated, blocks = _latent_operands(q, k_cache, blocks)
            values, options = keys, options | rotated
        padded = [row + [0] * (table.shape[1] - len(row)) for row in blocks]
        table = torch.tensor(padded, dtype=torch.int32, device=q.device)
        options |= {"block_table": table, "block_size": size}
    if new:
        slots = [
            row[position // size] * size + position % size
            for row, start in zip(blocks, starts, strict=True)
            for position in range(start, start + new)
        ]
        write_cache(k.flatten(0, 1), v.flatten(0, 1), slots, k_cache, v_cache)

    result, _ = torch_npu().npu_fused_infer_attention_score(
        q,
        keys,
        values,
        actual_seq_lengths_kv=lengths,
        num_heads=heads,
        num_key_value_heads=kv_heads,
        input_layout="BSND",
        **options,
    )
    out.copy_(result)


def _why_not_latent(call: Call) -> str | None:
    (_, queries, heads, _), keys, values = call["q"].shape, call["k_cache"], call["v_cache"]
    is_latent = keys.shape[2:] == (1, _LATENTS + _ROTATED) and values.shape[3] == _LATENTS
    if not (is_latent and keys.is_contiguous() and values.stride() == keys.stride()):
        return "narrower values must be the first 512 of a dense cache with one head of 576"
    if (
        call["block_table"] is None
        or keys.shape[1] not in (16, BLOCK_SIZE)
        or call["k"] is not None
    ):
        return "a latent cache must have blocks of 16 or 128, and is not appended to"
    if heads not in (32, 64, 128) or queries > (16 if call["causal"] else 1):
        return "latent attention takes 32, 64 or 128 heads, and 1 query or up to 16 causal ones"
    return None


def _why_not_plain(call: Call) -> str | None:
    (_, queries, heads, depth), cache = call["q"].shape, call["k_cache"]
    if not (cache.is_contiguous() and call["v_cache"].is_contiguous()):
        return "the caches must be contiguous"
    if depth % 16 or heads * depth >= 65535 or heads > 64 * cache.shape[2]:
        return "takes heads of a multiple of 16, under 65535 wide in all, in groups of at most 64"
    size, step = cache.shape[1], 16 if queries == 1 else BLOCK_SIZE
    if call["block_table"] is not None and (size % step or size > 512):
        return f"the block size must be a multiple of {step}, up to 512"
    return None


def _prepare_cached(call: Call) -> Run | str:
    batch, queries, heads, _ = call["q"].shape
    cache, table = call["k_cache"], call["block_table"]
    is_latent = call["v_cache"].shape != cache.shape
    unsupported = (
        *("rotary_cos", "cache_batch_idx", "cache_leftpad", "alibi_slopes", "window_size"),
        *("softcap", "return_softmax_lse", "tree_mask", *_SCALES),
    )
    if reason := _why_not(call, heads, _LATENTS + _ROTATED if is_latent else 512, *unsupported):
        return reason
    if reason := (_why_not_latent if is_latent else _why_not_plain)(call):
        return reason
    capacity = cache.shape[1] * (1 if table is None else table.shape[1])
    if batch > 65536 or max(capacity, queries) > 262144 or cache.numel() >= 1 << 31:
        return "takes at most 65536 sequences of 262144 tokens, in caches of under 2^31 elements"
    return _cached


def _merge(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, out: Tensor, lse: Tensor) -> None:
    """The operator knows no empty part, so such a one gets zeros and the least weight."""
    logs = [each.T.flatten() for each in (a_lse, b_lse)]
    is_empty = [each.isinf() for each in logs]
    merged, total = torch_npu().npu_attention_update(
        [log.masked_fill(empty, -1e30) for log, empty in zip(logs, is_empty, strict=True)],
        [
            part.flatten(0, 1).masked_fill(empty[:, None], 0).contiguous()
            for part, empty in zip((a, b), is_empty, strict=True)
        ],
        1,  # It returns the log-sum-exp too.
    )
    out.copy_(merged.view(out.shape))
    lse.copy_(total.masked_fill_(is_empty[0] & is_empty[1], torch.inf).view(out.shape[:2]).T)


def _prepare_merge(call: Call) -> Run | str:
    depth = call["a"].shape[2]
    if call["a_lse"].dtype is not torch.float32 or depth % 8 or not 8 <= depth <= 512:
        return "takes float32 log-sum-exps, and heads of a multiple of 8 up to 512"
    return _merge


IMPLEMENTATIONS = (
    # The dense operator reads nothing back, but torch_npu cannot capture it in a graph either.
    *(
        implementation(name, 1, "fused", prepare, synchronizes=True, schema_version=version)
        for name, prepare, version in (
            ("scaled_dot_product_attention", _prepare_dense, 1),
            ("flash_attn_varlen_func", _prepare_packed, 2),
            ("flash_attn_with_kvcache", _prepare_cached, 2),
        )
    ),
    implementation("merge_attn_states", 1, "fused", _prepare_merge),
)
