"""A KV cache at fixed addresses, and how it takes over from one of transformers' and hands back."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

import infini.ops as ops
from infini.ops._catalog.kv_cache import quantized
from infini.ops._integrations.swaps import Declined
from infini.ops._integrations.transformers import states as recurrent
from infini.ops._integrations.transformers.deferred import Quantized, computed

_CACHES = (cache_utils.DynamicCache, cache_utils.StaticCache)
_LAYERS = (
    *(cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer),
    *(cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer),
)
_FP8 = torch.float8_e4m3fn
_PEAK_IN_FP8 = 32  # What the prompt's largest value becomes, at most. The type goes up to 448.


def _own_part(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)


def _filled(cache: Any) -> Iterator[tuple[int, Any]]:
    for index, layer in enumerate(cache.layers):
        if getattr(layer, "keys", None) is not None and layer.keys.dim() == 4:
            yield index, layer


def _with_layers(cache: Any, make: Callable[[int], Any]) -> Any:
    twin = copy.copy(cache)
    if _own_part(cache) is not cache:
        twin.self_attention_cache = _with_layers(_own_part(cache), make)
        twin.is_updated = dict(cache.is_updated)
        return twin
    twin.layers = list(cache.layers)
    for index, _ in _filled(cache):
        twin.layers[index] = make(index)
    return twin


def require_known(cache: Any) -> None:
    is_pair = type(cache) is cache_utils.EncoderDecoderCache
    for part in (cache.self_attention_cache, cache.cross_attention_cache) if is_pair else (cache,):
        if type(part) not in _CACHES or part.offloading:
            raise Declined(f"its cache is a `{type(part).__name__}`, or is offloaded")
        for layer in part.layers:
            is_known = type(layer) in _LAYERS or type(layer).__name__ == "DummyLayer"
            if not is_known and (is_pair or not recurrent.is_known(layer)):
                raise Declined(f"its cache has a `{type(layer).__name__}`")
    if len({layer.keys.device for _, layer in _filled(_own_part(cache))}) != 1:
        raise Declined("its cache has no keys, or is on several devices")


def layout_of(cache: Any) -> list[tuple[Any, ...]]:
    """All but its length."""
    states = ((i, layer.keys, layer.values) for i, layer in _filled(_own_part(cache)))
    return [(i, k.device, k.dtype, k.shape[:2], k.shape[3], v.shape[3]) for i, k, v in states]


def windows_of(cache: Any) -> dict[int, int]:
    """By layer, how many tokens it keeps, if not all."""
    layers = _filled(_own_part(cache))
    return {
        index: getattr(layer, "sliding_window", None) or layer.max_cache_len
        for index, layer in layers
        if layer.is_sliding
    }


def cross_states(cache: Any) -> list[Tensor]:
    """An encoder's keys and values."""
    layers = _filled(cache.cross_attention_cache) if _own_part(cache) is not cache else ()
    return [tensor for _, layer in layers for tensor in (layer.keys, layer.values)]


class _Layer(cache_utils.CacheLayerMixin):  # type: ignore[misc]
    """It only knows a length."""

    is_sliding = False

    def __init__(self, length: Callable[[], Any], capacity: int = -1) -> None:
        super().__init__()
        self._length, self._capacity, self.is_initialized = length, capacity, True

    def get_seq_length(self) -> Any:
        return self._length()

    def get_max_length(self) -> int:
        return self._capacity

    get_max_cache_shape = get_max_length

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self._capacity if self._capacity > 0 else self._length() + 1, 0

    def update(self, *_: Any, **__: Any) -> Any:
        raise Declined("its cache is written outside a step")

    lazy_initialization = update


def tally(cache: Any, length: Callable[[], int]) -> Any:
    """What `prepare_inputs_for_generation` sees while the tokens go to a `FixedCache`."""
    layer = _Layer(length)
    twin = _with_layers(cache, lambda index: layer)
    for index, states in recurrent.layers_of(cache).items():
        twin.layers[index] = copy.copy(states)
        twin.layers[index].get_seq_length = length
    return twin


