"""Launches of the two FlashAttention forms."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from infini.ops._backends.triton import planning
from infini.ops._operators.sizes import bucket
from infini.ops._triton_options import Options
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch, Specialized

_MAX_DEPTH = 256
# `cache_seqlens` as a number reaches the kernel in fp32.
_MAX_SIZE = 1 << 24
_NO_WINDOW = 1 << 29
_FEW_ROWS = 16
_RARE_OPTIONS = ("rotary_cos", "cache_leftpad")


def _options(*tiles: tuple[int, int, int, int]) -> list[Options]:
    return [Options(warps, stages, {"BLOCK_M": m, "BLOCK_N": n}) for m, n, warps, stages in tiles]


# The second of each needs less shared memory, for smaller devices.
_DECODE = _options((16, 64, 4, 3), (16, 32, 4, 2))
_PREFILL = _options((128, 64, 8, 3), (64, 32, 4, 2))
_FP32 = _options((16, 16, 4, 1))
_EXTRA = _options((16, 128, 8, 3), (64, 64, 4, 3), (128, 128, 8, 2), (128, 128, 8, 3))


def _given(call: Call, name: str) -> Any:
    return call[name] if name in call._declaration.positions else None


def _has_few_rows(call: Call) -> bool:
    q, k = call.arguments[:2]
    return bool(bucket(q.shape[-3]) * q.shape[-2] <= _FEW_ROWS * k.shape[-2])


def _variants(call: Call) -> list[Options]:
    if call["q"].dtype is torch.float32:
        return _FP32
    return _DECODE if _has_few_rows(call) else _PREFILL


def _extra_variants(call: Call) -> list[Options]:
    return [] if call["q"].dtype is torch.float32 else _EXTRA


def _heads(call: Call, **names: str | None) -> dict[str, Any]:
    """Each tensor and its four strides. A packed one is the same for every sequence."""
    operands: dict[str, Any] = {}
    for role, name in names.items():
        tensor = None if name is None else call[name]
        strides = None if tensor is None else [*planning.strides_of(tensor), Specialized(0)][:4]
        operands |= {role: name, f"{role}_strides": strides}
    return operands


def _indices(call: Call, **names: str) -> dict[str, Any]:
    operands: dict[str, Any] = {}
    for role, name in names.items():
        value = _given(call, name)
        step = value.stride(0) if isinstance(value, Tensor) else None
        operands |= {role: None if value is None else name, f"{role}_step": step}
    return operands


def _capacity(call: Call) -> int:
    k, table = call.arguments[1], call["block_table"]
    return int(len(k) and k.shape[-3] * (1 if table is None else table.shape[1]))


def _launch(call: Call, BLOCK_M: int, BLOCK_N: int) -> Launch:
    q, k = call.arguments[:2]
    (queries, heads, depth), kv_heads, is_packed = q.shape[-3:], k.shape[-2], q.dim() == 3
    batch = len(call["cu_seqlens_q"]) - 1 if is_packed else len(q)
    tiles = planning.blocks(queries * heads // kv_heads, BLOCK_M)
    if is_packed:
        operands = _heads(call, k="k", v="v", new_k=None, new_v=None)
    else:
        operands = _heads(call, k="k_cache", v="v_cache", new_k="k", new_v="v")
    table_name = "block_table" if _given(call, "cache_batch_idx") is None else "cache_batch_idx"
    table, lse, slopes = call[table_name], call["softmax_lse"], call["alibi_slopes"]
    left, right = (_NO_WINDOW if n < 0 else min(n, _NO_WINDOW) for n in call["window_size"])
    return Launch(
        ((tiles + batch + 1 if is_packed else tiles * batch) * kv_heads,),
        **operands,
        **_heads(call, q="q", out="out"),
        **_indices(
            call, q_offsets="cu_seqlens_q", k_offsets="cu_seqlens_k", lengths="cache_seqlens"
        ),
        lse="softmax_lse",
        lse_strides=None
        if lse is None
        else [0, *lse.stride()[-2:], 0 if is_packed else lse.stride(0)],
        table=table_name,
        table_strides=None if table is None else [table.stride(-1), table.stride(0)],
        alibi="alibi_slopes",
        alibi_strides=None if slopes is None else [*slopes.stride()[::-1], 0][:2],
        scale=depth**-0.5 if call["softmax_scale"] is None else "softmax_scale",
        batch=batch,
        queries=queries,
        kv_heads=kv_heads,
        blocks=len(k),
        capacity=_capacity(call),
        appended=0 if is_packed or call["k"] is None else call["k"].shape[1],
        left=left,
        right=0 if call["causal"] else right,
        GROUP=heads // kv_heads,
        DEPTH=depth,
        PADDED_DEPTH=max(16, bucket(depth)),
        PAGE=None if call["block_table"] is None else max(k.shape[1], 1),
        SOFTCAP=float(call["softcap"]),
        SKIPS_MASKS=int(left == _NO_WINDOW and BLOCK_M > _FEW_ROWS),
    )


def _declines(call: Call) -> str | None:
    q = call["q"]
    for name in _RARE_OPTIONS:
        if _given(call, name) is not None:
            return f"it takes no `{name}`"
    if q.numel() == 0:
        return "it takes no empty `q`"
    if q.shape[-1] > _MAX_DEPTH or max(q.shape[-3:-1].numel(), _capacity(call)) > _MAX_SIZE:
        return f"it takes heads of up to {_MAX_DEPTH}, and up to {_MAX_SIZE} keys or query heads"
    return planning.declines_dtypes(call, "q", "alibi_slopes")


KERNELS = dict.fromkeys(
    ("flash_attn_varlen_func", "flash_attn_with_kvcache"),
    planning.kernel("attention", _launch, _variants, _extra_variants, _declines),
)
