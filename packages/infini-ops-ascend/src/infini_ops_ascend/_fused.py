"""Slot 1: torch_npu's fused norms, SwiGLU, rotation and cache write."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from infini.ops.plugin import Call
from infini_ops_ascend._admission import FLOATS, FLOATS_ONLY, Run, implementation
from infini_ops_ascend._system import torch_npu


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _store(out: Tensor, result: Tensor) -> None:
    out.copy_(result.view(out.shape))


def _rms_norm(input: Tensor, weight: Tensor, eps: float, out: Tensor, offset: float) -> None:
    weight = weight.float() + offset if offset else weight
    _store(out, torch_npu().npu_rms_norm(_rows(input), weight, float(eps))[0])


def _prepare_rms_norm(call: Call) -> Run | str:
    if call["input"].dtype not in FLOATS:
        return FLOATS_ONLY
    if call["weight"] is None or call["weight"].dtype not in (call["input"].dtype, torch.float32):
        return "`weight` must be float32, or of the dtype of `input`"
    return _rms_norm


def _add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float, *outputs: Tensor
) -> None:
    norm, _, total = torch_npu().npu_add_rms_norm(_rows(input), _rows(residual), weight, float(eps))
    for out, result in zip(outputs or (input, residual), (norm, total), strict=True):
        _store(out, result)


def _prepare_add_rms_norm(call: Call) -> Run | str:
    if call["input"].dtype not in FLOATS:
        return FLOATS_ONLY
    if call["weight"] is None or call["weight"].dtype != call["input"].dtype:
        return "needs a `weight` of the dtype of `input`"
    return _add_rms_norm


def _silu_and_mul(input: Tensor, out: Tensor) -> None:
    _store(out, torch_npu().npu_swiglu(_rows(input).contiguous(), -1))


def _swiglu(input: Tensor, gate: Tensor, out: Tensor) -> None:
    _silu_and_mul(torch.cat([_rows(torch.atleast_1d(half)) for half in (gate, input)], -1), out)


def _prepare_swiglu(call: Call) -> Run | str:
    if call["input"].dtype not in FLOATS:
        return FLOATS_ONLY
    return _swiglu if call.operator == "swiglu" else _silu_and_mul


def _rotate(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    cache: Tensor,
    head_size: int,
    is_neox: bool,
    *_: Any,
) -> None:
    positions = positions.reshape(-1)
    is_inside = (positions >= 0) & (positions < len(cache))
    q = query.reshape(len(positions), -1)
    k = q[:, :head_size] if key is None else key.reshape(len(positions), -1)  # It needs a key.
    turned = torch_npu().npu_mrope(
        positions * is_inside,
        q.contiguous(),
        k.contiguous(),
        cache,
        head_size,
        mrope_section=[0, 0, 0],  # Plain RoPE.
        rotary_mode="half" if is_neox else "interleave",
    )
    for out, old, new in zip((query, key), (q, k), turned, strict=True):
        if out is not None:
            _store(out, torch.where(is_inside[:, None], new, old))


def _prepare_rotary(call: Call) -> Run | str:
    query, key, cache = call["query"], call["key"], call["cos_sin_cache"]
    if query.dtype not in FLOATS:
        return FLOATS_ONLY
    if cache.dtype != query.dtype:
        return "`cos_sin_cache` must have the dtype of `query`"
    if call["rope_dim_offset"] or call["inverse"]:
        return "takes no `rope_dim_offset` or `inverse`"
    if any(tensor is not None and tensor.numel() == 0 for tensor in (query, key, cache)):
        return "takes no empty tensor"
    step = 16 if query.dtype is torch.float32 else 32
    if call["head_size"] % step or cache.shape[1] % step:
        return f"`head_size` and the width of `cos_sin_cache` must be multiples of {step}"
    return _rotate


def write_cache(
    key: Tensor, value: Tensor, slots: Sequence[int], key_cache: Tensor, value_cache: Tensor
) -> None:
    """The operator needs distinct slots inside the caches, so other rows are dropped first."""
    capacity = key_cache.shape[:2].numel()
    row_of = {slot: row for row, slot in enumerate(slots) if 0 <= slot < capacity}
    if not row_of:
        return
    places = torch.tensor(list(row_of), device=key.device)
    if len(row_of) == len(slots):
        kept = [rows[: len(slots)].contiguous() for rows in (key, value)]
    else:
        chosen = torch.tensor(list(row_of.values()), device=key.device)
        kept = [rows.index_select(0, chosen) for rows in (key, value)]
    torch_npu().npu_scatter_pa_kv_cache(*kept, key_cache, value_cache, places, cache_mode="Norm")


def _prepare_cache_write(call: Call) -> Run | str:
    if call["key"].dtype not in FLOATS or call["kv_cache_dtype"] != "auto":
        return FLOATS_ONLY
    if not all(cache.is_contiguous() and cache.numel() for cache in call.arguments[-2:]):
        return "the caches must be contiguous, and not empty"
    return lambda key, value, slots, *rest: write_cache(key, value, slots.tolist(), *rest[-2:])


IMPLEMENTATIONS = (
    implementation("rms_norm", 1, "fused", _prepare_rms_norm, schema_version=3),
    implementation("add_rms_norm", 1, "fused", _prepare_add_rms_norm),
    implementation("fused_add_rms_norm", 1, "fused", _prepare_add_rms_norm),
    implementation("swiglu", 1, "fused", _prepare_swiglu),
    implementation("silu_and_mul", 1, "fused", _prepare_swiglu),
    implementation("rotary_embedding", 1, "fused", _prepare_rotary),
    implementation("reshape_and_cache_flash", 1, "fused", _prepare_cache_write, synchronizes=True),
)
