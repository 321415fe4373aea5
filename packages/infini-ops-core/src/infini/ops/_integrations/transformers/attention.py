"""Ours in place of one of transformers' attention functions. Heads come as `[B, heads, S, D]`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import infini.ops as ops
from infini.ops._integrations.swaps import REFUSALS, needs_torch
from infini.ops._integrations.training import has_kernel, lowered
from infini.ops._integrations.transformers import masks
from infini.ops._integrations.transformers.deferred import Deferred, as_stored, computed
from infini.ops._integrations.transformers.latents import Unexpanded
from infini.ops._registry.registry import REGISTRY

_UNDERSTOOD = {"scaling", "is_causal", "softcap", "sliding_window", "cache"}
_FULL, _CAUSAL = (-1, -1), (-1, 0)


@functools.cache
def _other_options(theirs: Callable[..., Any], is_eager: bool) -> frozenset[str]:
    """Those that would change its result. Only an eager one knows of sinks."""
    names = {*[*inspect.signature(theirs).parameters][5:], "s_aux", "output_attentions", "dropout"}
    return frozenset(names - _UNDERSTOOD - ({"s_aux"} if is_eager else set()))


def _paged(cache: Tensor, pitch: int) -> Tensor:
    batch, heads, keys, depth = cache.shape
    _, head_step, key_step, step = cache.stride()
    shape = ((batch - 1) * pitch + keys, 1, heads, depth)
    return cache.as_strided(shape, (key_step, key_step, head_step, step))


def _are_uniform(q: Tensor, k: Tensor, mask: Tensor | None) -> bool:
    return len(q) == len(k) and (mask is None or mask.shape[-2:] == (q.shape[2], k.shape[2]))


def _decode(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **scoring: Any) -> Any:
    if not _are_uniform(q, k, mask):
        return None
    q = q.transpose(1, 2)
    if mask is None:
        return ops.flash_attn_with_kvcache(q, k.transpose(1, 2), v.transpose(1, 2), **scoring)
    pitches = {divmod(t.stride(0), t.stride(2) or -1) for t in (k, v)}
    pitch, rest = min(pitches)
    if len(pitches) > 1 or rest or not 0 < pitch < (1 << 31) // len(q):
        return None
    if (pages := masks.pages_of(module, mask, len(q), pitch)) is None:
        return None
    caches = _paged(k, pitch), _paged(v, pitch)
    return ops.flash_attn_with_kvcache(
        q, *caches, cache_seqlens=pages.lengths, block_table=pages.table, **scoring
    )


def _packed(q: Tensor, k: Tensor, v: Tensor, sequences: masks.Sequences, **scoring: Any) -> Any:
    batch, heads, queries, _ = q.shape
    queries_in_a_row, keys, values = (t.transpose(1, 2).flatten(0, 1) for t in (q, k, v))
    result: Any = ops.flash_attn_varlen_func(
        *(queries_in_a_row, keys, values, sequences.query_offsets, sequences.key_offsets),
        max_seqlen_q=queries,
        max_seqlen_k=2 * k.shape[2],
        causal=sequences.window[1] == 0,
        window_size=_FULL if sequences.window == _CAUSAL else sequences.window,
        **scoring,
    )
    result = result.unflatten(0, (batch, queries))
    if sequences.blind is None or scoring["sinks"] is not None:
        return result
    evenly = v.mean(2).repeat_interleave(heads // v.shape[1], 1)  # What a softmax makes of them.
    return torch.where(sequences.blind[..., None, None], evenly[:, None], result)


def _is_past_sdpa(scoring: dict[str, Any]) -> bool:
    return bool(scoring["softcap"]) or scoring["sinks"] is not None


def _prefill(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, window: Any, **scoring: Any
) -> Any:
    """With a mask."""
    is_quicker = q.device.type != "cpu" and q.element_size() == 2
    if not (is_quicker or _is_past_sdpa(scoring)):
        return None
    if REGISTRY.platform(q.device).placement.is_capturing():
        return None
    windows = (*([(window - 1, 0)] if isinstance(window, int) else []), _CAUSAL, _FULL)
    sequences = masks.sequences_of(module, mask, len(q), windows)
    return sequences and _packed(q, k, v, sequences, **scoring)


def _continuous(
    module: Any, q: Tensor, k: Tensor, v: Tensor, options: Any, **scoring: Any
) -> Tensor:
    """A step of `generate_batch`. Before 5.27, updating its cache is this function's job."""
    window = options.get("sliding_window") or getattr(module, "sliding_window", None)
    if "cache" in options:
        places = {name: options[name] for name in ("read_index", "write_index")}
        k, v = options["cache"].update(
            key_states=k, value_states=v, layer_idx=module.layer_idx, **places
        )
    else:
        k, v = k[0].transpose(0, 1), v[0].transpose(0, 1)

    def option(*names: str) -> Any:
        value = next(options[name] for name in names if name in options)
        if isinstance(value, dict):
            return value["sliding_attention" if window else "full_attention"]
        return value

    result: Tensor = ops.flash_attn_varlen_func(
        *(q[0].transpose(0, 1), k, v, option("cu_seq_lens_q"), option("cu_seq_lens_k")),
        max_seqlen_q=option("max_length_q", "max_seqlen_q"),
        max_seqlen_k=option("max_length_k", "max_seqlen_k"),
        causal=True,
        window_size=(window - 1, 0) if window else _FULL,
        **scoring,
    )
    return result[None]


