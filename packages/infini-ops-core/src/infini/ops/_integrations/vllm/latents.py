"""Latent attention, as DeepSeek's. New tokens are expanded, and the cache is read as it lies."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

import infini.ops as ops
from infini.ops._integrations.vllm.attention import FP8_CACHES
from infini.ops._integrations.vllm.batches import Batch, Decodes, Prompts

_Caches = tuple[Tensor, Tensor]  # Of the keys, and of the values within them.


class LatentAttention:
    """The `forward` of one of vLLM's `MLAAttention`s, which keeps the absorbed matrices."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._fp8 = FP8_CACHES.get(layer.kv_cache_dtype)
        self._scale = layer._k_scale.view(1) if self._fp8 else None

    def __call__(self, q: Tensor, latents: Tensor, rotated: Tensor, **_: Any) -> Tensor:
        layer, batches = self._layer, get_forward_context().attn_metadata
        out = q.new_empty(len(q), layer.num_heads, layer.v_head_dim)
        if batches is None:  # vLLM is measuring memory.
            return out.zero_().flatten(1)
        batch: Batch = batches[layer.layer_name]
        cache = layer.kv_cache.view(self._fp8) if self._fp8 else layer.kv_cache
        ops.concat_and_cache_mla(
            latents, rotated[:, 0], cache, batch.slots, layer.kv_cache_dtype, self._scale
        )
        caches = cache[:, :, None], cache[:, :, None, : layer.kv_lora_rank]
        for decodes in batch.decodes:
            self._decode(q[decodes.tokens], caches, decodes, out[decodes.tokens])
        for prompts in batch.prompts:
            own = (tensor[prompts.tokens] for tensor in (q, latents, rotated, out))
            self._prefill(prompts, caches, *own)
        return out.flatten(1)

    def _absorbed(self, q: Tensor) -> Tensor:
        layer = self._layer
        plain, rotated = q.split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], -1)
        return ops.cat([ops.bmm(plain.transpose(0, 1), layer.W_UK_T).transpose(0, 1), rotated], 2)

    def _expand_result(self, mixed: Tensor, out: Tensor) -> Tensor:
        ops.bmm(mixed.transpose(0, 1), self._layer.W_UV, out=out.transpose(0, 1))
        return out

    def _on_cache(self) -> dict[str, Any]:
        scale = self._scale
        return {"softmax_scale": self._layer.scale, "k_descale": scale, "v_descale": scale}

    def _decode(self, q: Tensor, caches: _Caches, decodes: Decodes, out: Tensor) -> None:
        mixed: Any = ops.flash_attn_with_kvcache(
            self._absorbed(q)[:, None],
            *caches,
            cache_seqlens=decodes.lengths,
            block_table=decodes.table,
            **self._on_cache(),
        )
        self._expand_result(mixed[:, 0], out)

    def _prefill(self, prompts: Prompts, caches: _Caches, *tensors: Tensor) -> None:
        layer, (q, latents, rotated, out) = self._layer, tensors
        expanded = layer.kv_b_proj(latents)[0].unflatten(1, (layer.num_heads, -1))
        plain, values = expanded.split([layer.qk_nope_head_dim, layer.v_head_dim], -1)
        keys = torch.cat([plain, rotated.expand(-1, layer.num_heads, -1)], 2)
        new: Any = ops.flash_attn_varlen_func(
            *(q, keys, values, prompts.offsets, prompts.offsets),
            max_seqlen_q=prompts.most_queries,
            max_seqlen_k=prompts.most_queries,
            softmax_scale=layer.scale,
            causal=True,
            return_attn_probs=prompts.has_context,
            out=None if prompts.has_context else out,
        )
        if not prompts.has_context:
            return
        earlier: Any = ops.flash_attn_varlen_func(
            *(self._absorbed(q), *caches, prompts.offsets, prompts.key_offsets - prompts.offsets),
            block_table=prompts.table,
            max_seqlen_q=prompts.most_queries,
            max_seqlen_k=prompts.most_keys,
            return_attn_probs=True,
            **self._on_cache(),
        )
        result = self._expand_result(earlier[0], torch.empty_like(out))
        merged, _ = ops.merge_attn_states(new[0], new[1], result, earlier[1])
        out.copy_(merged)
