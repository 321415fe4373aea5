"""Slot 1: MetaX's `flash_attn` and `flash_mla`, with the keywords that MetaX's vLLM gives them.

They check no index or length, so they are clamped first.
"""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import infini.ops as ops
from infini.ops.plugin import Call, Implementation

_BLOCK_SIZES = (16, 32, 64, 128, 256)
_MAX_HEAD_SIZE = 512
_LATENTS, _ROTATED = 512, 64
_UNUSED = ("sinks", "k_descale", "v_descale")
_UNUSED_IN_DECODE = ("k", "rotary_cos", "cache_batch_idx", "cache_leftpad", "tree_mask")


def _why_not(call: Call, *unused: str, most: int = _MAX_HEAD_SIZE) -> str | None:
    q, k, v = call.arguments[:3]
    for name in (*_UNUSED, *unused):
        if call[name] is not None:
            return f"takes no `{name}`"
    is_half = q.dtype in (torch.float16, torch.bfloat16) and k.dtype is q.dtype
    if not is_half or 0 in (q.numel(), k.numel()):
        return "takes float16 and bfloat16, and no empty tensors"
    if q.shape[-1] % 8 or q.shape[-1] > most:
        return f"the head size must be a multiple of 8, up to {most}"
    if call["block_table"] is not None and k.shape[1] not in _BLOCK_SIZES:
        return f"the block size must be one of {_BLOCK_SIZES}"
    for tensor in (q, k, v):
        if (
            tensor.stride(-1) != 1
            or tensor.data_ptr() % 16
            or any(n % 8 for n in tensor.stride()[:-1])
        ):
            return "each head must be dense and aligned to 16 bytes"
    if call["softmax_lse"] is not None:
        return "returns no `softmax_lse`"
    return None


def _clamped(values: Tensor, most: int) -> Tensor:
    return values.clamp(0, min(most, 2**31 - 1)).int().contiguous()


def _positive(q: Tensor, scale: float | None) -> tuple[Tensor, float | None]:
    """The kernels find the maximum before they scale."""
    if scale is None or scale > 0:
        return q, scale
    return (-q, -scale) if scale else (q * 0, 1.0)


def _attend(
    name: str, operands: Sequence[Tensor], out: Tensor, options: Sequence[Any], **own: Any
) -> None:
    (q, k, v), (table, slopes, scale, causal, window, softcap) = operands, options
    q, scale = _positive(q, scale)
    if v.shape[-1] < k.shape[-1]:  # It takes one head size.
        v = torch.nn.functional.pad(v, (0, k.shape[-1] - v.shape[-1]))
    result = getattr(importlib.import_module("flash_attn"), name)(
        *(q, k, v),
        block_table=None if table is None else _clamped(table, len(k) - 1),
        alibi_slopes=None if slopes is None else slopes.float().contiguous(),
        softmax_scale=scale,
        causal=bool(causal),
        window_size=tuple(min(size, 1 << 30) if size >= 0 else -1 for size in window),
        softcap=float(softcap),
        **own,
    )
    out.copy_(result[..., : out.shape[-1]])


def _prefill(*arguments: Any) -> None:
    q, k, _, offsets_q, offsets_k, slopes, table, longest_q, longest_k = arguments[:9]
    room = len(k) if table is None else table.shape[1] * k.shape[1]
    # Clamping each length keeps the offsets in order too.
    lengths_k = offsets_k.diff().clamp(0, room)
    offsets_k = torch.cat([offsets_k[:1].clamp(0, room), lengths_k]).cumsum(0)
    _attend(
        "flash_attn_varlen_func",
        arguments[:3],
        arguments[16],
        (table, slopes, *arguments[10:14]),
        cu_seqlens_q=_clamped(offsets_q.cummax(0).values, len(q)),
        cu_seqlens_k=_clamped(offsets_k, room if table is None else 2**31),
        max_seqlen_q=longest_q,
        max_seqlen_k=longest_k,
    )


def _attend_latents(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, options: Sequence[Any], out: Tensor
) -> None:
    table, _, scale, causal, *_ = options
    if v.data_ptr() != k.data_ptr():  # The kernel reads the values from the keys.
        given = {"block_table": table, "softmax_scale": scale, "causal": causal, "out": out}
        ops.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, **given, implementation_index=8)
        return
    flash_mla, (q, scale) = importlib.import_module("flash_mla"), _positive(q, scale)
    result, _ = flash_mla.flash_mla_with_kvcache(
        *(q, k, _clamped(table, len(k) - 1), lengths, _LATENTS),
        *flash_mla.get_mla_metadata(lengths, q.shape[1] * q.shape[2], 1),
        softmax_scale=scale,
        causal=bool(causal),
    )
    needed = torch.arange(q.shape[1], 0, -1, device=q.device) if causal else 1
    out.copy_(result.masked_fill_((lengths[:, None] < needed)[..., None, None], 0))


def _decode(*arguments: Any) -> None:
    q, k, lengths, table = (arguments[i] for i in (0, 1, 7, 10))
    room = k.shape[1] * (1 if table is None else table.shape[1])
    if not isinstance(lengths, Tensor):
        lengths = torch.full((len(q),), room if lengths is None else lengths, device=q.device)
    lengths = _clamped(lengths.expand(len(q)), room)
    out, options = arguments[19], arguments[10:16]
    if out.shape == q.shape:
        _attend("flash_attn_with_kvcache", arguments[:3], out, options, cache_seqlens=lengths)
    else:
        _attend_latents(q, k, arguments[2], lengths, options, out)


def _why_not_prefill(call: Call) -> str | None:
    narrower = call["k"].shape[-1] - call["v"].shape[-1]
    if narrower < 0 or (narrower and call["block_table"] is not None):
        return "the values must be as wide as the keys, or narrower and not paged"
    return _why_not(call, "seqused_k")


def _why_not_latent(call: Call) -> str | None:
    keys, values, depth = call["k_cache"], call["v_cache"], _LATENTS + _ROTATED
    if (*keys.shape[2:], values.shape[3]) != (
        1,
        depth,
        _LATENTS,
    ) or keys.stride() != values.stride():
        return "narrower values must be the first 512 of a cache with one head of 576"
    has_options = call["alibi_slopes"] is not None or call["softcap"]
    if call["block_table"] is None or has_options or max(call["window_size"]) >= 0:
        return "latent attention needs pages, and takes no ALiBi, `softcap` or window"
    if importlib.util.find_spec("flash_mla") is None:
        return "latent attention needs MetaX's `flash_mla`"
    return _why_not(call, *_UNUSED_IN_DECODE, most=depth)


def _why_not_decode(call: Call) -> str | None:
    if call["v_cache"].shape != call["k_cache"].shape:
        return _why_not_latent(call)
    if call["block_table"] is None and len(call["k_cache"]) != len(call["q"]):
        return "a dense cache must have a row for each sequence, and no more"
    return _why_not(call, *_UNUSED_IN_DECODE)


_SERVED: dict[str, tuple[Callable[..., None], Callable[[Call], str | None]]] = {
    "flash_attn_varlen_func": (_prefill, _why_not_prefill),
    "flash_attn_with_kvcache": (_decode, _why_not_decode),
}
IMPLEMENTATIONS = [
    Implementation(operator, 1, run, declines=declines, name="flash_attn", schema_version=2)
    for operator, (run, declines) in _SERVED.items()
]
