"""The calls that an engine makes for a dense decoder, for `bench --model` and `tune --model`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from infini.ops._bench.model import Model
from infini.ops._registry.kv_cache import KVCacheLayout
from infini.ops._registry.registry import kv_cache_layout
from infini.ops.declare._declaration import Case
from infini.ops.declare._sizes import bucket

MAX_SEQUENCES = 256  # Logits and decoding are needed for one token of each.


def _range(count: int, like: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.arange(count, dtype=dtype, device=like.device)


def _attention_cases(
    model: Model, tokens: int, context: int, layout: KVCacheLayout, is_fused: bool
) -> Iterator[Case]:
    """`tokens` as one prompt, and as the next token of that many sequences."""
    widths = [model.query_width, model.key_width, model.key_width]
    qkv, columns = (tokens, sum(widths)), -(-context // layout.block_size)

    def caches(blocks: int) -> tuple[int, ...]:
        return 2, blocks, layout.block_size, model.key_width // model.head, model.head

    def laid_out(caches: Tensor) -> Tensor:
        if layout.order == "NHD":
            return caches
        return caches.view(caches.transpose(2, 3).shape).transpose(2, 3)

    def parts(qkv: Tensor) -> list[Tensor]:
        return [part if is_fused else part.contiguous() for part in qkv.split(widths, 1)]

    def heads(qkv: Tensor) -> list[Tensor]:
        return [part.unflatten(1, (-1, model.head)) for part in parts(qkv)]

    def rotate(qkv: Tensor) -> tuple[Any, ...]:
        positions = _range(tokens, qkv)
        angles = (positions[:, None] + 1) * 0.9 ** _range(model.head // 2, qkv)
        cache = torch.cat([angles.cos(), angles.sin()], 1).to(qkv.dtype)
        return positions, *parts(qkv)[:2], cache, model.head, True

    def write(qkv: Tensor, caches: Tensor) -> tuple[Any, ...]:
        return *heads(qkv)[1:], _range(tokens, qkv), None, None, "auto", *laid_out(caches)

    def prefill(qkv: Tensor) -> tuple[Any, ...]:
        offsets = _range(2, qkv, torch.int32) * tokens
        return *heads(qkv), offsets, offsets, None, None, tokens, tokens

    def decode(qkv: Tensor, caches: Tensor) -> tuple[Any, ...]:
        table = _range(tokens * columns, qkv, torch.int32).view(tokens, columns)
        lengths = table.new_full((tokens,), context)
        return heads(qkv)[0][:, None], *laid_out(caches), *[None] * 4, lengths, None, None, table

    dtype, causal = model.dtype, {"causal": True}
    yield Case("rotary_embedding", dtype, (qkv,), arrange=rotate)
    yield Case("reshape_and_cache_flash", dtype, (qkv, caches(tokens + 1)), arrange=write)
    yield Case("flash_attn_varlen_func", dtype, (qkv,), causal, arrange=prefill)
    if tokens <= MAX_SEQUENCES:
        shapes = (qkv, caches(tokens * columns))
        yield Case("flash_attn_with_kvcache", dtype, shapes, causal, arrange=decode)


def _projections(model: Model, tokens: int, *layers: tuple[str, int, int, bool]) -> Iterator[Case]:
    for role, outputs, inputs, has_bias in layers:
        shapes = ((tokens, inputs), (outputs, inputs), *([(outputs,)] if has_bias else []))
        yield Case("linear", model.dtype, shapes, role=role)


def layer_cases(model: Model, tokens: int, context: int, layout: KVCacheLayout) -> Iterator[Case]:
    """One decoder layer, with fused QKV and gate-up projections."""
    hidden = (tokens, model.hidden)
    yield Case("rms_norm", model.dtype, (hidden, (model.hidden,)))
    operands = (hidden, hidden, (model.hidden,))
    yield Case("add_rms_norm", model.dtype, operands)
    yield Case("fused_add_rms_norm", model.dtype, operands, {"epsilon": 1e-6})
    yield from _attention_cases(model, tokens, context, layout, is_fused=True)
    yield from _projections(
        model,
        tokens,
        ("qkv", model.query_width + 2 * model.key_width, model.hidden, model.qkv_bias),
        ("o", model.hidden, model.query_width, model.output_bias),
        ("gate_up", 2 * model.intermediate, model.hidden, model.mlp_bias),
        ("down", model.hidden, model.intermediate, model.mlp_bias),
    )
    yield Case("silu_and_mul", model.dtype, ((tokens, 2 * model.intermediate),))
    yield Case("add", model.dtype, (hidden, hidden))


def _vocabulary_cases(model: Model, tokens: int) -> Iterator[Case]:
    if not model.vocabulary:
        return
    table, logits = (model.vocabulary, model.hidden), (tokens, model.vocabulary)
    yield Case(
        "embedding",
        model.dtype,
        (table,),
        arrange=lambda weight: (_range(tokens, weight) * 7919 % len(weight), weight),
    )
    if tokens <= MAX_SEQUENCES:
        yield Case("linear", model.dtype, ((tokens, model.hidden), table), role="lm_head")
        yield Case("argmax", model.dtype, (logits,), {"dim": -1})
        options = {"top_k": 50, "top_p": 0.9, "seed": 0}
        yield Case("top_k_top_p_sampling_from_logits", model.dtype, (logits,), options)


def model_cases(model: Model, device: torch.device, given: Sequence[int] = ()) -> list[Case]:
    """For the `given` counts of tokens, or else for one and then for longer inputs."""
    counts, context = ((1, 16), 256) if device.type == "cpu" else ((1, 32, 2048), 2048)
    layout = kv_cache_layout(device)
    cases = [case for tokens in given or [1] for case in _vocabulary_cases(model, tokens)]
    for tokens in given or counts:
        cases += layer_cases(model, tokens, context, layout)
    return cases


def deployment_cases(model: Model, max_tokens: int, layout: KVCacheLayout) -> Iterator[Case]:
    """Every bucket of token counts, with the projections both fused and apart."""
    for power in range(bucket(max_tokens).bit_length()):
        tokens = min(1 << power, max_tokens)
        yield from layer_cases(model, tokens, max_tokens, layout)
        yield from _attention_cases(model, tokens, max_tokens, layout, is_fused=False)
        yield Case("swiglu", model.dtype, ((tokens, model.intermediate),) * 2)
        yield from _projections(
            model,
            tokens,
            ("q", model.query_width, model.hidden, model.qkv_bias),
            ("k", model.key_width, model.hidden, model.qkv_bias),
            ("gate", model.intermediate, model.hidden, model.mlp_bias),
        )
        yield from _vocabulary_cases(model, tokens)
