"""For the benchmark: the work that a mask leaves, and torch's nearest call."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import functional

from infini.ops.declare import Call, Run, Work
from infini.ops.declare._sizes import stored_bytes

NO_WINDOW = 1 << 40


def seen_by(queries: int, keys: int, shift: int, left: int, right: int) -> tuple[int, int]:
    """The pairs that a mask keeps, and the keys that any query sees."""
    if queries == 0:
        return 0, 0
    own = torch.arange(queries, device="cpu") + shift
    first, end = (own - left).clamp(0, keys), (own + right + 1).clamp(0, keys)
    return int((end - first).sum()), int(end[-1] - first[0])


def flash_work(call: Call, lengths: Iterable[tuple[int, int]]) -> Work:
    q, k, v = call.arguments[:3]
    left, right = (NO_WINDOW if size < 0 else min(size, NO_WINDOW) for size in call["window_size"])
    seen = [seen_by(n, keys, keys - n, left, 0 if call["causal"] else right) for n, keys in lengths]
    pairs, keys = sum(pairs for pairs, _ in seen), sum(keys for _, keys in seen)
    both = k.shape[-1] + v.shape[-1]
    read = k.shape[-1] if v.data_ptr() == k.data_ptr() else both
    key_bytes = k.shape[-2] * read * k.element_size()
    return Work(2 * pairs * q.shape[-2] * both, stored_bytes(q, call["out"]) + keys * key_bytes)


def eager_attention(
    q: Any, k: Any, v: Any, is_causal: bool, scale: Any = None, mask: Any = None
) -> Run:
    """Of `[B, heads, S, D]`."""
    options = {"attn_mask": mask, "is_causal": is_causal, "scale": scale}
    groups = q.shape[-3] // k.shape[-3] if min(q.dim(), k.dim()) > 2 else 1
    attend: Any = functional.scaled_dot_product_attention
    if groups <= 1 or torch.__version__ >= "2.5":
        options |= {"enable_gqa": True} if groups > 1 else {}
        return lambda *_: attend(q, k, v, **options)
    return lambda *_: attend(q, *(t.repeat_interleave(groups, -3) for t in (k, v)), **options)


def eager_flash(call: Call, q: Any, k: Any, v: Any) -> Run | None:
    """Of `[B, S, heads, D]`. Torch aligns a causal mask top-left."""
    is_causal = call["causal"] and q.shape[1] > 1
    is_plain = call["alibi_slopes"] is None and not call["softcap"] and max(call["window_size"]) < 0
    is_plain &= call.declaration.why_newer(call.arguments, 1) is None
    if not is_plain or (is_causal and q.shape[1] != k.shape[1]):
        return None
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return eager_attention(q, k, v, is_causal, call["softmax_scale"])