class _FixedLayer(_Layer):
    is_compileable = True

    def __init__(self, owner: FixedCache, index: int) -> None:
        super().__init__(lambda: owner.length, owner.capacity)
        self._owner, self._index = owner, index
        self.keys, self.values = owner.states(index, slice(None))

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        owner = self._owner
        if keys.shape[2] != 1 or self._length() is not owner.length:
            raise Declined("a step adds more than one token to its cache")
        slots = owner.length.view(1)
        if len(keys) > 1:
            slots = slots + torch.arange(len(keys), device=keys.device) * owner.capacity
        rows = keys[:, :, 0], values[:, :, 0]
        scales, pages = owner.scales.get(self._index), owner.layers[self._index]
        kind: Any = (*scales, "fp8") if scales else (None, None, "auto")
        ops.reshape_and_cache_flash(*rows, slots, *kind, *pages)
        self._length = lambda: owner.length + 1
        return self.keys, self.values


class FixedCache:
    """Each layer's keys and values are `[B, capacity, heads, D]`, whatever its window.

    Latents and their rotated keys lie side by side, and share a scale, to be read as one head.
    """

    def __init__(self, layout: list[tuple[Any, ...]], capacity: int, is_fp8: bool) -> None:
        self.capacity, self.tensors = capacity, list[Tensor]()
        self.layers, self.scales = dict[int, list[Tensor]](), dict[int, list[Tensor]]()
        for index, device, self.dtype, (batch, heads), *depths in layout:
            is_latent, dtype = heads == 1 and depths[0] > depths[1], _FP8 if is_fp8 else self.dtype
            shapes = [(batch, capacity, heads, n) for n in ([sum(depths)] if is_latent else depths)]
            made = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
            self.layers[index] = [*made[0].split(depths, 3)] if is_latent else made
            self.tensors += made
            if is_fp8:
                scales = [torch.ones(heads, dtype=torch.float32, device=device) for _ in made]
                self.scales[index] = [scales[0], scales[-1]]
        self.length = torch.zeros((), dtype=torch.int64, device=device)

    def states(self, index: int, tokens: slice) -> list[Any]:
        """As transformers has them."""
        pair = [pages[:, tokens].transpose(1, 2) for pages in self.layers[index]]
        if scales := self.scales.get(index):
            return [Quantized(*both, self.dtype) for both in zip(pair, scales, strict=True)]
        return pair

    def _quantized(self, index: int, pair: list[Tensor]) -> list[Tensor]:
        """Scales are powers of two, so a cache that grows is not rounded again."""
        scales = self.scales[index]
        peaks = [states.abs().amax((0, 2, 3)).float().nan_to_num(0, 0) for states in pair]
        if scales[0] is scales[1]:
            peaks = [peaks[0].maximum(peaks[1])]
        for scale, peak in zip(scales, peaks, strict=False):
            scale.copy_((peak / _PEAK_IN_FP8).where(peak > 0, 1).log2().ceil().exp2())
        return [quantized(t, s[:, None, None], _FP8) for t, s in zip(pair, scales, strict=True)]

    def as_one_of(self, cache: Any, cross: list[Tensor]) -> Any:
        """For one forward pass."""
        twin = _with_layers(cache, lambda index: _FixedLayer(self, index))
        if cross:
            twin.cross_attention_cache = part = copy.copy(cache.cross_attention_cache)
            part.layers, states = [*map(copy.copy, part.layers)], iter(cross)
            for _, layer in _filled(part):
                layer.keys, layer.values = next(states), next(states)
        return twin

    def load(self, cache: Any, length: int) -> None:
        # A model's own attention multiplies the unused values by 0, so they must be finite.
        torch._foreach_zero_(
            [t.view(torch.uint8) for t in self.tensors] if self.scales else self.tensors
        )
        targets, sources = list[Tensor](), list[Tensor]()
        for index, layer in _filled(_own_part(cache)):
            pair = [
                t[:, :, :length] if t.shape[2] > length else t for t in (layer.keys, layer.values)
            ]
            sources += self._quantized(index, pair) if self.scales else pair
            for ours, theirs in zip(self.layers[index], sources[-2:], strict=True):
                # A window keeps only the latest.
                shape, (batch, token, head, step) = theirs.shape, ours.stride()
                start = ours.storage_offset() + (length - shape[2]) * token
                ours = ours.view(theirs.dtype) if self.scales else ours
                targets.append(ours.as_strided(shape, (batch, head, token, step), start))
        torch._foreach_copy_(targets, sources)
        self.length.fill_(length)

    def append_to(self, cache: Any, start: int, end: int) -> None:
        # Before 5.4, a static cache must be told where.
        options = {"cache_position": torch.arange(start, end, device=self.length.device)}
        for index in self.layers:
            states = computed(self.states(index, slice(start, end)))
            _own_part(cache).layers[index].update(*states, options)
