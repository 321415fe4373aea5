"""Slot 8's routes for the operators whose reference would copy a cache, or has a fused twin."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from infini.ops._native import misalignment
from infini.ops._operators.attention.decode import append_and_attend
from infini.ops._operators.attention.dense import (
    attend_fused,
    has_aligned_rows,
    has_fused_kernel,
    widen_16_bits,
)
from infini.ops._operators.embedding import limit_norms, look_up
from infini.ops._operators.kv_cache import write_caches
from infini.ops._torch_probes import without_autocast
from infini.ops.plugin import Call

Run = Callable[..., Any]


def _embedding(
    input: Tensor, weight: Tensor, _: Any, max_norm: Any, power: Any, *rest: Any
) -> None:
    if max_norm is not None:
        with without_autocast():
            limit_norms(input, weight, max_norm, power)
    rest[-1].copy_(look_up(input, weight))


def _with_kvcache(*arguments: Any) -> None:
    with without_autocast():
        results = append_and_attend(*arguments)
    for output, result in zip(arguments[-2:], results, strict=False):
        output.copy_(result)


def _dense_attention(call: Call) -> Run | None:
    tensors = call.arguments[:4]
    if not has_fused_kernel(*tensors):
        return None
    given = [tensor for tensor in tensors if tensor is not None]
    if not call._on_cpu and any(misalignment(t) or not has_aligned_rows(t) for t in given):
        return None
    prepare = widen_16_bits if call._on_cpu else lambda tensor: tensor

    def run(*arguments: Any) -> None:
        with without_autocast():
            arguments[-1].copy_(attend_fused(prepare, *arguments))

    return run


ROUTES: dict[str, Callable[[Call], Run | None]] = {
    "embedding": lambda call: _embedding,
    "reshape_and_cache_flash": lambda call: write_caches,
    "scaled_dot_product_attention": _dense_attention,
    "flash_attn_with_kvcache": lambda call: _with_kvcache,
}
