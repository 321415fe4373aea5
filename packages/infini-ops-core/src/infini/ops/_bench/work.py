"""The least that a call must compute and move, for its rates."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from infini.ops._operators.sizes import span_bytes
from infini.ops.plugin._call import Call

_NO_WINDOW = 1 << 40


class Work(NamedTuple):
    flops: int
    bytes: int


def _bytes(*values: Any) -> int:
    """A broadcast tensor counts as what it stores."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return sum(min(span_bytes(t), t.numel() * t.element_size()) for t in tensors)


def _plain(call: Call) -> int:
    """Each tensor once, and twice if it is changed in place. With `beta=0`, `c` is not read."""
    declaration, total = call._declaration, 0
    ignores_c = "beta" in declaration.positions and call["beta"] == 0
    for parameter, tensor in declaration.tensors(call.arguments):
        is_unread = parameter.name in ("c", "input") and (ignores_c or call.operator == "fill")
        total += _bytes(tensor) * (0 if is_unread else 1 + parameter.mutated)
    return total


def _embedding(call: Call) -> int:
    return _bytes(call["input"], call["out"]) + min(_bytes(call["out"]), _bytes(call["weight"]))


def _rotary(call: Call) -> int:
    cache = call["cos_sin_cache"]
    turned = _bytes(call["query"], call["key"]) * cache.shape[1] // call["head_size"]
    return int(2 * turned + _bytes(call["positions"], cache[: call["positions"].numel()]))


def _cache_write(call: Call) -> int:
    rows = sum(_bytes(call[name][:1], call[f"{name}_cache"][:1, :1]) for name in ("key", "value"))
    return _bytes(call["slot_mapping"]) + int((call["slot_mapping"] >= 0).sum()) * rows


_BYTES: dict[str, Callable[[Call], int]] = {
    "embedding": _embedding,
    "rotary_embedding": _rotary,
    "reshape_and_cache_flash": _cache_write,
}


def _seen(queries: int, keys: int, shift: int, left: int, right: int) -> tuple[int, int]:
    """The pairs that a mask keeps, and the keys that any query sees."""
    if queries == 0:
        return 0, 0
    own = torch.arange(queries, device="cpu") + shift
    first, end = (own - left).clamp(0, keys), (own + right + 1).clamp(0, keys)
    return int((end - first).sum()), int(end[-1] - first[0])


def key_lengths(call: Call) -> list[int]:
    """Of each sequence of `flash_attn_with_kvcache`, with what it appends."""
    known, table, new, pad = map(
        call.__getitem__, ("cache_seqlens", "block_table", "k", "cache_leftpad")
    )
    if known is None:
        known = call["k_cache"].shape[1] * (1 if table is None else table.shape[1])
    lengths = torch.as_tensor(known).cpu().expand(len(call["q"]))
    lengths = lengths + (0 if new is None else new.shape[1]) - (0 if pad is None else pad.cpu())
    return list(lengths.tolist())


def _flash(call: Call, lengths: Iterable[tuple[int, int]]) -> Work:
    q, k = call.arguments[:2]
    left, right = (
        _NO_WINDOW if size < 0 else min(size, _NO_WINDOW) for size in call["window_size"]
    )
    seen = [_seen(n, keys, keys - n, left, 0 if call["causal"] else right) for n, keys in lengths]
    pairs, keys = sum(pairs for pairs, _ in seen), sum(keys for _, keys in seen)
    key_bytes = k.shape[-2:].numel() * k.element_size()
    return Work(4 * pairs * q.shape[-2:].numel(), _bytes(q, call["out"]) + 2 * keys * key_bytes)


def work_of(call: Call) -> Work:
    """Attention counts only the keys and scores that its lengths and mask leave."""
    if call.operator == "flash_attn_varlen_func":
        sides = (call[f"cu_seqlens_{side}"].cpu().diff().tolist() for side in "qk")
        return _flash(call, zip(*sides, strict=True))
    if call.operator == "flash_attn_with_kvcache":
        return _flash(call, [(call["q"].shape[1], keys) for keys in key_lengths(call)])
    flops = call._declaration.flops(*call.arguments)
    if call.operator == "scaled_dot_product_attention" and call["is_causal"] and flops:
        queries, keys = call["query"].shape[-2], call["key"].shape[-2]
        flops = flops * _seen(queries, keys, 0, _NO_WINDOW, 0)[0] // (queries * keys)
    return Work(flops, _BYTES.get(call.operator, _plain)(call))
