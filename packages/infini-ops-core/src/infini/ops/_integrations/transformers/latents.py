"""Multi-head latent attention, decoded on the latents themselves.

The model would multiply its whole cache by `kv_b_proj` in each step. The query can take the keys'
half of that weight instead, and the result the values' half (DeepSeek-AI, 2024).
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import infini.ops as ops
from infini.ops._integrations.layers import Bypassed, fits
from infini.ops._integrations.probes import agree, attempt, noise, twin_with
from infini.ops._integrations.swaps import Declined, Swap, needs_torch, settings_of
from infini.ops._integrations.transformers.deferred import Deferred, as_stored, computed


def _side_by_side(left: Tensor, right: Tensor) -> Tensor:
    """A view, if they lie so already."""
    is_next = right.storage_offset() == left.storage_offset() + left.shape[3]
    is_next &= left.stride() == right.stride() and left.stride(3) == 1
    if is_next and left.untyped_storage() is right.untyped_storage():
        return left.as_strided((*left.shape[:3], left.shape[3] + right.shape[3]), left.stride())
    return torch.cat((left, right), 3)


class Latents:
    """A layer's cache: `[B, 1, S, rank]`, and the rotated part of the keys."""

    def __init__(self, expand: Callable[..., Any], weight: Tensor, *parts: Any) -> None:
        self._weight, self._parts = weight, parts
        self.expanded = functools.cache(lambda: expand(*computed(parts)))

    def decode(self, q: Tensor, attend: Callable[..., Tensor | None]) -> Tensor | None:
        """`attend` takes the one query, the keys, the values and their scales."""
        (latents, scale), (rotated, _) = map(as_stored, self._parts)
        rank, plain = latents.shape[3], q.shape[3] - rotated.shape[3]
        weights = self._weight.unflatten(0, (q.shape[1], -1))
        absorbed = ops.bmm(q[:, :, 0, :plain].transpose(0, 1), weights[:, :plain])
        q = torch.cat((absorbed.transpose(0, 1)[:, :, None], q[..., plain:]), 3)
        keys = _side_by_side(latents, rotated)
        mixed = attend(q, keys, keys[..., :rank], k_descale=scale, v_descale=scale)
        if mixed is None:
            return None
        values: Tensor = ops.bmm(mixed[:, 0].transpose(0, 1), weights[:, plain:].mT)
        return values.transpose(0, 1)[:, None].contiguous()


class Unexpanded(Deferred):
    """The keys, or the values."""

    def __init__(self, latents: Latents, index: int) -> None:
        self.latents, self.index = latents, index

    def tensor(self) -> Tensor:
        return self.latents.expanded()[self.index]  # type: ignore[no-any-return]


class Expansion(Swap):
    method = "expand_kv"
    role = "latent attention"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._settings, self._projection = settings_of(module), Bypassed(module, "kv_b_proj")
        if type(module.kv_b_proj) is not nn.Linear or module.kv_b_proj.bias is not None:
            raise Declined("its `kv_b_proj` is no plain linear without a bias")
        if not attempt(self._is_usual, module):
            raise Declined("it expands its latents in another way than DeepSeek's")

    def _is_usual(self, module: Any) -> bool:
        (outputs, rank), plain = module.kv_b_proj.weight.shape, module.qk_nope_head_dim
        latents, rotated = noise(2, 1, 3, rank), noise(2, 1, 3, module.qk_rope_head_dim)
        both = noise(2, 3, module.num_heads, outputs // module.num_heads)

        def project(input: Tensor) -> Any:
            return input.equal(latents) and both.view(2, 1, 3, outputs)

        keys, values = self.theirs(twin_with(module, kv_b_proj=project), latents, rotated)
        heads = both.transpose(1, 2)
        expected = torch.cat((heads[..., :plain], rotated.expand(-1, module.num_heads, -1, -1)), 3)
        return agree(keys, expected) and agree(values, heads[..., plain:])

    def __call__(self, *parts: Any, **keywords: Any) -> Any:
        module = self.module
        expand = functools.partial(type(module).expand_kv, module, **keywords)
        if not (needs_torch() or torch.compiler.is_compiling() or keywords) and self._takes(*parts):
            latents = Latents(expand, module.kv_b_proj.weight, *parts)
            return Unexpanded(latents, 0), Unexpanded(latents, 1)
        return expand(*parts)

    def _takes(self, latents: Any, *_: Any) -> bool:
        module = self.module
        return (
            type(module).expand_kv is self.theirs
            and module.config._attn_implementation == "sdpa"
            and settings_of(module) == self._settings
            and self._projection.is_unchanged_in(module)
            and module.kv_b_proj.bias is None
            and fits(module.kv_b_proj.weight, latents)
        )


def recognise(module: nn.Module) -> Expansion | None:
    is_latent = hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj")
    return Expansion(module) if is_latent else None
