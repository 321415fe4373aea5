"""The launches of both FlashAttention forms."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from infini.ops._backends.triton import merge, planning
from infini.ops._backends.triton.attention_kernel import attention
from infini.ops.declare import bucket
from infini.ops.plugin import Call
from infini.ops.plugin.triton import Launch, Launches, Options, Specialized

_MAX_DEPTH, _MAX_LATENTS, _MAX_TAIL = 256, 512, 64
# `cache_seqlens` as a number reaches the kernel in fp32.
_MAX_SIZE = 1 << 24
_NO_WINDOW = 1 << 29
_FEW_ROWS = 16
# Keys are split until there are about this many programs, which fill a large GPU.
_PROGRAMS, _MAX_SPLITS, _KEYS_WORTH_A_SPLIT = 256, 128, 256
_RARE_OPTIONS = ("rotary_cos", "cache_leftpad")


def _options(*tiles: tuple[int, int, int, int]) -> list[Options]:
    return [Options(warps, stages, {"BLOCK_M": m, "BLOCK_N": n}) for m, n, warps, stages in tiles]


# The second of each needs less shared memory, for smaller devices.
_DECODE = _options((16, 64, 4, 3), (16, 32, 4, 2))
_PREFILL = _options((128, 64, 8, 3), (64, 32, 4, 2))
_LATENT_DECODE = _options((16, 32, 8, 2), (16, 16, 4, 1))
_LATENT_PREFILL = _options((64, 32, 8, 2), (16, 16, 4, 1))
_FP32 = _options((16, 16, 4, 1))
_EXTRA = _options((16, 128, 8, 3), (64, 64, 4, 3), (128, 128, 8, 2), (128, 128, 8, 3))


def _given(call: Call, name: str) -> Any:
    return call[name] if name in call.declaration.positions else None


def _has_few_rows(call: Call) -> bool:
    q, k = call.arguments[:2]
    return bool(bucket(q.shape[-3]) * q.shape[-2] <= _FEW_ROWS * k.shape[-2])


def _window(call: Call) -> tuple[int, int]:
    left, right = (_NO_WINDOW if n < 0 else min(n, _NO_WINDOW) for n in call["window_size"])
    return left, 0 if call["causal"] else right


def _splits(call: Call, rows: int) -> int:
    """From rounded sizes, so that the calls of one signature agree."""
    q, k = call.arguments[:2]
    queries, kv_heads, keys = bucket(q.shape[-3]), k.shape[-2], _capacity(call)
    tiles = planning.blocks(queries * q.shape[-2] // kv_heads, rows)
    if q.dim() == 4:
        tiles *= bucket(len(q))
    else:
        batch = max(len(call["cu_seqlens_q"]) - 1, 1)
        tiles = max(tiles, bucket(batch))
        keys = keys if k.dim() == 4 else planning.blocks(keys, batch)
    worthwhile = bucket(min(keys, _window(call)[0] + queries)) // _KEYS_WORTH_A_SPLIT
    splits = min(_PROGRAMS // bucket(max(tiles * kv_heads, 1)), worthwhile, _MAX_SPLITS)
    return splits if splits >= 4 else 1  # Fewer would not repay the second kernel.


def _variants(call: Call) -> list[Options]:
    q = call["q"]
    if q.dtype is torch.float32:
        whole = _FP32
    elif max(q.shape[-1], call["out"].shape[-1]) > _MAX_DEPTH:
        whole = _LATENT_DECODE if _has_few_rows(call) else _LATENT_PREFILL
    else:
        whole = _DECODE if _has_few_rows(call) else _PREFILL
    split = [
        Options(options.num_warps, options.num_stages, {**options.constexprs, "SPLITS": splits})
        for options in whole
        if (splits := _splits(call, options.constexprs["BLOCK_M"])) > 1
    ]
    return [*split, *whole]


def _extra_variants(call: Call) -> list[Options]:
    return [] if call["q"].dtype is torch.float32 or call["q"].shape[-1] > _MAX_DEPTH else _EXTRA


def _head_operands(call: Call, **names: str | None) -> dict[str, Any]:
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


def _broadcast_operands(call: Call, rank: int, **names: str | None) -> dict[str, Any]:
    operands: dict[str, Any] = {}
    for role, name in names.items():
        tensor = _given(call, name) if name else None
        operands[role] = operands[f"{role}_strides"] = None
        if tensor is not None:
            strides = planning.broadcast_strides(tensor.shape, tensor.stride(), rank)
            operands |= {role: name, f"{role}_strides": strides[::-1]}
    return operands


def _depths(call: Call) -> dict[str, int]:
    """Latent attention's keys are a power of two and a little more, which padding would double."""
    depth, width = call["q"].shape[-1], call["out"].shape[-1]
    padded, tail = max(16, bucket(depth)), 0
    if 16 <= width < depth < padded and (call["q"].dim() == 3 or call["k"] is None):
        padded, tail = padded // 2, max(16, bucket(depth - padded // 2))
    widths = {"WIDTH": width, "PADDED_WIDTH": max(16, bucket(width))}
    return {"DEPTH": depth, "PADDED_DEPTH": padded, "TAIL": tail, **widths}


