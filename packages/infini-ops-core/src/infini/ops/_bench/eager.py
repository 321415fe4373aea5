"""What a torch user would write for each case, from the canonical arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional


def _rms_norm(input: Any, weight: Any, eps: float, out: Any) -> Any:
    if hasattr(functional, "rms_norm"):
        return torch.rms_norm(input, weight.shape, weight, eps)
    return input * (input.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def _silu_and_mul(input: Any, out: Any) -> Any:
    gate, value = input.chunk(2, -1)
    return torch.mul(functional.silu(gate), value, out=out)


def _rotary(positions: Any, query: Any, key: Any, cache: Any, head_size: int, *_: Any) -> None:
    cos, sin = cache[positions, None].chunk(2, -1)
    for tensor in (query, key):
        heads = tensor.unflatten(1, (-1, head_size))[..., : cache.shape[1]]
        x, y = heads.chunk(2, -1)
        heads.copy_(torch.cat([x * cos - y * sin, y * cos + x * sin], -1))


def _cache_write(key: Any, value: Any, slots: Any, *rest: Any) -> None:
    for rows, cache in zip((key, value), rest[-2:], strict=True):
        cache.flatten(0, 1)[slots] = rows


def _attention(*operands: Any, is_causal: bool) -> Any:
    """Of `[B, S, heads, D]`."""
    q, k, v = (tensor.transpose(1, 2) for tensor in operands)
    if torch.__version__ >= "2.5":
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, enable_gqa=True
        )
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)


def _decode(q: Any, k_cache: Any, v_cache: Any, *_: Any) -> Any:
    """Torch has no paging, so it takes the blocks for a dense cache."""
    k, v = (cache.view(len(q), -1, *cache.shape[2:]) for cache in (k_cache, v_cache))
    return _attention(q, k, v, is_causal=False)


def _sample(logits: Any, top_k: int, top_p: float, *_: Any) -> Any:
    ordered, tokens = logits.float().sort(-1, descending=True)
    chances = ordered[:, :top_k].softmax(-1)
    chances *= chances.cumsum(-1) - chances < top_p
    return tokens.gather(1, torch.multinomial(chances, 1))


EAGER: dict[str, Callable[..., Any]] = {
    "add": lambda input, other, alpha, out: torch.add(input, other, out=out),
    "mul": lambda input, other, out: torch.mul(input, other, out=out),
    "div": lambda input, other, mode, out: torch.div(input, other, out=out),
    "cast": lambda input, out: out.copy_(input),
    "copy": lambda src, non_blocking, out: out.copy_(src),
    "fill": lambda input, value, out: out.fill_(value),
    "cat": lambda tensors, dim, out: torch.cat(tensors, dim, out=out),
    "rms_norm": _rms_norm,
    "add_rms_norm": lambda input, residual, weight, eps, out, total: _rms_norm(
        torch.add(input, residual, out=total), weight, eps, out
    ),
    "fused_add_rms_norm": lambda input, residual, weight, eps: _rms_norm(
        residual.add_(input), weight, eps, input
    ),
    "silu_and_mul": _silu_and_mul,
    "argmax": lambda input, dim, *_: input.argmax(dim),
    "embedding": lambda input, weight, *_: functional.embedding(input, weight),
    "rotary_embedding": _rotary,
    "reshape_and_cache_flash": _cache_write,
    "flash_attn_varlen_func": lambda q, k, v, *_: _attention(
        q[None], k[None], v[None], is_causal=True
    ),
    "flash_attn_with_kvcache": _decode,
    "top_k_top_p_sampling_from_logits": _sample,
    "linear": lambda input, weight, bias, out: functional.linear(input, weight, bias),
    "mm": lambda input, mat2, out: torch.mm(input, mat2, out=out),
    "bmm": lambda input, mat2, out: torch.bmm(input, mat2, out=out),
}