def _decode_as_stored(module: Any, q: Tensor, k: Any, v: Any, mask: Any, **scoring: Any) -> Any:
    if type(k) is type(v) is Unexpanded and k.latents is v.latents and (k.index, v.index) == (0, 1):
        if scoring["softmax_scale"] is None:
            scoring["softmax_scale"] = q.shape[3] ** -0.5
        return k.latents.decode(q, functools.partial(_decode, module, mask=mask, **scoring))
    (k, k_scale), (v, v_scale) = as_stored(k), as_stored(v)
    return _decode(module, q, k, v, mask, k_descale=k_scale, v_descale=v_scale, **scoring)


def _is_causal(is_eager: bool, module: Any, q: Tensor, mask: Any, options: Any) -> bool:
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    return bool(is_causal) and not is_eager and mask is None and q.shape[2] > 1


def _trains_in_kernels(q: Tensor, v: Tensor) -> bool:
    is_usual = q.itemsize == 2 and q.shape[3] == v.shape[3] <= 256 and q.shape[3] % 8 == 0
    return is_usual and has_kernel("flash_attn_backward", q.device)


def _trained(
    is_causal: bool, module: Any, heads: Any, mask: Any, window: Any, **scoring: Any
) -> Tensor | None:
    q, k, v = lowered(*computed(heads))
    if scoring["softcap"] or not (_trains_in_kernels(q, v) and _are_uniform(q, k, mask)):
        return None
    result: Tensor | None = None
    if mask is not None and not mask.requires_grad:
        result = _prefill(module, q, k, v, mask, window, **scoring)
    elif mask is None and (q.shape[2] == k.shape[2] or not is_causal):
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        result = ops.flash_attn_with_kvcache(q, k, v, causal=is_causal, **scoring)
    return result


def _attend(
    is_eager: bool, module: Any, q: Tensor, k: Any, v: Any, mask: Any, options: Any
) -> Tensor | None:
    scoring = {"softmax_scale": options.get("scaling"), "softcap": options.get("softcap") or 0}
    scoring["sinks"] = options.get("s_aux")
    if "write_index" in options:
        return _continuous(module, q, computed(k), computed(v), options, **scoring)
    is_causal, window = (
        _is_causal(is_eager, module, q, mask, options),
        options.get("sliding_window"),
    )
    if needs_torch():
        return _trained(is_causal, module, (q, k, v), mask, window, **scoring)
    result: Tensor | None = None
    if q.shape[2] == 1:
        result = _decode_as_stored(module, q, k, v, mask, **scoring)
    if result is not None:
        return result
    k, v = computed((k, v))
    if q.shape[2] > 1 and mask is not None and _are_uniform(q, k, mask):
        result = _prefill(module, q, k, v, mask, window, **scoring)
    if result is not None or _is_past_sdpa(scoring):
        return result
    if is_causal:  # A static cache is longer.
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    scale = scoring["softmax_scale"]
    result = ops.scaled_dot_product_attention(q, k, v, mask, 0, is_causal, scale, True)
    return result.transpose(1, 2).contiguous()


def attend(theirs: Callable[..., Any], is_eager: bool, *args: Any, **options: Any) -> Any:
    given = (*args, options["attention_mask"]) if "attention_mask" in options else args
    is_plain = len(given) == 5 and all(
        isinstance(t, Deferred) or (type(t) is Tensor and t.dim() == 4) for t in given[1:4]
    )
    if is_plain and is_eager:  # It takes them from its module.
        is_plain = getattr(given[0], "sinks", None) is options.get("s_aux")
    for name in _other_options(theirs, is_eager).intersection(options):
        is_plain &= not (isinstance(options[name], Tensor) or options[name])
    if is_plain and (given[4] is None or type(given[4]) is Tensor):
        try:
            if (result := _attend(is_eager, *given, options)) is not None:  # type: ignore[call-arg]
                return result, None
        except REFUSALS:
            pass
    return theirs(*computed(args), **options)