def _results(call: Call, splits: int) -> dict[str, Any]:
    out, lse = call["out"], call["softmax_lse"]
    if splits == 1:
        steps = None if lse is None else [0, *lse.stride()[-2:], lse.stride(0) * (lse.dim() > 2)]
        return _head_operands(call, out="out") | {"lse": "softmax_lse", "lse_strides": steps}
    queries, heads, width = out.shape[-3:]
    rows = (1, heads, queries * heads * (out.dim() == 4), out.shape[:-1].numel())
    strides = planning.hinted(True, (1, *(width * count for count in rows)), 4)
    return {"out": "parts", "out_strides": strides, "lse": "part_logs", "lse_strides": [0, *rows]}


def _launch(call: Call, BLOCK_M: int, BLOCK_N: int, SPLITS: int = 1) -> Launch | Launches:
    if SPLITS == 1:
        return _attending(call, BLOCK_M, BLOCK_N, 1)
    shape = (SPLITS, *call["out"].shape)
    launches = Launches(parts=(shape, torch.float32), part_logs=(shape[:-1], torch.float32))
    launches.add(attention, _attending(call, BLOCK_M, BLOCK_N, SPLITS))
    launches.add(merge.join, merge.joining(call, SPLITS), Options(4, 1, {}))
    return launches


def _attending(call: Call, BLOCK_M: int, BLOCK_N: int, splits: int) -> Launch:
    q, k = call.arguments[:2]
    (queries, heads, depth), kv_heads, is_packed = q.shape[-3:], k.shape[-2], q.dim() == 3
    batch = len(call["cu_seqlens_q"]) - 1 if is_packed else len(q)
    tiles = planning.blocks(queries * heads // kv_heads, BLOCK_M)
    if is_packed:
        operands = _head_operands(call, k="k", v="v", new_k=None, new_v=None)
    else:
        operands = _head_operands(call, k="k_cache", v="v_cache", new_k="k", new_v="v")
    table_name = "block_table" if _given(call, "cache_batch_idx") is None else "cache_batch_idx"
    table, slopes, (left, right) = call[table_name], call["alibi_slopes"], _window(call)
    scales = {f"{side}_scales": f"{side}_descale" if k.itemsize == 1 else None for side in "kv"}
    lengths = "seqused_k" if is_packed else "cache_seqlens"
    is_masked = left < _NO_WINDOW or _given(call, "tree_mask") is not None
    return Launch(
        ((tiles + batch + 1 if is_packed else tiles * batch) * kv_heads, splits),
        **operands,
        **_head_operands(call, q="q"),
        **_results(call, splits),
        **_indices(
            call, q_offsets="cu_seqlens_q", k_offsets="cu_seqlens_k", lengths=lengths, sinks="sinks"
        ),
        **_broadcast_operands(call, 2, **scales),
        **_broadcast_operands(call, 3, tree="tree_mask"),
        **_depths(call),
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
        right=right,
        GROUP=heads // kv_heads,
        PAGE=None if call["block_table"] is None else max(k.shape[1], 1),
        SOFTCAP=float(call["softcap"]),
        SKIPS_MASKS=int(not is_masked and BLOCK_M > _FEW_ROWS),
        SPLITS=splits,
        BLOCK_M=BLOCK_M,
        BLOCK_N=BLOCK_N,
    )


def _declines(call: Call) -> str | None:
    q = call["q"]
    for name in _RARE_OPTIONS:
        if _given(call, name) is not None:
            return f"it takes no `{name}`"
    if q.numel() == 0 or call["out"].numel() == 0:
        return "it takes no empty `q`"
    depths = _depths(call)
    most = _MAX_LATENTS if 0 < depths["TAIL"] <= _MAX_TAIL else _MAX_DEPTH
    if max(depths["PADDED_DEPTH"], depths["WIDTH"]) > most:
        return (
            f"it takes heads of up to {_MAX_DEPTH}, or {_MAX_LATENTS} latents and {_MAX_TAIL} more"
        )
    if max(q.shape[-3:-1].numel(), _capacity(call)) > _MAX_SIZE:
        return f"it takes up to {_MAX_SIZE} keys or query heads"
    return planning.declines_dtypes(call, "q", "alibi_slopes", "sinks", "k_descale", "v_descale")


IMPLEMENTATIONS = [
    planning.implementation(
        name,
        attention,
        _launch,
        _variants,
        _extra_variants,
        _declines,
        unmeasured=True,
        schema_version=2,
    )
    for name in ("flash_attn_varlen_func", "flash_attn_with_kvcache")
]
