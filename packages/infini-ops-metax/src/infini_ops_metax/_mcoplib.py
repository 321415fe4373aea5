"""Slot 1: the vLLM kernels that importing `mcoplib._C` registers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from infini.ops.declare import Make
from infini.ops.plugin import Call, Implementation

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def _why_not(*tensors: Tensor | None, from_dim: int = 0) -> str | None:
    """The kernels load whole packs, and read the strides of no dimension from `from_dim` on."""
    first = tensors[0]
    assert first is not None
    for tensor in (tensor for tensor in tensors if tensor is not None):
        if tensor.dtype != first.dtype or tensor.dtype not in _FLOATS or tensor.numel() == 0:
            return "takes tensors of one float dtype, and no empty ones"
        steps = [
            tensor.data_ptr(),
            *(n * tensor.element_size() for n in tensor.stride()[:from_dim]),
        ]
        if not tensor[(0,) * from_dim].is_contiguous() or any(step % 16 for step in steps):
            return "takes dense tensors that are aligned to 16 bytes"
    return None


def _rms_norm(input: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    torch.ops._C.rms_norm(out, input, weight, eps)


def _fused_add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
    torch.ops._C.fused_add_rms_norm(input, residual, weight, epsilon)


def _why_not_norm(call: Call) -> str | None:
    if call["weight"] is None or call["input"].dim() not in (2, 3):
        return "takes a `weight`, and two or three dimensions"
    return _why_not(*(value for value in call.arguments if isinstance(value, Tensor)))


def _rotary(
    positions: Tensor, query: Tensor, key: Tensor | None, cache: Tensor, *options: Any
) -> None:
    """The kernel checks no position, so each token gets its own row: for a bad one, no turn."""
    (head_size, is_neox, *_), valid = options, positions.clamp(0, len(cache) - 1)
    unturned = torch.arange(cache.shape[1], device=cache.device) < cache.shape[1] // 2
    rows = torch.where((valid == positions)[:, None], cache[valid], unturned.to(cache.dtype))
    own = torch.arange(len(rows), device=rows.device)
    torch.ops._C.rotary_embedding(own, query, key, head_size, rows.contiguous(), bool(is_neox))


def _why_not_rotary(call: Call) -> str | None:
    query, key = call["query"], call["key"]
    if call["rope_dim_offset"] or call["inverse"] or call["positions"].dim() != 1:
        return "takes flat `positions`, and no `rope_dim_offset` or `inverse`"
    reason = _why_not(query, key, call["cos_sin_cache"], from_dim=1)
    if not reason and key is not None and query[0].numel() % key[0].numel():
        return "the query's heads must be a multiple of the key's"
    return reason


def _safe(slots: Tensor, cache: Tensor) -> Tensor:
    """The kernels skip negative slots, but not those past the end."""
    return slots.long().masked_fill(slots >= cache.shape[:2].numel(), -1).contiguous()


def _cache_write(key: Tensor, value: Tensor, slots: Tensor, *rest: Any) -> None:
    caches, scale = rest[-2:], key.new_ones(1, dtype=torch.float32)
    slots = _safe(slots, caches[0])
    torch.ops._C_cache_ops.reshape_and_cache_flash(key, value, *caches, slots, "auto", scale, scale)


def _why_not_cache_write(call: Call) -> str | None:
    key, value, slots, _, _, kind, key_cache, value_cache = call.arguments
    if kind != "auto" or slots.numel() == 0 or key_cache.stride() != value_cache.stride():
        return "takes some slots, and unquantized caches with equal strides"
    return _why_not(key, value, key_cache, value_cache, from_dim=1)


def _latent_write(kv_c: Tensor, k_pe: Tensor, cache: Tensor, slots: Tensor, *_: Any) -> None:
    slots, scale = _safe(slots, cache), kv_c.new_ones(1, dtype=torch.float32)
    torch.ops._C_cache_ops.concat_and_cache_mla(kv_c, k_pe, cache, slots, "auto", scale)


def _why_not_latent_write(call: Call) -> str | None:
    if call["kv_cache_dtype"] != "auto" or call["slot_mapping"].numel() == 0:
        return "takes some slots, and an unquantized cache"
    return _why_not(*call.arguments[:3], from_dim=1)


def _scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *rest: Any) -> None:
    bias, out = rest
    scales = scale_a.expand(len(a), 1).contiguous(), scale_b.expand(1, b.shape[1]).contiguous()
    torch.ops._C.cutlass_scaled_mm(out, a, b, *scales, None if bias is None else bias.contiguous())


def _why_not_scaled_mm(call: Call) -> str | None:
    a, b, out = call["a"], call["b"], call["out"]
    if not hasattr(torch.ops._C, "cutlass_scaled_mm"):
        return "this mcoplib was built without it"
    if a.dtype is not torch.int8 or out.dtype is torch.float32 or not b.numel():
        return "takes int8 factors that are not empty, for a float16 or bfloat16 result"
    if any(not t.is_contiguous() or t.data_ptr() % 16 or t.shape[1] % 16 for t in (a, b.T, out)):
        return "`a`, `b.T` and `out` must be dense and aligned, with rows of a multiple of 16"
    return None


def _aligned_product(make: Make) -> Iterator[dict[str, Any]]:
    a, b = ((40 * make(rows, 64).float()).clamp(-128, 127).to(torch.int8) for rows in (5, 48))
    scales = {"scale_a": make(5, 1).float() / 64, "scale_b": make(1).float() / 64}
    yield {"a": a, "b": b.T, "bias": make(48), "out_dtype": make(0).dtype} | scales


_SAMPLES = {"cutlass_scaled_mm": _aligned_product}
IMPLEMENTATIONS = [
    Implementation(
        operator, 1, run, declines=declines, name="mcoplib", samples=_SAMPLES.get(operator)
    )
    for operator, run, declines in (
        ("rms_norm", _rms_norm, _why_not_norm),
        ("fused_add_rms_norm", _fused_add_rms_norm, _why_not_norm),
        (
            "silu_and_mul",
            lambda input, out: torch.ops._C.silu_and_mul(out, input),
            lambda call: _why_not(*call.arguments),
        ),
        ("rotary_embedding", _rotary, _why_not_rotary),
        ("reshape_and_cache_flash", _cache_write, _why_not_cache_write),
        ("concat_and_cache_mla", _latent_write, _why_not_latent_write),
        ("cutlass_scaled_mm", _scaled_mm, _why_not_scaled_mm),
    )
]
